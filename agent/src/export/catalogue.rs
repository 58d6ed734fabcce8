//! One row per metric: its name, labels and help, and how to read it from a snapshot.
//!
//! The exposition and `docs/reference/metrics.md` both derive from these rows. The name gives the type and
//! the unit: a counter ends in `_total`, and before that comes the base unit.

/// A row that shows the latest reading of one signal, or of one for each value of a label.
macro_rules! latest {
    ($name:literal, $signal:ident, $help:literal) => {
        Metric { name: $name, labels: &[], help: $help, read: |gpu, emit| emit(&[], gpu.readings.value($signal)) }
    };
    ($name:literal, $label:literal: [$($value:literal => $signal:ident),*], $help:literal) => {
        Metric {
            name: $name,
            labels: &[$label],
            help: $help,
            read: |gpu, emit| { $(emit(&[$value], gpu.readings.value($signal));)* },
        }
    };
}

mod accounting;
mod agent;
mod cordon;
mod gpu;
mod hardware;
mod job;
mod mig;
#[cfg(test)]
mod reference;

use gpuwarden_engine::{GpuSnapshot, JobSnapshot, JobTotals, TeamSnapshot};

use super::PublishedSnapshot;

/// Takes the values of a row's own labels, and the series' value. An unknown value is left out.
pub(super) type Emit<'a> = &'a mut dyn FnMut(&[&str], Option<f64>);

pub(super) struct Metric<Subject> {
    pub(super) name: &'static str,
    /// Beside those that name the subject.
    pub(super) labels: &'static [&'static str],
    pub(super) help: &'static str,
    pub(super) read: fn(&Subject, Emit),
}

pub(super) const GPU_LABELS: [&str; 2] = ["gpu", "uuid"];
pub(super) static GPU: &[Metric<GpuSnapshot>] = gpu::METRICS;
pub(super) static GPU_TIME: &[Metric<GpuSnapshot>] = accounting::GPU;
pub(super) static HARDWARE: &[Metric<GpuSnapshot>] = hardware::METRICS;

pub(super) const MIG_LABELS: [&str; 3] = ["gpu", "uuid", "mig_instance"];
pub(super) static MIG: &[Metric<GpuSnapshot>] = mig::METRICS;

pub(super) static DEVICES: &[Metric<PublishedSnapshot>] = hardware::DEVICES;

pub(super) const JOB_LABELS: [&str; 2] = ["scheduler", "job_id"];
pub(super) static JOB: &[Metric<JobSnapshot>] = job::METRICS;

pub(super) const BILL_LABELS: [&str; 4] = ["scheduler", "job_id", "user", "team"];
pub(super) static BILL: &[Metric<JobTotals>] = accounting::JOB;

pub(super) static TEAM: &[Metric<TeamSnapshot>] = accounting::TEAM;

pub(super) static CORDON: &[Metric<PublishedSnapshot>] = cordon::METRICS;
pub(super) static AGENT: &[Metric<PublishedSnapshot>] = agent::METRICS;

impl<Subject> Metric<Subject> {
    pub(super) fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }

    /// The name without its unit and `_total`, and the unit.
    pub(super) fn stem_and_unit(&self) -> (&'static str, Option<&'static str>) {
        let family = self.name.strip_suffix("_total").unwrap_or(self.name);
        match family.rsplit_once('_') {
            Some((
                stem,
                unit @ ("seconds" | "bytes" | "ratio" | "watts" | "joules" | "celsius" | "hertz"),
            )) => (stem, Some(unit)),
            _ => (family, None),
        }
    }
}
