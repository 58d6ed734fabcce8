//! Incidents, and whether the node should be in service. The scheduler is someone else's job.

mod restore;

use std::collections::BTreeMap;
use std::time::Duration;

use gpuwarden_config::{CordonSettings as Settings, Mode};
use gpuwarden_model::cordon::{CordonMark, CordonOutcome, DesiredState};
use gpuwarden_model::incident::{ActionRecord, AuditRecord, Cause, Incident, MAX_CAUSES};
use serde::{Deserialize, Serialize};

const LOOK_AT_MOST_EVERY: Duration = Duration::from_secs(2);
const RECOVER_AT_MOST_EVERY: Duration = Duration::from_hours(7 * 24);

/// What must outlast a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub goal: DesiredState,
    pub last_incident: u64,
    pub open: Option<Open>,
    /// Whether a person or a recovery has asked for the node back, and it is not yet.
    lifting: bool,
    recovered_at: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub incident: Incident,
    /// The boot in which a fault was last seen.
    failed_in: String,
    gpus: usize,
    dry_run_recorded: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Acknowledgement {
    /// A person has lifted our cordon in the scheduler.
    Lifted,
    Command {
        accept: bool,
    },
    Recovery,
    /// The incident was only about a missing driver.
    DriverBack,
}

/// The node at one step.
pub(super) struct Facts<'a> {
    pub(super) now: Duration,
    pub(super) causes: Vec<Cause>,
    /// Whether a rule has found something critical since the last step.
    pub(super) has_failed: bool,
    pub(super) gpus: usize,
    /// Those that are fresh, and wait for no repair.
    pub(super) sound_gpus: usize,
    pub(super) boot_id: &'a str,
}

#[derive(Default)]
pub(super) struct Cordon {
    pub(super) state: State,
    /// Of the present goal.
    pub(super) standing: Option<CordonOutcome>,
    /// By action, mode and outcome.
    pub(super) counts: BTreeMap<[&'static str; 3], u64>,
    pub(super) records: Vec<AuditRecord>,
    /// In Unix seconds.
    pub(super) time: f64,
    /// When our cordon was last seen in place, or else when the incident opened.
    pub(super) seen_at: Duration,
    pub(super) look_asked_at: Duration,
    healthy_since: Option<Duration>,
}

impl Open {
    fn mark(&self) -> CordonMark {
        CordonMark { incident: self.incident.id, cause: self.incident.summary.clone() }
    }
}

impl Cordon {
    pub(super) fn is_out(&self) -> bool {
        matches!(self.state.goal, DesiredState::KeepCordoned(_))
    }

    /// Finds out whether a fault came while the node was still out, so that an uncordon covers it.
    pub(super) fn look_after(&mut self, fault_at: Option<Duration>, now: Duration) {
        if self.is_out()
            && fault_at > Some(self.seen_at.max(self.look_asked_at))
            && now >= self.look_asked_at + LOOK_AT_MOST_EVERY
        {
            self.look_asked_at = now;
        }
    }

    fn aim(&mut self, goal: DesiredState) {
        if std::mem::replace(&mut self.state.goal, goal) != self.state.goal {
            self.standing = None;
        }
    }

    fn record(&mut self, action: &'static str, mode: Mode, outcome: &'static str, detail: String) {
        *self.counts.entry([action, mode.as_str(), outcome]).or_default() += 1;
        let [action, mode, outcome] = [action, mode.as_str(), outcome].map(String::from);
        let incident = Some(self.state.last_incident).filter(|&id| id > 0);
        self.records.push(AuditRecord::Action(ActionRecord {
            at: self.time,
            action,
            mode,
            outcome,
            incident,
            detail,
            job: None,
        }));
    }

    fn open(&mut self, summary: String, causes: Vec<Cause>, boot_id: &str, gpus: usize) {
        self.state.last_incident += 1;
        let incident = Incident {
            id: self.state.last_incident,
            opened_at: self.time,
            closed_at: None,
            resolution: None,
            causes,
            summary,
        };
        self.records.push(AuditRecord::Incident(incident.clone()));
        self.state.open =
            Some(Open { incident, failed_in: boot_id.into(), gpus, dry_run_recorded: false });
        self.healthy_since = None;
    }

    /// Returns whether the node has recovered, which the caller then acknowledges.
    pub(super) fn step(&mut self, facts: Facts, settings: &Settings) -> bool {
        let Facts { now, mut causes, has_failed, gpus, sound_gpus, boot_id } = facts;
        causes.truncate(MAX_CAUSES);
        match (&mut self.state.open, causes.first()) {
            (None, None) => {}
            (None, Some(first)) => {
                self.seen_at = now;
                self.open(format!("{} {}", first.device, first.rule), causes, boot_id, gpus)
            }
            (Some(Open { incident, .. }), _) => {
                if incident.add_causes(causes) {
                    self.records.push(AuditRecord::Incident(incident.clone()));
                }
            }
        }
        self.steer(settings.mode);

        let Some(open) = &mut self.state.open else { return false };
        // An incident can open before the GPUs have been found.
        open.gpus = open.gpus.max(gpus);
        if has_failed {
            open.failed_in = boot_id.into();
        }
        let is_healthy = open.failed_in != boot_id && sound_gpus >= open.gpus.max(1);
        self.healthy_since = is_healthy.then(|| self.healthy_since.unwrap_or(now));
        let may = self
            .state
            .recovered_at
            .is_none_or(|at| self.time - at >= RECOVER_AT_MOST_EVERY.as_secs_f64());
        may && self
            .healthy_since
            .zip(settings.recover_after)
            .is_some_and(|(since, after)| now >= since + after)
    }

