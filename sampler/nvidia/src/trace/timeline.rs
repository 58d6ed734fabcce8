//! Gives each row its GPU, and its time since the start of the trace.

use std::time::Duration;

use super::rounds::{self, Rounds};
use super::rows::Row;
use super::stamp::{SECOND, Stamp};
use super::{TraceError, Warnings};
use gpuwarden_sampler::GpuInfo;

const MAX_GPUS: usize = 1024;

#[derive(Clone)]
pub(super) struct Timeline {
    origin: Stamp,
    gpus: Vec<GpuInfo>,
    clocks: Vec<GpuClock>,
    rounds: Option<Rounds>,
}

#[derive(Clone)]
struct GpuClock {
    last: Stamp,
    elapsed: i64,
    went_back: bool,
}

impl Timeline {
    pub(super) fn new(first_rows: &[Row], warnings: &mut Warnings) -> Self {
        let first = &first_rows[0];
        let rounds = Rounds::detect(first_rows);
        if let Some(Rounds { gpus, .. }) = rounds {
            let message = format!(
                "no column names the GPU, and the rows come {gpus} at a time: read them as {gpus} \
                 GPUs in turn. Add index to --query-gpu to be sure"
            );
            warnings.add(first.line, &message);
        } else if rounds::look_mixed(first_rows) {
            let message = "no column names the GPU, and the rows may be of several: read them as one. Add index to --query-gpu";
            warnings.add(first.line, message);
        }
        if first.stamp.wraps_after.is_some() {
            warnings.add(
                first.line,
                "the timestamps have lost their date, so long gaps read too short",
            );
        }
        Self { origin: first.stamp, gpus: Vec::new(), clocks: Vec::new(), rounds }
    }

    pub(super) fn gpus(&self) -> &[GpuInfo] {
        &self.gpus
    }

    /// The median step between two rows of one GPU.
    pub(super) fn usual_interval(mut self, rows: &[Row]) -> Result<Duration, TraceError> {
        let (mut last, mut steps) = (Vec::new(), Vec::new());
        for row in rows {
            let (gpu, at) = self.place(row, &mut Warnings::default())?;
            last.resize(self.gpus.len(), at);
            steps.extend(Some(at - std::mem::replace(&mut last[gpu], at)).filter(|s| !s.is_zero()));
        }
        steps.sort_unstable();
        Ok(steps.get(steps.len().saturating_sub(1) / 2).copied().unwrap_or_default())
    }

    pub(super) fn place(
        &mut self,
        row: &Row,
        warnings: &mut Warnings,
    ) -> Result<(usize, Duration), TraceError> {
        let fail = |cause: &str| TraceError::Line { line: row.line, cause: cause.into() };
        let index = row.index.or_else(|| Some(self.rounds.as_mut()?.position(row.stamp)));
        let gpu = match self.find(index, row).map_err(fail)? {
            Some(gpu) => {
                self.clocks[gpu].advance(row, warnings).map_err(fail)?;
                gpu
            }
            None if self.gpus.len() == MAX_GPUS => return Err(fail("more than 1024 GPUs")),
            None => {
                let index = index.unwrap_or(self.gpus.len() as u32);
                let mig_profiles = crate::mig_profiles::of_model(row.gpu.model.as_deref());
                self.gpus.push(GpuInfo { index, mig_profiles, ..row.gpu.clone() });
                let elapsed = row.stamp.since(&self.origin).unwrap_or(0).max(0);
                self.clocks.push(GpuClock { last: row.stamp, elapsed, went_back: false });
                self.gpus.len() - 1
            }
        };
        Ok((gpu, Duration::from_micros(self.clocks[gpu].elapsed as u64)))
    }

    /// Indexes shift when a GPU drops out, and repeat between nodes. But an index is still printed
    /// for a GPU that has stopped answering, and shared logs often have every UUID blanked alike.
    fn find(&self, index: Option<u32>, row: &Row) -> Result<Option<usize>, &'static str> {
        let (mut gpus, named) = (self.gpus.iter(), &row.gpu);
        let genuine = named.uuid.len() == 40 && named.uuid.contains(|c| matches!(c, '1'..='9'));
        Ok(if let Some(index) = index {
            let may_be = |gpu: &GpuInfo| {
                named.uuid.is_empty() || gpu.uuid.is_empty() || gpu.uuid == named.uuid
            };
            let by_uuid = gpus.clone().position(|gpu| genuine && gpu.uuid == named.uuid);
            by_uuid.or_else(|| gpus.rposition(|gpu| gpu.index == index && may_be(gpu)))
        } else if !named.uuid.is_empty() {
            gpus.position(|gpu| gpu.uuid == named.uuid)
        } else if named.pci_bus_id.is_some() {
            gpus.position(|gpu| gpu.pci_bus_id == named.pci_bus_id)
        } else if named.serial.is_some() {
            gpus.position(|gpu| gpu.serial == named.serial)
        } else if row.identifies && self.gpus.len() > 1 {
            return Err("the row does not say which GPU it is about");
        } else {
            gpus.position(|gpu| named.model.is_none() || gpu.model == named.model)
        })
    }
}

impl GpuClock {
    fn advance(&mut self, row: &Row, warnings: &mut Warnings) -> Result<(), &'static str> {
        let step = row.stamp.since(&self.last).ok_or(
            "cannot tell whether the day or the month comes first: save the dates as year/month/day",
        )?;
        match step {
            0 if row.stamp.resolution > SECOND => {
                return Err(
                    "the timestamps have lost their seconds, as happens in a spreadsheet: \
                            format the column as yyyy/mm/dd hh:mm:ss.000 and save it again",
                );
            }
            0 if row.stamp.resolution == SECOND => {
                warnings.add(
                    row.line,
                    "rows share a whole-second timestamp, so totals are approximate",
                );
            }
            ..0 if self.went_back => return Err("the rows are not in order: sort them by time"),
            // nvidia-smi prints local time, which falls back in autumn.
            ..0 => warnings.add(row.line, "time steps back: counted as no time at all"),
            _ => {}
        }
        *self = Self {
            last: row.stamp,
            elapsed: self.elapsed.saturating_add(step.max(0)),
            went_back: step < 0,
        };
        Ok(())
    }
}
