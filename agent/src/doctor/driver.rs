//! Checks the GPUs' readings and the driver's libraries, from what a survey has found.

use std::collections::HashMap;

use gpuwarden_config::{Config, SourceName};
use gpuwarden_engine::DriverState;
use gpuwarden_sampler::{Signal, Unknown};

use super::check::Check;
use super::survey::{Survey, SurveyedDevice};
use crate::samplers;

const HUNG_GPU_FIX: &str =
    "Look for an Xid in the kernel log. The GPU most likely needs a reset, or the node a reboot";

pub(super) fn check(survey: &Survey, config: &Config) -> Vec<Check> {
    let mut checks = Vec::new();
    for device in &survey.devices {
        checks.extend(check_failed_readings(device));
        checks.extend(check_pace(device));
        checks.extend(check_mig_activity(device, config));
    }
    checks.extend(check_unreadable_gpus(survey));

    checks.push(check_library("driver", config.sampling.source, &survey.main_driver));
    if let Some(source) = samplers::supplement(config) {
        checks.push(check_library(samplers::adds(source), source, &survey.supplement_driver));
    }
    checks
}

/// Finds the GPUs that have failed, are stuck in a call, or have not answered.
fn check_unreadable_gpus(survey: &Survey) -> Vec<Check> {
    let mut checks = Vec::new();
    for (index, &cause) in &survey.failed {
        let fix = if cause == Unknown::Denied {
            "Give the agent access to its /dev/nvidiaN, also in the device rules of the container or the systemd unit"
        } else {
            fix_for(cause)
        };
        let found = format!("cannot be read: {cause}");
        checks.push(Check::new(format!("GPU {index}"), found).with_fix(fix));
    }

    for call in &survey.stuck_calls {
        let subject = call.gpu.map_or("driver".into(), |index| format!("GPU {index}"));
        checks.push(Check::new(subject, call.to_string()).with_fix(HUNG_GPU_FIX));
    }

    for index in survey.silent_gpus() {
        let is_stuck = survey.stuck_calls.iter().any(|call| call.gpu == Some(index));
        if !is_stuck {
            checks
                .push(Check::new(format!("GPU {index}"), "gave no reading").with_fix(HUNG_GPU_FIX));
        }
    }
    checks
}

fn check_library(subject: &str, source: SourceName, driver: &DriverState) -> Check {
    let source = source.as_str();
    match driver {
        DriverState::Up { gpus: 0, .. } => Check::new(subject, format!("{source} lists no GPU")).with_fix(
            "See whether `nvidia-smi -L` lists any. In a container, set NVIDIA_VISIBLE_DEVICES=all",
        ),
        DriverState::Up { version, gpus } => {
            let version = version.as_deref().unwrap_or("unknown");
            let noun = if *gpus == 1 { "GPU" } else { "GPUs" };
            Check::new(subject, format!("{source} finds {gpus} {noun} and driver version {version}"))
        }
        DriverState::Down { reason } => {
            // The sampler's reason ends with a sentence of advice.
            let (found, fix) =
                reason.rsplit_once(". ").unwrap_or((reason, "See whether nvidia-smi works"));
            Check::new(subject, found).with_fix(fix)
        }
        DriverState::Starting | DriverState::Paused => {
            Check::new(subject, format!("{source} has not answered")).with_fix(HUNG_GPU_FIX)
        }
    }
}

/// Makes one problem of each cause. It is normal for a reading to be unsupported.
fn check_failed_readings(device: &SurveyedDevice) -> Vec<Check> {
    let mut names_by_cause = HashMap::<Unknown, Vec<&str>>::new();
    for (signal, reading) in &device.readings {
        if let Err(cause) = reading.value
            && cause != Unknown::Unsupported
        {
            names_by_cause.entry(cause).or_default().push(signal.name());
        }
    }

    let mut checks = Vec::new();
    for (cause, names) in names_by_cause {
        let found = format!("{}: {cause}", names.join(", "));
        checks.push(Check::new(&device.name, found).with_fix(fix_for(cause)));
    }
    checks.sort_by(|left, right| left.found.cmp(&right.found));
    checks
}

/// A MIG instance has its GPU's pace, so only the GPU gets a note.
fn check_pace(device: &SurveyedDevice) -> Option<Check> {
    if device.mig_instance.is_some() {
        return None;
    }
    let interval = humantime::format_duration(device.slowed_interval?);
    let found = format!("the driver is slow, so this GPU is read only every {interval}");
    let advice = "To read it more often, raise sampling.driver_budget";
    Some(Check::new(&device.name, found).with_note(advice))
}

fn check_mig_activity(device: &SurveyedDevice, config: &Config) -> Option<Check> {
    let activity = device.readings.get(&Signal::GraphicsActive)?;
    if device.mig_instance.is_none() || activity.value != Err(Unknown::Unsupported) {
        return None;
    }

    let advice = if config.dcgm.profiling {
        "Install DCGM's profiling module, which is in its proprietary package"
    } else {
        "Install DCGM and set dcgm.profiling = true. Nsight then cannot profile on this node"
    };
    let found = "it has no activity reading, so the agent cannot tell when it is idle";
    Some(Check::new(&device.name, found).with_note(advice))
}

fn fix_for(cause: Unknown) -> &'static str {
    match cause {
        Unknown::Denied => "Run the agent as root with CAP_SYS_ADMIN. A pod must be privileged",
        Unknown::InUse => {
            "Stop the profiler, or let every client of DCGM share one dcgm.host_engine"
        }
        Unknown::OutOfRange => {
            "Compare with `nvidia-smi -q`. If it shows the same, update the driver"
        }
        Unknown::Unsupported
        | Unknown::Lost
        | Unknown::ResetRequired
        | Unknown::DriverGone
        | Unknown::Error(_) => HUNG_GPU_FIX,
    }
}
