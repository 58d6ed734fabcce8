//! What a simulation has counted.

use std::collections::BTreeMap;

use super::workload::WorkloadKind;

/// Times are in GPU-seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub held: f64,
    pub idle: f64,
    pub busy: f64,
    pub unallocated: f64,
    pub joules: f64,
    pub cost: f64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    /// The number of jobs that started, by kind.
    pub jobs: BTreeMap<WorkloadKind, u32>,
    /// The jobs that the reaper ended.
    pub ended: u32,
    pub woke_in_grace: u32,
    /// The jobs that the reaper ended before they had been idle for their limit and the grace period.
    pub wrongly_ended: u32,
    /// The jobs that the reaper did not end in time.
    pub missed: u32,
    pub truth: Totals,
    pub ledger: Totals,
    pub jobs_in_ledger: usize,
    /// The jobs that a reaper that samples every 30 s would have ended too early.
    pub sampler_wrongly_ended: BTreeMap<WorkloadKind, u32>,
    /// The GPU-seconds that it would have taken for idle.
    pub sampler_idle: f64,
}

impl Outcome {
    pub fn job_count(&self) -> u32 {
        self.jobs.values().sum()
    }

    /// How far each of the ledger's figures is from the truth, as a share of the truth.
    pub fn errors(&self) -> [(&'static str, f64); 6] {
        let Self { ledger, truth, .. } = self;
        let error = |in_ledger: f64, in_truth: f64| (in_ledger / in_truth - 1.0).abs();
        [
            ("held time", error(ledger.held, truth.held)),
            ("idle time", error(ledger.idle, truth.idle)),
            ("busy time", error(ledger.busy, truth.busy)),
            ("unallocated time", error(ledger.unallocated, truth.unallocated)),
            ("energy", error(ledger.joules, truth.joules)),
            ("cost", error(ledger.cost, truth.cost)),
        ]
    }
}
