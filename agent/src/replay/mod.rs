//! Runs an `nvidia-smi` log or a recorded incident through the engine, and sums it up.

mod incident;
mod replayer;
mod summary;
mod trace;

pub(crate) use self::incident::replay_incident;
pub(crate) use self::summary::{GpuSummary, ReplayEvent, ReplaySummary};
pub(crate) use self::trace::replay_trace;
