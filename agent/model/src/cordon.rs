//! From what we want and what the scheduler shows, the next thing to do there.
//!
//! Nothing is remembered between two plans, so a crash or an outage at any point is made good by
//! looking again.

use serde::{Deserialize, Serialize};

const PREFIX: &str = "gpuwarden: ";

/// What marks a cordon as ours: the annotation's value, or the drain's reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CordonMark {
    pub incident: u64,
    pub cause: String,
}

impl CordonMark {
    /// Slurm adds ` : …` to a reason when it reboots a node or loses it.
    pub fn parse(text: &str) -> Option<Self> {
        let ours = text.strip_prefix(PREFIX)?.split(" : ").next()?;
        let (cause, incident) = ours.strip_suffix(')')?.rsplit_once(" (incident ")?;
        Some(Self { incident: incident.parse().ok()?, cause: cause.into() })
    }
}

impl std::fmt::Display for CordonMark {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{PREFIX}{} (incident {})", self.cause, self.incident)
    }
}

/// What the engine wants of the node in its scheduler. It is stored under the serde names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DesiredState {
    /// Leave the scheduler alone.
    #[default]
    #[serde(rename = "rest")]
    Untouched,
    /// Look once for a cordon of ours that the store does not know of.
    #[serde(rename = "find")]
    FindCordon,
    /// Take the node out.
    #[serde(rename = "out")]
    Cordon(CordonMark),
    /// It was seen to be out on our account. If it no longer is, a person has acted.
    #[serde(rename = "hold")]
    KeepCordoned(CordonMark),
    /// Undo all that is ours.
    #[serde(rename = "in")]
    Uncordon,
}

/// The node, as the scheduler shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    pub is_out: bool,
    pub mark: Option<CordonMark>,
    /// Slurm has put a reason of its own in place of any other, as it does when a GPU is missing.
    pub is_overwritten: bool,
    pub is_exempt: bool,
    /// It bears no trace of us, as when it has been deleted and has registered anew.
    pub is_blank: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CordonStep {
    /// Take a place under the brake, and cordon.
    Cordon(CordonMark),
    /// Keep the cordon that we have, under this mark.
    Keep(CordonMark),
    /// Lift the cordon if it is ours, and give up our mark and our place.
    Release,
    Nothing,
}

/// Where things stand once a move has been made.
#[derive(Clone, Debug, PartialEq)]
pub enum CordonOutcome {
    CordonedByUs,
    /// Someone else has the node out.
    CordonedByOthers,
    /// A person has lifted our cordon.
    Lifted,
    /// Our cordon has gone, and no person has lifted it.
    Forgotten,
    Exempt,
    /// The brake holds us back, and why.
    Blocked(String),
    Failed(String),
    /// Nothing of ours is left.
    Clear,
    Found(CordonMark),
}

impl CordonOutcome {
    /// Why the node is not as we want it.
    pub fn obstacle(&self) -> Option<&str> {
        match self {
            Self::Blocked(why) | Self::Failed(why) => Some(why),
            Self::CordonedByOthers => Some("someone else has the node out of service"),
            Self::Exempt => Some("the node is labelled gpuwarden/cordon=never"),
            _ => None,
        }
    }
}

pub fn plan(goal: &DesiredState, view: &NodeState) -> (CordonStep, CordonOutcome) {
    let ours = view.mark.as_ref().filter(|_| view.is_out);
    match (goal, ours) {
        (DesiredState::Untouched, _) => (CordonStep::Nothing, CordonOutcome::Clear),
        (DesiredState::FindCordon, Some(mark)) => {
            (CordonStep::Nothing, CordonOutcome::Found(mark.clone()))
        }
        (DesiredState::FindCordon | DesiredState::Uncordon, _) => {
            (CordonStep::Release, CordonOutcome::Clear)
        }
        (DesiredState::KeepCordoned(mark), Some(_)) => {
            (CordonStep::Keep(mark.clone()), CordonOutcome::CordonedByUs)
        }
        // We may have stopped before the brake had been checked.
        (DesiredState::Cordon(mark), Some(_)) => {
            (CordonStep::Cordon(mark.clone()), CordonOutcome::CordonedByUs)
        }
        (DesiredState::KeepCordoned(_), None) if view.is_overwritten => {
            (CordonStep::Nothing, CordonOutcome::CordonedByUs)
        }
        (_, None) if view.is_out => (CordonStep::Release, CordonOutcome::CordonedByOthers),
        (DesiredState::KeepCordoned(_), None) if view.is_blank => {
            (CordonStep::Nothing, CordonOutcome::Forgotten)
        }
        (DesiredState::KeepCordoned(_), None) => (CordonStep::Nothing, CordonOutcome::Lifted),
        (DesiredState::Cordon(mark), None) if view.mark.as_ref() == Some(mark) => {
            (CordonStep::Nothing, CordonOutcome::Lifted)
        }
        (DesiredState::Cordon(_), None) if view.is_exempt => {
            (CordonStep::Release, CordonOutcome::Exempt)
        }
        (DesiredState::Cordon(mark), None) => {
            (CordonStep::Cordon(mark.clone()), CordonOutcome::CordonedByUs)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_survives_slurms_additions_and_no_persons() {
        let mark = CordonMark { incident: 7, cause: "GPU 3 xid:79".into() };
        assert_eq!(CordonMark::parse(&format!("{mark} : reboot issued")), Some(mark.clone()));
        for reworded in
            [format!("{mark}, ticket 12"), format!("was {mark}"), "gpuwarden: mine now".into()]
        {
            assert_eq!(CordonMark::parse(&reworded), None);
        }
    }
}
