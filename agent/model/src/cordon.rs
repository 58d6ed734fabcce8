//! From what we want and what the scheduler shows, the next thing to do there.
//!
//! Nothing is remembered between two plans, so a crash or an outage at any point is made good by
//! looking again.

use serde::{Deserialize, Serialize};

const PREFIX: &str = "gpuwarden: ";

/// What marks a cordon as ours: the annotation's value, or the drain's reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub incident: u64,
    pub cause: String,
}

impl Mark {
    /// Slurm adds ` : …` to a reason when it reboots a node or loses it.
    pub fn parse(text: &str) -> Option<Self> {
        let ours = text.strip_prefix(PREFIX)?.split(" : ").next()?;
        let (cause, incident) = ours.strip_suffix(')')?.rsplit_once(" (incident ")?;
        Some(Self { incident: incident.parse().ok()?, cause: cause.into() })
    }
}

impl std::fmt::Display for Mark {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{PREFIX}{} (incident {})", self.cause, self.incident)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// Leave the scheduler alone.
    #[default]
    Rest,
    /// Look once for a cordon of ours that the store does not know of.
    Find,
    /// Take the node out.
    Out(Mark),
    /// It was seen to be out on our account. If it no longer is, a person has acted.
    Hold(Mark),
    /// Undo all that is ours.
    In,
}

/// The node, as the scheduler shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub is_out: bool,
    pub mark: Option<Mark>,
    /// Slurm has put a reason of its own in place of any other, as it does when a GPU is missing.
    pub is_overwritten: bool,
    pub is_exempt: bool,
    /// It bears no trace of us, as when it has been deleted and has registered anew.
    pub is_blank: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Move {
    /// Take a place under the brake, and cordon.
    Cordon(Mark),
    /// Keep the cordon that we have, under this mark.
    Keep(Mark),
    /// Lift the cordon if it is ours, and give up our mark and our place.
    Release,
    Nothing,
}

/// Where things stand once a move has been made.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Ours,
    /// Someone else has the node out.
    Theirs,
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
    Found(Mark),
}

impl Standing {
    /// Why the node is not as we want it.
    pub fn obstacle(&self) -> Option<&str> {
        match self {
            Self::Blocked(why) | Self::Failed(why) => Some(why),
            Self::Theirs => Some("someone else has the node out of service"),
            Self::Exempt => Some("the node is labelled gpuwarden/cordon=never"),
            _ => None,
        }
    }
}

pub fn plan(goal: &Goal, view: &View) -> (Move, Standing) {
    let ours = view.mark.as_ref().filter(|_| view.is_out);
    match (goal, ours) {
        (Goal::Rest, _) => (Move::Nothing, Standing::Clear),
        (Goal::Find, Some(mark)) => (Move::Nothing, Standing::Found(mark.clone())),
        (Goal::Find | Goal::In, _) => (Move::Release, Standing::Clear),
        (Goal::Hold(mark), Some(_)) => (Move::Keep(mark.clone()), Standing::Ours),
        // We may have stopped before the brake had been checked.
        (Goal::Out(mark), Some(_)) => (Move::Cordon(mark.clone()), Standing::Ours),
        (Goal::Hold(_), None) if view.is_overwritten => (Move::Nothing, Standing::Ours),
        (_, None) if view.is_out => (Move::Release, Standing::Theirs),
        (Goal::Hold(_), None) if view.is_blank => (Move::Nothing, Standing::Forgotten),
        (Goal::Hold(_), None) => (Move::Nothing, Standing::Lifted),
        (Goal::Out(mark), None) if view.mark.as_ref() == Some(mark) => {
            (Move::Nothing, Standing::Lifted)
        }
        (Goal::Out(_), None) if view.is_exempt => (Move::Release, Standing::Exempt),
        (Goal::Out(mark), None) => (Move::Cordon(mark.clone()), Standing::Ours),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_survives_slurms_additions_and_no_persons() {
        let mark = Mark { incident: 7, cause: "GPU 3 xid:79".into() };
        assert_eq!(Mark::parse(&format!("{mark} : reboot issued")), Some(mark.clone()));
        for reworded in
            [format!("{mark}, ticket 12"), format!("was {mark}"), "gpuwarden: mine now".into()]
        {
            assert_eq!(Mark::parse(&reworded), None);
        }
    }
}
