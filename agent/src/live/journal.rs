//! What the running agent says in its log: each change once, and never each tick.

use std::collections::{HashMap, HashSet};

use gpuwarden_sampler::{Notice, Signal, Unknown};
use tracing::{debug, error, info, warn};

use crate::config::Sampling;
use crate::engine::{Driver, Event, GpuSnapshot, Severity, Snapshot, Subject};

#[derive(Default)]
pub(super) struct Journal {
    gpus: HashMap<String, Said>,
    said_driver_is_slow: bool,
}

/// What has been said about one GPU.
#[derive(Default)]
struct Said {
    down: bool,
    failures: HashSet<(Signal, Unknown)>,
}

impl Journal {
    pub(super) fn notice(&mut self, notice: &Notice) {
        match notice {
            Notice::DriverUp { version, gpus: 0, .. } => warn!(version, "the driver lists no GPU"),
            Notice::DriverUp { version, gpus, .. } => info!(version, gpus, "found the driver"),
            Notice::DriverDown { reason, .. } => {
                warn!("no driver, and trying again until there is one: {reason}");
                self.gpus.values_mut().for_each(|said| said.down = true);
            }
            Notice::GpuFound { info, .. } => {
                debug!(gpu = info.index, uuid = info.uuid, model = info.model, "found a GPU");
            }
            Notice::GpuFailed { index, uuid, cause, .. } => {
                warn!(
                    gpu = index,
                    uuid, "cannot read the GPU, and trying again until we can: {cause}"
                );
                if let Some(uuid) = uuid {
                    self.gpus.entry(uuid.clone()).or_default().down = true;
                }
            }
            _ => {}
        }
    }

    pub(super) fn snapshot(&mut self, snapshot: &Snapshot, sampling: &Sampling) {
        let slow = snapshot.driver == Driver::Starting && snapshot.at > sampling.stale_after;
        if slow && !std::mem::replace(&mut self.said_driver_is_slow, true) {
            warn!("the driver has not answered yet");
        }
        for gpu in snapshot.gpus.iter().filter(|gpu| gpu.sample_age.is_some()) {
            self.gpus.entry(gpu.info.uuid.clone()).or_default().update(gpu);
        }
    }

    pub(super) fn event(event: &Event) {
        let Event { kind, evidence, .. } = event;
        let (gpu, job) = match &event.subject {
            Subject::Gpu(gpu) => (Some(gpu), None),
            Subject::Job(job) => (None, Some(job)),
        };
        let (uuid, gpu) = (gpu.map(|gpu| &gpu.uuid), gpu.map(|gpu| gpu.index));
        let (scheduler, job_id) = (job.map(|job| job.scheduler.as_str()), job.map(|job| &*job.id));
        let severity = event.severity.map(Severity::as_str);
        macro_rules! say {
            ($level:ident, $verb:literal) => {
                $level!(
                    kind,
                    severity,
                    gpu,
                    uuid,
                    scheduler,
                    job_id,
                    "{kind} {}: {evidence}",
                    $verb
                )
            };
        }
        match (event.raised, event.severity) {
            (false, _) => say!(info, "cleared"),
            (true, None) => say!(info, "raised"),
            (true, Some(Severity::Warning)) => say!(warn, "raised"),
            (true, Some(Severity::Critical)) => say!(error, "raised"),
        }
    }
}

impl Said {
    fn update(&mut self, snapshot: &GpuSnapshot) {
        let (gpu, uuid) = (snapshot.info.index, &snapshot.info.uuid);
        match (std::mem::replace(&mut self.down, !snapshot.up), snapshot.up) {
            (false, false) => {
                warn!(gpu, uuid, "the GPU has stopped answering, so its readings are left out")
            }
            (true, true) => info!(gpu, uuid, "the GPU answers again"),
            _ => {}
        }
        let mut unsupported = Vec::new();
        for (signal, reading) in snapshot.readings.iter() {
            match reading.err().filter(|&cause| self.failures.insert((signal, cause))) {
                Some(Unknown::Unsupported) => unsupported.push(signal.name()),
                Some(cause) => warn!(gpu, uuid, "cannot read {}: {cause}", signal.name()),
                None => {}
            }
        }
        if !unsupported.is_empty() {
            info!(gpu, uuid, "the GPU does not report {}", unsupported.join(", "));
        }
    }
}
