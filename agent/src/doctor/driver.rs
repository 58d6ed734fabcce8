//! Judges what a survey found of the GPUs and their libraries.

use std::collections::HashMap;

use gpuwarden_config::{Config, SourceName};
use gpuwarden_engine::DriverState;
use gpuwarden_sampler::{Signal, Unknown};

use super::Check;
use super::survey::{Device, Survey};
use crate::samplers;

const HUNG: &str =
    "Look for an Xid in the kernel log. The GPU most likely needs a reset, or the node a reboot";

pub(super) fn check(survey: &Survey, config: &Config) -> Vec<Check> {
    let mut checks: Vec<_> = survey.devices.iter().flat_map(|own| device(own, config)).collect();
    for (index, &cause) in &survey.failed {
        let fix = match cause {
            Unknown::Denied => {
                "Give the agent access to its /dev/nvidiaN, also in the container's or the unit's device rules"
            }
            other => remedy(other),
        };
        checks
            .push(Check::fine(format!("GPU {index}"), format!("cannot be read: {cause}")).fix(fix));
    }
    for stuck in &survey.stuck_calls {
        let subject = stuck.gpu.map_or("driver".into(), |index| format!("GPU {index}"));
        checks.push(Check::fine(subject, stuck.to_string()).fix(HUNG));
    }
    for index in
        survey.silent().filter(|&index| survey.stuck_calls.iter().all(|own| own.gpu != Some(index)))
    {
        checks.push(Check::fine(format!("GPU {index}"), "gave no reading").fix(HUNG));
    }
    checks.push(library("driver", config.sampling.source, &survey.drivers[0]));
    if let Some(source) = samplers::supplement(config) {
        checks.push(library(samplers::adds(source), source, &survey.drivers[1]));
    }
    checks
}

fn library(subject: &str, source: SourceName, driver: &DriverState) -> Check {
    let source = source.as_str();
    match driver {
        DriverState::Up { gpus: 0, .. } => Check::fine(subject, format!("{source} lists no GPU")).fix(
            "See whether `nvidia-smi -L` lists any. In a container, set NVIDIA_VISIBLE_DEVICES=all",
        ),
        DriverState::Up { version, gpus } => {
            let version = version.as_deref().unwrap_or("of unknown version");
            Check::fine(subject, format!("{version}, through {source}, lists {gpus}"))
        }
        // The sampler's reason ends with its advice.
        DriverState::Down { reason } => {
            let (found, fix) =
                reason.rsplit_once(". ").unwrap_or((reason, "See whether nvidia-smi works"));
            Check::fine(subject, found).fix(fix)
        }
        DriverState::Starting | DriverState::Paused => {
            Check::fine(subject, format!("{source} has not answered")).fix(HUNG)
        }
    }
}

fn device(device: &Device, config: &Config) -> Vec<Check> {
    let check = |found: String| Check::fine(&device.name, found);
    let mut failures = HashMap::<_, Vec<_>>::new();
    for (signal, (reading, _)) in &device.readings {
        if let Some(cause) = reading.err().filter(|&cause| cause != Unknown::Unsupported) {
            failures.entry(cause).or_default().push(signal.name());
        }
    }
    let failed = |(cause, names): (Unknown, Vec<_>)| {
        check(format!("{}: {cause}", names.join(", "))).fix(remedy(cause))
    };
    let mut checks: Vec<_> = failures.into_iter().map(failed).collect();
    checks.sort_by(|a, b| a.found.cmp(&b.found));

    if let Some(every) = device.slowed_to.filter(|_| device.place.1.is_none()) {
        let found = format!(
            "the driver is slow, so it is read only every {}",
            humantime::format_duration(every)
        );
        checks.push(
            check(found).note("To spend more time in the driver, raise sampling.driver_budget"),
        );
    }
    let lacks =
        |signal| matches!(device.readings.get(&signal), Some((Err(Unknown::Unsupported), _)));
    if device.place.1.is_some() && lacks(Signal::GraphicsActive) {
        checks.push(check("it has no activity reading, so it is never called idle".into()).note(
            match config.dcgm.profiling {
                false => "Install DCGM and set dcgm.profiling = true. That locks out Nsight",
                true => "Install DCGM's profiling module, which is in its proprietary package",
            },
        ));
    }
    checks
}

fn remedy(cause: Unknown) -> &'static str {
    match cause {
        Unknown::Denied => "Run the agent as root with CAP_SYS_ADMIN, and in a pod as privileged",
        Unknown::InUse => {
            "End the profiler, or let every client of DCGM share one dcgm.host_engine"
        }
        Unknown::OutOfRange => {
            "Compare with `nvidia-smi -q`. If it shows the same, update the driver"
        }
        _ => HUNG,
    }
}
