//! Gives each row its GPU, and its time since the start of the trace.

use std::collections::HashMap;
use std::time::Duration;

use gpuwarden_sampler::GpuInfo;
use jiff::SignedDuration;

use super::error::{BadLine, TraceError};
use super::row::ParsedRow;
use super::time::TraceTime;
use super::warning::TraceWarnings;

const MAX_GPUS: usize = 1024;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct TraceTimeline {
    start: TraceTime,
    gpus: Vec<GpuInfo>,
    /// There is one clock for each of `gpus`.
    clocks: Vec<RowClock>,
}

impl TraceTimeline {
    pub(super) fn starting_at(start: TraceTime) -> Self {
        Self { start, gpus: Vec::new(), clocks: Vec::new() }
    }

    pub(super) fn gpus(&self) -> &[GpuInfo] {
        &self.gpus
    }

    /// The median step between two rows of one GPU.
    pub(super) fn usual_interval(mut self, rows: &[ParsedRow]) -> Result<Duration, TraceError> {
        let mut previous_times = HashMap::new();
        let mut steps = Vec::new();
        for row in rows {
            let (gpu, elapsed) = self.place(row, &mut TraceWarnings::default())?;
            if let Some(&previous) = previous_times.get(&gpu)
                && elapsed > previous
            {
                steps.push(elapsed - previous);
            }
            previous_times.insert(gpu, elapsed);
        }

        steps.sort_unstable();
        let middle = steps.len().saturating_sub(1) / 2;
        Ok(steps.get(middle).copied().unwrap_or_default())
    }

    /// Returns the place of the row's GPU in [`Self::gpus`], and the row's time since the start.
    pub(super) fn place(
        &mut self,
        row: &ParsedRow,
        warnings: &mut TraceWarnings,
    ) -> Result<(usize, Duration), TraceError> {
        let gpu = self.record(row, warnings).map_err(|cause| cause.at(row.line))?;
        Ok((gpu, self.clocks[gpu].elapsed))
    }

    fn record(&mut self, row: &ParsedRow, warnings: &mut TraceWarnings) -> Result<usize, BadLine> {
        let Some(gpu) = self.find_gpu(row)? else { return self.add_gpu(row) };
        self.clocks[gpu].advance(row, warnings)?;
        Ok(gpu)
    }

    fn add_gpu(&mut self, row: &ParsedRow) -> Result<usize, BadLine> {
        let position = self.gpus.len();
        if position == MAX_GPUS {
            return Err(BadLine::TooManyGpus);
        }

        let elapsed = step_to(row, self.start)?.try_into().unwrap_or_default();
        let index = row.index.unwrap_or(position as u32);
        let mig_profiles = crate::mig_profiles::of_model(row.gpu.model.as_deref());
        self.gpus.push(GpuInfo { index, mig_profiles, ..row.gpu.clone() });
        self.clocks.push(RowClock { latest: row.time, elapsed, stepped_back: false });
        Ok(position)
    }

    fn find_gpu(&self, row: &ParsedRow) -> Result<Option<usize>, BadLine> {
        let wanted = &row.gpu;
        let mut gpus = self.gpus.iter();
        if let Some(index) = row.index {
            Ok(self.find_indexed_gpu(index, &wanted.uuid))
        } else if !wanted.uuid.is_empty() {
            Ok(gpus.position(|gpu| gpu.uuid == wanted.uuid))
        } else if wanted.pci_bus_id.is_some() {
            Ok(gpus.position(|gpu| gpu.pci_bus_id == wanted.pci_bus_id))
        } else if wanted.serial.is_some() {
            Ok(gpus.position(|gpu| gpu.serial == wanted.serial))
        } else if row.has_id_column && self.gpus.len() > 1 {
            Err(BadLine::UnnamedGpu)
        } else {
            Ok(gpus.position(|gpu| wanted.model.is_none() || gpu.model == wanted.model))
        }
    }

    /// The UUID comes first, because indexes shift when a GPU drops out, and repeat between nodes.
    /// The index is still needed: a GPU that has stopped answering has no UUID, and people who
    /// share a log often overwrite every UUID with the same placeholder.
    fn find_indexed_gpu(&self, index: u32, uuid: &str) -> Option<usize> {
        let is_real_uuid = uuid.len() == 40 && uuid.contains(|c| matches!(c, '1'..='9'));
        if is_real_uuid && let Some(position) = self.gpus.iter().position(|gpu| gpu.uuid == uuid) {
            return Some(position);
        }

        let uuid_fits = |gpu: &GpuInfo| uuid.is_empty() || gpu.uuid.is_empty() || gpu.uuid == uuid;
        self.gpus.iter().rposition(|gpu| gpu.index == index && uuid_fits(gpu))
    }
}

/// The time that the rows of one GPU have covered. It never runs backwards.
#[derive(Clone)]
struct RowClock {
    latest: TraceTime,
    elapsed: Duration,
    stepped_back: bool,
}

impl RowClock {
    fn advance(&mut self, row: &ParsedRow, warnings: &mut TraceWarnings) -> Result<(), BadLine> {
        let step = step_to(row, self.latest)?;

        if step.is_zero() && row.time.resolution > SECOND {
            return Err(BadLine::NoSeconds);
        }
        if step.is_zero() && row.time.resolution == SECOND {
            warnings
                .add(row.line, "rows share a whole-second timestamp, so totals are approximate");
        }

        // nvidia-smi prints local time, which steps back once when summer time ends.
        if step.is_negative() && self.stepped_back {
            return Err(BadLine::OutOfOrder);
        }
        if step.is_negative() {
            warnings.add(row.line, "the time steps back, and the step was counted as no time");
        } else {
            self.elapsed = self.elapsed.saturating_add(step.unsigned_abs());
        }

        self.latest = row.time;
        self.stepped_back = step.is_negative();
        Ok(())
    }
}

fn step_to(row: &ParsedRow, earlier: TraceTime) -> Result<SignedDuration, BadLine> {
    if row.time.repeats_after != earlier.repeats_after {
        return Err(BadLine::MixedTimestamps);
    }
    row.time.since(earlier).ok_or_else(|| BadLine::AmbiguousDate(row.timestamp.clone()))
}
