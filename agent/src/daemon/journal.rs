//! What the running agent says in its log: each change once, and never each tick.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use gpuwarden_engine::{
    DriverRole, FlagChange, FlagSubject, GpuSnapshot, Severity, Snapshot, XidCount,
};
use gpuwarden_model::allocation::{AllocationSource, Problem};
use gpuwarden_model::incident::{ActionRecord, AuditRecord, Incident};
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::{Notice, Signal, Unknown};
use tracing::{debug, error, info, warn};

use crate::export::BuildInfo;
use crate::samplers;

/// One device's Xid of one code, and its slowness, are told no more often than this.
const QUIET: Duration = Duration::from_mins(1);

const SWITCH: &str = "the NVSwitch";

pub(super) struct Journal {
    about: Arc<BuildInfo>,
    /// By UUID.
    gpus: HashMap<String, Said>,
    stuck_calls: HashSet<(&'static str, Option<u32>)>,
    /// By device and code: the count that was told, and when.
    xids: HashMap<(String, u32), (u64, Duration)>,
    scheduler: Option<(AllocationSource, Option<Problem>)>,
    /// By role. The sampler repeats these notices each time that it starts its library anew.
    libraries: [LibraryNotices; 2],
}

#[derive(Default)]
struct LibraryNotices {
    /// The driver's version and its number of GPUs.
    up: Option<(Option<String>, u32)>,
    /// By index, for the GPUs that will not open.
    unopened: HashMap<u32, Unknown>,
}

impl LibraryNotices {
    /// Returns whether the notice is news.
    fn observe(&mut self, notice: &Notice) -> bool {
        match notice {
            Notice::DriverUp { version, gpus, .. } => {
                let up = Some((version.clone(), *gpus));
                if self.up == up {
                    return false;
                }
                *self = Self { up, unopened: HashMap::new() };
            }
            Notice::DriverDown { .. } | Notice::Paused => *self = Self::default(),
            Notice::GpuFound { info, .. } => {
                let had_failed = self.unopened.remove(&info.index).is_some();
                if had_failed {
                    info!(gpu = info.index, uuid = info.uuid, "the GPU has opened at last");
                }
            }
            Notice::GpuFailed { index, uuid: None, cause, .. } => {
                let before = self.unopened.insert(*index, *cause);
                return before != Some(*cause);
            }
            _ => {}
        }
        true
    }
}

/// What has been said about one GPU.
#[derive(Default)]
struct Said {
    down: bool,
    /// With whether it was a MIG instance's.
    failures: HashSet<(bool, Signal, Unknown)>,
    slowed: bool,
    slowness_told_at: Option<Duration>,
    instances: usize,
}

impl Journal {
    pub(super) fn new(about: Arc<BuildInfo>) -> Self {
        let (gpus, stuck_calls, xids) = Default::default();
        Self { about, gpus, stuck_calls, xids, scheduler: None, libraries: Default::default() }
    }

    pub(super) fn notice(&mut self, role: DriverRole, notice: &Notice) {
        let is_news = self.libraries[role as usize].observe(notice);
        if !is_news {
            return;
        }
        match role {
            DriverRole::Main => self.main_notice(notice),
            DriverRole::Supplement => self.supplement_notice(notice),
        }
    }

    fn main_notice(&mut self, notice: &Notice) {
        match notice {
            Notice::DriverUp { version, gpus: 0, .. } => warn!(version, "the driver lists no GPU"),
            Notice::DriverUp { version, gpus, .. } => info!(version, gpus, "found the driver"),
            Notice::DriverDown { reason, .. } => {
                warn!("no driver, and trying again until there is one: {reason}");
                self.gpus.values_mut().for_each(|said| said.down = true);
            }
            Notice::Paused => {
                info!("paused: the GPUs are not read until `gpuwarden resume`, or the pause's end");
                self.gpus.values_mut().for_each(|said| said.down = true);
            }
            Notice::Resumed => info!("resumed"),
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
            Notice::MigLayout { uuid, instances, .. } => {
                let said = self.gpus.entry(uuid.clone()).or_default();
                if std::mem::replace(&mut said.instances, instances.len()) + instances.len() > 0 {
                    let ids: Vec<_> = instances.iter().map(|(mig, _)| mig.id).collect();
                    info!(uuid, "the GPU has the MIG instances {ids:?}");
                }
            }
            _ => {}
        }
    }

    fn supplement_notice(&self, notice: &Notice) {
        let Some(source) = self.about.supplement else { return };
        let what = samplers::adds(source);
        let source = source.as_str();
        match notice {
            Notice::DriverUp { .. } => info!(source, "reading {what} too"),
            Notice::DriverDown { reason, .. } => {
                warn!(source, "going without {what}, and trying again: {reason}")
            }
            Notice::GpuFailed { index, cause, .. } => {
                warn!(
                    source,
                    gpu = index,
                    "going without the GPU's {what}, and trying again: {cause}"
                );
            }
            _ => {}
        }
    }

    fn scheduler(&mut self, (source, problem): &(AllocationSource, Option<Problem>)) {
        if self.scheduler.replace((*source, problem.clone())) != self.scheduler {
            match problem {
                None => info!(source = source.as_str(), "following the allocations"),
                Some(problem) => {
                    warn!(source = source.as_str(), "some allocations are not known: {problem}")
                }
            }
        }
    }

