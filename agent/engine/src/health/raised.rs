//! The node's anomalies. Warnings clear by themselves, and critical ones wait for a person.

use std::time::Duration;

use gpuwarden_config::HealthSettings;
use gpuwarden_model::rule::{AnomalyKind, Rule};
use gpuwarden_model::xid::FALLEN_OFF_THE_BUS;

use super::{Anomaly, Component, Severity, Verdict, overridden};

/// A state that was seen this lately is still there. Every rule is judged at each step.
const STILL_THERE: Duration = Duration::from_millis(750);

#[derive(Clone, Debug)]
pub struct Raised {
    pub part: Component,
    pub anomaly: Anomaly,
    /// When it would clear as a warning.
    pub until: Duration,
    /// When a state was last seen to hold.
    holds_at: Option<Duration>,
    /// When something last happened that was not known.
    happened_at: Option<Duration>,
}

impl Raised {
    pub fn restored(part: Component, anomaly: Anomaly, until: Duration) -> Self {
        let holds_at = is_for_life(anomaly.rule).then_some(Duration::ZERO);
        Self { part, anomaly, until, holds_at, happened_at: None }
    }
}

#[derive(Default)]
pub struct Anomalies {
    pub raised: Vec<Raised>,
    /// The faults that the operator has chosen to live with.
    pub accepted: Vec<(Component, Rule)>,
    /// When a rule last found something critical that was not accepted.
    pub failed_at: Option<Duration>,
    /// When that was last something that happens, such as an Xid.
    pub happened_at: Option<Duration>,
    /// With whether it was raised.
    changes: Vec<(Component, Anomaly, bool)>,
}

/// The rules that have their own hysteresis, or whose end leaves no doubt.
fn clears_at_once(kind: AnomalyKind) -> bool {
    use AnomalyKind::*;
    matches!(
        kind,
        EccRate | GpuLost | GpuMissing | LeakedProcess | UnallocatedUse | CrossTeamSharing
    )
}

/// No reset clears these, so they are there until the node is seen without them.
fn is_for_life(rule: Rule) -> bool {
    use AnomalyKind::*;
    matches!(
        rule.kind(),
        RowRemapFailed | SramThreshold | MemoryUnrepairable | RetiredPages | GpuMissing
    )
}

impl Anomalies {
    /// Takes in a rule's verdict, at the severity that the settings give it.
    pub(crate) fn judge(
        &mut self,
        now: Duration,
        part: &Component,
        rule: Rule,
        mut verdict: Verdict,
        rules: &HealthSettings,
    ) {
        if let Verdict::Holds(severity, _) | Verdict::Happened(severity, ..) = &mut verdict {
            let Some(allowed) = overridden(rule, Some(*severity), rules) else { return };
            *severity = allowed;
        }
        self.record(now, part, rule, verdict, rules);
    }

    /// As `judge`, for a verdict to which the settings have been applied.
    pub(crate) fn record(
        &mut self,
        now: Duration,
        part: &Component,
        rule: Rule,
        verdict: Verdict,
        rules: &HealthSettings,
    ) {
        let is_it = |own_part: &Component, own_rule: Rule| own_rule == rule && own_part == part;
        let (severity, evidence, until, holds_at) = match verdict {
            Verdict::Holds(severity, evidence) => {
                (severity, evidence, now + rules.clear_after, Some(now))
            }
            Verdict::Happened(severity, evidence, lasts) => (severity, evidence, now + lasts, None),
            Verdict::Absent => {
                // A fault that returns after a repair has not been accepted. A storm comes and goes.
                if rule != AnomalyKind::EccRate.into() && self.is_accepted(part, rule) {
                    self.accepted.retain(|own| !is_it(&own.0, own.1));
                    self.clear("it has been repaired", |own| is_it(&own.part, own.anomaly.rule));
                }
                if let Some(own) =
                    self.raised.iter_mut().find(|own| is_it(&own.part, own.anomaly.rule))
                {
                    own.holds_at = None;
                    own.until = if clears_at_once(rule.kind()) { now } else { own.until };
                }
                return;
            }
        };
        // What was accepted is the errors until then. A GPU that is known to be dead may go on failing.
        if severity == Severity::Critical && holds_at.is_none() && !self.is_accepted_as_dead(part) {
            self.revoke(part, rule);
        }
        if severity == Severity::Critical && !self.is_accepted(part, rule) {
            self.failed_at = Some(now);
            self.happened_at = if holds_at.is_none() { Some(now) } else { self.happened_at };
        }
        let happened_at = holds_at.is_none().then_some(now);
        // A storm is judged anew by the errors that come after an acknowledgement.
        let holds_at = holds_at.filter(|_| rule != AnomalyKind::EccRate.into());
        let new = Raised {
            part: part.clone(),
            anomaly: Anomaly { rule, severity, evidence },
            until,
            holds_at,
            happened_at,
        };
        match self.raised.iter_mut().find(|own| is_it(&own.part, own.anomaly.rule)) {
            Some(own) if own.anomaly.severity >= severity => {
                if own.anomaly.severity == severity {
                    own.happened_at = happened_at;
                }
                (own.until, own.holds_at) =
                    (until, holds_at.filter(|_| own.anomaly.severity == severity));
                return;
            }
            Some(own) => *own = new.clone(),
            None => self.raised.push(new.clone()),
        }
        self.changes.push((new.part, new.anomaly, true));
    }

