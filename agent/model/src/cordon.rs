//! Plans the next step in the scheduler, from the desired state of the node and its present one.
//!
//! Nothing is remembered between two plans. So after a crash or an outage at any point, it is
//! enough to read the node again.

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
    /// Take the node out of service.
    #[serde(rename = "out")]
    Cordon(CordonMark),
    /// The node was seen to be cordoned by gpuwarden. If it no longer is, a person has acted.
    #[serde(rename = "hold")]
    KeepCordoned(CordonMark),
    /// Undo everything that gpuwarden has done to the node.
    #[serde(rename = "in")]
    Uncordon,
}

/// The node, as the scheduler shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    pub is_out_of_service: bool,
    pub mark: Option<CordonMark>,
    /// Slurm has put its reason in place of any other, as it does when a GPU is missing.
    pub is_overwritten: bool,
    pub is_exempt: bool,
    /// It bears no trace of us, as when it has been deleted and has registered anew.
    pub is_blank: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CordonStep {
    /// Take a place under the cluster's limit on cordoned nodes, and cordon.
    Cordon(CordonMark),
    /// Keep the cordon that we have, under this mark.
    Keep(CordonMark),
    /// Lift the cordon if it is ours, and give up our mark and our place.
    Release,
    Nothing,
}

/// The state of the cordon after a step.
#[derive(Clone, Debug, PartialEq)]
pub enum CordonOutcome {
    CordonedByUs,
    /// Someone else has taken the node out of service.
    CordonedByOthers,
    /// A person has lifted our cordon.
    Lifted,
    /// Our cordon has gone, and no person has lifted it.
    Forgotten,
    Exempt,
    /// The cluster's limit on cordoned nodes prevents it, for this reason.
    Blocked(String),
    Failed(String),
    /// Nothing of ours is left.
    Clear,
    /// There is a cordon by gpuwarden that the database did not know of.
    Found(CordonMark),
}

impl CordonOutcome {
    /// Why the node is not as we want it.
    pub fn obstacle(&self) -> Option<&str> {
        match self {
            Self::Blocked(why) | Self::Failed(why) => Some(why),
            Self::CordonedByOthers => Some("someone else has the node out of service"),
            Self::Exempt => Some("the node is labelled gpuwarden/cordon=never"),
            Self::CordonedByUs | Self::Lifted | Self::Forgotten | Self::Clear | Self::Found(_) => {
                None
            }
        }
    }
}

/// Returns the next step, and the outcome if that step succeeds.
pub fn plan(desired: &DesiredState, node: &NodeState) -> (CordonStep, CordonOutcome) {
    let our_cordon = node.mark.as_ref().filter(|_| node.is_out_of_service);
    match desired {
        DesiredState::Untouched => (CordonStep::Nothing, CordonOutcome::Clear),
        DesiredState::Uncordon => (CordonStep::Release, CordonOutcome::Clear),
        DesiredState::FindCordon => match our_cordon {
            Some(mark) => (CordonStep::Nothing, CordonOutcome::Found(mark.clone())),
            None => (CordonStep::Release, CordonOutcome::Clear),
        },
        DesiredState::KeepCordoned(mark) => {
            if our_cordon.is_some() {
                (CordonStep::Keep(mark.clone()), CordonOutcome::CordonedByUs)
            } else if node.is_overwritten {
                (CordonStep::Nothing, CordonOutcome::CordonedByUs)
            } else if node.is_out_of_service {
                (CordonStep::Release, CordonOutcome::CordonedByOthers)
            } else if node.is_blank {
                (CordonStep::Nothing, CordonOutcome::Forgotten)
            } else {
                (CordonStep::Nothing, CordonOutcome::Lifted)
            }
        }
        DesiredState::Cordon(mark) => {
            if our_cordon.is_some() {
                // The agent may have stopped before it had checked the cluster's limit.
                (CordonStep::Cordon(mark.clone()), CordonOutcome::CordonedByUs)
            } else if node.is_out_of_service {
                (CordonStep::Release, CordonOutcome::CordonedByOthers)
            } else if node.mark.as_ref() == Some(mark) {
                (CordonStep::Nothing, CordonOutcome::Lifted)
            } else if node.is_exempt {
                (CordonStep::Release, CordonOutcome::Exempt)
            } else {
                (CordonStep::Cordon(mark.clone()), CordonOutcome::CordonedByUs)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_survives_slurms_additions_but_not_a_persons_rewording() {
        let mark = CordonMark { incident: 7, cause: "GPU 3 xid:79".into() };
        assert_eq!(CordonMark::parse(&format!("{mark} : reboot issued")), Some(mark.clone()));
        for reworded in
            [format!("{mark}, ticket 12"), format!("was {mark}"), "gpuwarden: mine now".into()]
        {
            assert_eq!(CordonMark::parse(&reworded), None);
        }
    }
}
