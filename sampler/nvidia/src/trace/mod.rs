//! Recorded `nvidia-smi --query-gpu=... --format=csv` logs, read as a stream of samples.
//!
//! `lines` decodes the file, `rows` turns lines into readings, and `timeline` gives each row its
//! GPU and its place in time.

mod columns;
mod lines;
mod number;
mod rounds;
mod rows;
mod stamp;
mod timeline;

use std::collections::VecDeque;
use std::io::Read;
use std::time::Duration;

use self::rows::{Row, Rows};
use self::timeline::Timeline;
use gpuwarden_sampler::{GpuInfo, Sample};

/// Rows read ahead to learn the trace's rhythm.
const LOOKAHEAD: usize = 1024;

/// Why a trace cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// The file as a whole is at fault.
    #[error("{0}")]
    File(String),
    /// One line is.
    #[error("line {line}: {cause}")]
    Line {
        /// Counted from 1.
        line: u64,
        /// What is wrong with it.
        cause: String,
    },
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Something that was skipped or assumed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceWarning {
    /// Where it first happened.
    pub line: u64,
    /// How often it happened.
    pub count: u64,
    /// What it was.
    pub message: String,
}

/// Messages never quote a cell, so there are only a few.
#[derive(Default)]
struct Warnings(Vec<TraceWarning>);

impl Warnings {
    fn add(&mut self, line: u64, message: &str) {
        match self.0.iter_mut().find(|warning| warning.message == message) {
            Some(warning) => warning.count += 1,
            None => self.0.push(TraceWarning { line, count: 1, message: message.into() }),
        }
    }
}

/// One row of a trace.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TraceRow {
    /// Its line in the file.
    pub line: u64,
    /// Its timestamp, as written.
    pub timestamp: String,
    /// Its GPU's place in [`Trace::gpus`].
    pub gpu: usize,
    /// Its readings, timed from the start of the trace.
    pub sample: Sample,
}

/// Reads a trace in constant memory. Stop at the first error.
pub struct Trace<R> {
    rows: Rows<R>,
    ahead: VecDeque<Row>,
    timeline: Timeline,
    interval: Duration,
    resolution: Duration,
}

impl<R: Read> Trace<R> {
    /// Reads the header and the first rows.
    pub fn new(input: R) -> Result<Self, TraceError> {
        let mut rows = Rows::new(input)?;
        let mut ahead = Vec::new();
        while ahead.len() < LOOKAHEAD
            && let Some(row) = rows.next()?
        {
            ahead.push(row);
        }
        if ahead.is_empty() {
            return Err(TraceError::File("the file has a header, but no complete row".into()));
        }
        let timeline = Timeline::new(&ahead, &mut rows.warnings);
        let interval = timeline.clone().usual_interval(&ahead)?;
        let finest = ahead.iter().map(|row| row.stamp.resolution).min().unwrap_or(0);
        let resolution = Duration::from_micros(finest.unsigned_abs());
        Ok(Self { rows, ahead: ahead.into(), timeline, interval, resolution })
    }

    /// The usual time between two rows of one GPU.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// The smallest step that the timestamps can show.
    pub fn resolution(&self) -> Duration {
        self.resolution
    }

    /// The GPUs met so far.
    pub fn gpus(&self) -> &[GpuInfo] {
        self.timeline.gpus()
    }

    /// What has been skipped or assumed so far.
    pub fn warnings(&self) -> &[TraceWarning] {
        &self.rows.warnings.0
    }
}

impl<R: Read> Iterator for Trace<R> {
    type Item = Result<TraceRow, TraceError>;

    fn next(&mut self) -> Option<Self::Item> {
        let row = self.ahead.pop_front().map(Ok).or_else(|| self.rows.next().transpose())?;
        Some(row.and_then(|row| {
            let (gpu, at) = self.timeline.place(&row, &mut self.rows.warnings)?;
            let sample = Sample { at, readings: row.readings, ..Sample::default() };
            Ok(TraceRow { line: row.line, timestamp: row.timestamp, gpu, sample })
        }))
    }
}

#[cfg(test)]
mod tests;