    fn steer(&mut self, mode: Mode) {
        let mark = self.state.open.as_ref().map(Open::mark);
        self.state.lifting &= mark.is_none();
        let goal = match (&self.state.goal, mark) {
            // A cordon that we have is looked after in every mode.
            (DesiredState::KeepCordoned(_), Some(mark)) => DesiredState::KeepCordoned(mark),
            (_, Some(mark)) if mode == Mode::Enforce => DesiredState::Cordon(mark),
            (DesiredState::Cordon(_) | DesiredState::KeepCordoned(_), _) => DesiredState::Uncordon,
            (goal, _) => goal.clone(),
        };
        self.aim(goal);
        let is_out = self.is_out();
        if let Some(open) = self.state.open.as_mut().filter(|_| mode == Mode::DryRun && !is_out)
            && !std::mem::replace(&mut open.dry_run_recorded, true)
        {
            let detail = format!("would cordon the node for {}", open.incident.summary);
            self.record("cordon", mode, "recorded", detail);
        }
    }

    /// Closes the incident. A fault that is still there opens another at the next step.
    pub(super) fn acknowledge(&mut self, how: Acknowledgement, mode: Mode) {
        let Some(Open { mut incident, .. }) = self.state.open.take() else { return };
        let (action, resolution, detail) = match how {
            Acknowledgement::Lifted => {
                ("acknowledge", "acknowledged", "our cordon was lifted in the scheduler")
            }
            Acknowledgement::Command { accept: false } => {
                ("acknowledge", "acknowledged", "by `gpuwarden uncordon`")
            }
            Acknowledgement::Command { accept: true } => {
                ("acknowledge", "accepted", "by `gpuwarden uncordon --accept`")
            }
            Acknowledgement::Recovery => {
                ("recover", "recovered", "the node has been healthy since a reboot")
            }
            Acknowledgement::DriverBack => ("recover", "recovered", "the driver is back"),
        };
        (incident.closed_at, incident.resolution) = (Some(self.time), Some(resolution.into()));
        self.records.push(AuditRecord::Incident(incident));
        self.record(action, mode, "done", detail.into());
        self.state.lifting = self.is_out() && how != Acknowledgement::Lifted;
        match how {
            Acknowledgement::Lifted => self.aim(DesiredState::Uncordon),
            Acknowledgement::Recovery => self.state.recovered_at = Some(self.time),
            Acknowledgement::Command { .. } | Acknowledgement::DriverBack => {}
        }
    }

    /// Takes in what came of `goal`. Returns whether a person has lifted our cordon.
    pub(super) fn acted(
        &mut self,
        goal: &DesiredState,
        standing: CordonOutcome,
        mode: Mode,
        boot_id: &str,
        gpus: usize,
    ) -> bool {
        if *goal != self.state.goal {
            return false;
        }
        let is_news = match (&self.standing, &standing) {
            // Their texts vary from try to try.
            (Some(CordonOutcome::Blocked(_)), CordonOutcome::Blocked(_))
            | (Some(CordonOutcome::Failed(_)), CordonOutcome::Failed(_)) => false,
            (before, now) => before.as_ref() != Some(now),
        };
        let mut record = |action, outcome, detail: &str| {
            if is_news {
                self.record(action, mode, outcome, detail.into());
            }
        };
        match (goal, &standing) {
            (_, CordonOutcome::Lifted) => return true,
            (DesiredState::Cordon(mark), CordonOutcome::CordonedByUs) => {
                record("cordon", "done", &mark.to_string());
                self.aim(DesiredState::KeepCordoned(mark.clone()));
            }
            (DesiredState::KeepCordoned(mark), CordonOutcome::CordonedByOthers) => {
                record("cordon", "skipped", "a person has taken our cordon over");
                self.aim(DesiredState::Cordon(mark.clone()));
            }
            (DesiredState::KeepCordoned(mark), CordonOutcome::Forgotten) => {
                self.aim(DesiredState::Cordon(mark.clone()))
            }
            (DesiredState::Cordon(_), CordonOutcome::CordonedByOthers | CordonOutcome::Exempt) => {
                record("cordon", "skipped", standing.obstacle().unwrap_or_default())
            }
            (DesiredState::Cordon(_), CordonOutcome::Blocked(why)) => {
                record("cordon", "blocked", why)
            }
            (DesiredState::Cordon(_), CordonOutcome::Failed(why)) => {
                record("cordon", "failed", why)
            }
            (DesiredState::Uncordon, CordonOutcome::Failed(why)) => {
                record("uncordon", "failed", why)
            }
            (_, CordonOutcome::Clear) => {
                if std::mem::take(&mut self.state.lifting) {
                    self.record("uncordon", mode, "done", "our cordon is lifted".into());
                }
                self.aim(DesiredState::Untouched);
            }
            (_, CordonOutcome::Found(mark)) => {
                // Its causes went with the store, so only a person or a recovery can end it.
                self.state.last_incident = self
                    .state
                    .last_incident
                    .max(mark.incident.min(u32::MAX.into()).saturating_sub(1));
                self.open(mark.cause.clone(), Vec::new(), boot_id, gpus);
                self.aim(DesiredState::KeepCordoned(CordonMark {
                    incident: self.state.last_incident,
                    ..mark.clone()
                }));
            }
            _ => {}
        }
        self.standing = Some(standing);
        false
    }
}
