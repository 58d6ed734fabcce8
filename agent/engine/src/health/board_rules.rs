//! Runs every rule that judges readings, for one board.

use std::time::Duration;

use gpuwarden_config::Config;

use super::anomalies::Anomalies;
use super::anomaly::Component;
use super::board_rule::{
    Baselines, BoardEvent, BoardRule, BoardState, BoardStep, Observation, Restart,
};
use super::definition::JudgedBy;
use super::rules::AnomalyKind;

/// The rules in the order of their kinds.
pub(crate) struct BoardRules(Vec<(AnomalyKind, Box<dyn BoardRule>)>);

impl BoardRules {
    pub(crate) fn new() -> Self {
        let mut rules = Vec::new();
        for &kind in AnomalyKind::ALL {
            if let JudgedBy::Readings(new_rule) = kind.definition().judged_by {
                rules.push((kind, new_rule()));
            }
        }
        Self(rules)
    }

    pub(crate) fn observe(
        &mut self,
        uuid: &str,
        observation: &Observation,
        anomalies: &mut Anomalies,
    ) {
        let settings = &observation.config.health;
        for (kind, rule) in &mut self.0 {
            if let Some(verdict) = rule.observe(observation) {
                let component = Component::Gpu(uuid.into());
                anomalies.judge(observation.sample.at, &component, *kind, verdict, settings);
            }
        }
    }

    pub(crate) fn judge(
        &mut self,
        now: Duration,
        component: &Component,
        board: &BoardState,
        boards: &[BoardState],
        config: &Config,
        anomalies: &mut Anomalies,
    ) {
        for (kind, rule) in &mut self.0 {
            let is_accepted = anomalies.is_accepted(component, (*kind).into());
            let step = BoardStep { now, board, boards, is_accepted, config };
            if let Some(verdict) = rule.judge(&step) {
                anomalies.judge(now, component, *kind, verdict, &config.health);
            }
        }
    }

    pub(crate) fn notify(&mut self, event: BoardEvent) {
        for (_, rule) in &mut self.0 {
            rule.notify(event);
        }
    }

    pub(crate) fn baselines(&self) -> Baselines {
        let mut baselines = Baselines::default();
        for (_, rule) in &self.0 {
            rule.save(&mut baselines);
        }
        baselines
    }

    /// `critical` are the kinds that were critical on this board when the checkpoint was saved.
    pub(crate) fn restore(&mut self, restart: &Restart, critical: &[AnomalyKind]) {
        for (kind, rule) in &mut self.0 {
            rule.restore(restart, critical.contains(kind));
        }
    }
}
