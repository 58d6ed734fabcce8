//! The processes that use a GPU.

use std::time::Duration;

use crate::Unknown;

/// A process that has a context on a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process {
    /// Its id in our PID namespace.
    pub pid: u32,
    /// The GPU memory that it holds, where the driver tells.
    pub memory_bytes: Option<u64>,
    /// Its utilization of the busiest engine over the last seconds. No process has one if the
    /// driver cannot tell whose all the work was.
    pub utilization: Option<f64>,
}

/// The compute, graphics and MPS processes on one GPU, each once.
#[derive(Clone, Debug, Default)]
pub struct ProcessList {
    at: Duration,
    processes: Vec<Process>,
}

impl ProcessList {
    /// Room for seven MIG instances with 60 MPS clients each.
    pub const CAPACITY: usize = 512;

    /// An empty list that never allocates again.
    pub(crate) fn with_room() -> Self {
        Self { at: Duration::ZERO, processes: Vec::with_capacity(Self::CAPACITY) }
    }

    pub(crate) fn copy_from(&mut self, other: &Self) {
        self.at = other.at;
        self.processes.clone_from(&other.processes);
    }

    /// When the list was last known to be true.
    pub fn at(&self) -> Duration {
        self.at
    }

    /// The processes.
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// Makes it the empty list of that time.
    pub(crate) fn clear(&mut self, at: Duration) {
        self.at = at;
        self.processes.clear();
    }

    /// A process with both kinds of context is in two of the driver's lists, each time with all
    /// of its memory, so the figures must not be added.
    pub(crate) fn add(
        &mut self,
        pid: u32,
        memory_bytes: Option<u64>,
        utilization: Option<f64>,
    ) -> Result<(), Unknown> {
        if let Some(known) = self.processes.iter_mut().find(|known| known.pid == pid) {
            known.memory_bytes = known.memory_bytes.max(memory_bytes);
            return Ok(());
        }
        if self.processes.len() == Self::CAPACITY {
            return Err(Unknown::OutOfRange);
        }
        self.processes.push(Process { pid, memory_bytes, utilization });
        Ok(())
    }
}