    pub(super) fn record(record: &AuditRecord) {
        match record {
            AuditRecord::Incident(Incident { id, resolution: Some(how), .. }) => {
                info!(incident = id, "incident {id} is {how}")
            }
            AuditRecord::Incident(Incident { id, summary, causes, .. }) => error!(
                incident = id,
                causes = causes.len(),
                "incident {id} is open: {summary}. See `gpuwarden incidents {id}`"
            ),
            AuditRecord::Action(ActionRecord {
                action,
                mode,
                outcome,
                incident,
                detail,
                job,
                ..
            }) => {
                let job_id = job.as_ref().map(|own| &own.job_id);
                warn!(action, mode, outcome, incident, job_id, "{action} {outcome}: {detail}")
            }
        }
    }

    pub(super) fn kernel_log(state: &Result<(), String>) {
        match state {
            Ok(()) => info!("following the kernel log"),
            Err(reason) => warn!("only the driver's events will tell of Xids: {reason}"),
        }
    }

    pub(super) fn snapshot(&mut self, snapshot: &Snapshot) {
        snapshot.sources.scheduler.iter().for_each(|own| self.scheduler(own));
        let stuck = &snapshot.sources.stuck_calls;
        self.stuck_calls.retain(|&said| stuck.iter().any(|call| (call.call, call.gpu) == said));
        for call in stuck.iter().filter(|call| self.stuck_calls.insert((call.call, call.gpu))) {
            warn!(gpu = call.gpu, "a driver call is stuck: {call}");
        }
        for gpu in &snapshot.gpus {
            if gpu.sample_age.is_some() {
                self.gpus.entry(gpu.info.uuid.clone()).or_default().update(gpu, snapshot.at);
            }
            for xid in &gpu.xids {
                self.xid(format!("GPU {}", gpu.info.index), Some(&gpu.info.uuid), xid, snapshot.at);
            }
        }
        for (devices, kind) in [(&snapshot.unlisted_gpus, "the GPU"), (&snapshot.switches, SWITCH)]
        {
            for device in devices {
                device.xids.iter().for_each(|xid| {
                    self.xid(format!("{kind} at {}", device.pci), None, xid, snapshot.at)
                });
            }
        }
    }

    fn xid(&mut self, device: String, uuid: Option<&str>, xid: &XidCount, now: Duration) {
        let &XidCount { code, count, fatal, pid, .. } = xid;
        let key = (uuid.unwrap_or(&device).to_owned(), code);
        if self.xids.get(&key).is_some_and(|&(told, at)| told == count || now < at + QUIET) {
            return;
        }
        self.xids.insert(key, (count, now));
        if device.starts_with(SWITCH) {
            warn!(sxid = code, count, fatal, "SXid {code} on {device}");
        } else {
            let description = xid::describe(code);
            warn!(
                uuid,
                xid = code,
                class = description.class.as_str(),
                count,
                fatal,
                pid,
                "Xid {code} on {device}: {}",
                description.meaning
            );
        }
    }

    pub(super) fn event(event: &FlagChange) {
        let FlagChange { kind, evidence, .. } = event;
        let (gpu, mig_instance, job) = match &event.subject {
            FlagSubject::Gpu(gpu, instance) => (Some(gpu), *instance, None),
            FlagSubject::Job(job) => (None, None, Some(job)),
            FlagSubject::Device(_) => (None, None, None),
        };
        let device = if let FlagSubject::Device(name) = &event.subject { Some(name) } else { None };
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
                    mig_instance,
                    device,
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
    fn update(&mut self, snapshot: &GpuSnapshot, now: Duration) {
        let (gpu, uuid) = (snapshot.info.index, &snapshot.info.uuid);
        match (std::mem::replace(&mut self.down, !snapshot.up), snapshot.up) {
            (false, false) => {
                warn!(gpu, uuid, "the GPU has stopped answering, so its readings are left out")
            }
            (true, true) => info!(gpu, uuid, "the GPU answers again"),
            _ => {}
        }
        if let Some(pace) = snapshot.pace
            && pace.is_stretched() != self.slowed
            && self.slowness_told_at.is_none_or(|at| now >= at + QUIET)
        {
            (self.slowed, self.slowness_told_at) = (pace.is_stretched(), Some(now));
            let every = humantime::format_duration(pace.period(Signal::Utilization));
            match self.slowed {
                true => warn!(
                    gpu,
                    uuid,
                    "the driver is slow, so the GPU is read every {every} to keep within sampling.driver_budget"
                ),
                false => info!(gpu, uuid, "the GPU is read every {every} again"),
            }
        }
        [snapshot].into_iter().chain(&snapshot.instances).for_each(|own| self.tell_failures(own));
    }

    fn tell_failures(&mut self, snapshot: &GpuSnapshot) {
        let (gpu, uuid) = (snapshot.info.index, &snapshot.info.uuid);
        let mig_instance = snapshot.mig.as_ref().map(|mig| mig.id);
        let mut by_cause = Vec::<(Unknown, Vec<&str>)>::new();
        for (signal, reading) in snapshot.readings.iter() {
            let Err(cause) = reading else { continue };
            let is_news = self.failures.insert((mig_instance.is_some(), signal, cause));
            if !is_news {
                continue;
            }
            match by_cause.iter_mut().find(|(known, _)| *known == cause) {
                Some((_, names)) => names.push(signal.name()),
                None => by_cause.push((cause, vec![signal.name()])),
            }
        }
        for (cause, names) in by_cause {
            let names = names.join(", ");
            if cause == Unknown::Unsupported {
                info!(gpu, uuid, mig_instance, "the GPU does not report {names}");
            } else {
                warn!(gpu, uuid, mig_instance, "cannot read {names}: {cause}");
            }
        }
    }
}
