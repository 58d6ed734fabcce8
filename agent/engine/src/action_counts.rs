//! How often the cordon or the reaper has acted since the agent started.

use std::collections::BTreeMap;

use gpuwarden_config::Mode;
use gpuwarden_model::incident::{Action, ActionOutcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ActionLabels {
    pub action: &'static str,
    pub mode: &'static str,
    pub outcome: &'static str,
}

#[derive(Clone, Debug, Default)]
pub struct ActionCounts(BTreeMap<ActionLabels, u64>);

impl ActionCounts {
    pub(crate) fn count(&mut self, action: Action, mode: Mode, outcome: ActionOutcome) {
        let labels =
            ActionLabels { action: action.into(), mode: mode.as_str(), outcome: outcome.into() };
        *self.0.entry(labels).or_default() += 1;
    }

    pub fn iter(&self) -> impl Iterator<Item = (ActionLabels, u64)> {
        self.0.iter().map(|(&labels, &count)| (labels, count))
    }
}