    pub fn is_accepted(&self, part: &Component, rule: Rule) -> bool {
        self.accepted.iter().any(|own| own.1 == rule && own.0 == *part)
    }

    pub fn has_accepted(&self, part: &Component) -> bool {
        self.accepted.iter().any(|(accepted_part, _)| accepted_part == part)
    }

    fn is_accepted_as_dead(&self, part: &Component) -> bool {
        use AnomalyKind::*;
        let dead = [GpuLost, GpuUnreadable, DriverStalled, RecoveryAction];
        matches!(part, Component::Unlisted(_))
            || self.is_accepted(part, Rule::Xid(FALLEN_OFF_THE_BUS))
            || dead.into_iter().any(|kind| self.is_accepted(part, kind.into()))
    }

    pub fn accept(&mut self, part: Component, rule: Rule) {
        if !self.is_accepted(&part, rule) {
            self.accepted.push((part, rule));
        }
    }

    /// An accepted fault has grown. Its next verdict raises it anew, with fresh evidence.
    pub fn revoke(&mut self, part: &Component, rule: Rule) {
        if self.is_accepted(part, rule) {
            self.accepted.retain(|accepted| accepted.1 != rule || accepted.0 != *part);
            self.raised.retain(|raised| raised.anomaly.rule != rule || raised.part != *part);
        }
    }

    pub fn is_critical(&self, part: &Component, kind: AnomalyKind) -> bool {
        self.raised.iter().any(|raised| {
            raised.anomaly.rule == kind.into()
                && raised.anomaly.severity == Severity::Critical
                && raised.part == *part
        })
    }

    /// The parts for which that kind is raised or accepted.
    pub fn parts_with(&self, kind: AnomalyKind) -> Vec<Component> {
        let raised = self.raised.iter().map(|raised| (&raised.part, raised.anomaly.rule));
        let accepted = self.accepted.iter().map(|(part, rule)| (part, *rule));
        let mut parts = Vec::new();
        for (part, rule) in raised.chain(accepted) {
            if rule == kind.into() && !parts.contains(part) {
                parts.push(part.clone());
            }
        }
        parts
    }

    /// A GPU that was known only by its index or its address has told its UUID.
    pub fn rename(&mut self, from: &Component, to: &Component) {
        let moved: Vec<_> = self.raised.extract_if(.., |raised| raised.part == *from).collect();
        for raised in moved {
            let raised = Raised { part: to.clone(), ..raised };
            let is_same = |known: &&mut Raised| {
                known.part == *to && known.anomaly.rule == raised.anomaly.rule
            };
            match self.raised.iter_mut().find(is_same) {
                Some(known) if known.anomaly.severity < raised.anomaly.severity => *known = raised,
                Some(_) => {}
                None => self.raised.push(raised),
            }
        }
        let moved: Vec<_> = self.accepted.extract_if(.., |accepted| accepted.0 == *from).collect();
        for (_, rule) in moved {
            self.accept(to.clone(), rule);
        }
    }

    /// Those that take the node out of service.
    pub fn causes(&self) -> impl Iterator<Item = &Raised> {
        self.raised.iter().filter(|own| {
            own.anomaly.severity == Severity::Critical
                && !self.is_accepted(&own.part, own.anomaly.rule)
        })
    }

    pub fn of(&self, part: &Component) -> Vec<Anomaly> {
        self.raised.iter().filter(|own| own.part == *part).map(|own| own.anomaly.clone()).collect()
    }

    pub fn clear(&mut self, why: &str, mut which: impl FnMut(&Raised) -> bool) {
        for Raised { part, anomaly, .. } in self.raised.extract_if(.., |own| which(own)) {
            self.changes.push((part, Anomaly { evidence: why.into(), ..anomaly }, false));
        }
    }

    pub fn expire(&mut self, now: Duration, rules: &HealthSettings) {
        let allowed = |own: &Anomaly| overridden(own.rule, Some(own.severity), rules);
        self.clear("health.severity has changed", |own| {
            allowed(&own.anomaly) < Some(own.anomaly.severity)
        });
        let causes: Vec<_> =
            self.causes().map(|own| (own.part.clone(), own.anomaly.rule)).collect();
        self.clear("it is no longer seen", |own| {
            own.until <= now
                && !causes.iter().any(|(part, rule)| *rule == own.anomaly.rule && *part == own.part)
        });
    }

    /// What has happened until `then` no longer counts. What is still there does, unless it is accepted.
    pub fn acknowledge(&mut self, now: Duration, then: Duration, accept: bool) {
        if accept {
            let causes: Vec<_> =
                self.causes().map(|own| (own.part.clone(), own.anomaly.rule)).collect();
            self.accepted.extend(causes);
        }
        let is_over = |own: &Raised| {
            own.happened_at <= Some(then)
                && own
                    .holds_at
                    .is_none_or(|at| now > at + STILL_THERE && !is_for_life(own.anomaly.rule))
        };
        self.clear("it was acknowledged", |own| {
            own.anomaly.severity == Severity::Critical && is_over(own)
        });
    }

    pub fn take_changes(&mut self) -> Vec<(Component, Anomaly, bool)> {
        std::mem::take(&mut self.changes)
    }
}
