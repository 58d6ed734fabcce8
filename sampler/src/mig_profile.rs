//! The sizes of MIG instance into which a GPU can be divided.

/// An instance has a little less memory than its name says.
const USABLE_MEMORY: f64 = 0.9;

const GIBIBYTE: f64 = 1024.0 * 1024.0 * 1024.0;

/// One size of MIG instance, as a part of the whole GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MigProfile {
    /// Its compute slices.
    pub slices: u8,
    /// The compute slices of the whole GPU.
    pub board_slices: u8,
    /// Its memory, in eighths of the GPU's.
    pub memory_eighths: u8,
}

impl MigProfile {
    fn memory_share(&self) -> f64 {
        f64::from(self.memory_eighths) / 8.0
    }

    /// Whether it has room for work that takes `bytes` and that utilization of the whole GPU.
    pub fn fits(&self, board_bytes: f64, bytes: f64, utilization: f64) -> bool {
        let compute_share = f64::from(self.slices) / f64::from(self.board_slices);
        bytes <= USABLE_MEMORY * self.memory_share() * board_bytes && utilization <= compute_share
    }

    /// Its name on a GPU with that much memory, as in `1g.10gb`.
    pub fn name(&self, board_bytes: f64) -> String {
        let gigabytes = (self.memory_share() * (board_bytes / GIBIBYTE).ceil()).round();
        format!("{}g.{gigabytes}gb", self.slices)
    }
}

/// Those of the simulator's GPUs, which are the profiles of an H100.
pub const SIMULATED_MIG_PROFILES: &[MigProfile] = &[
    MigProfile { slices: 1, board_slices: 7, memory_eighths: 1 },
    MigProfile { slices: 1, board_slices: 7, memory_eighths: 2 },
    MigProfile { slices: 2, board_slices: 7, memory_eighths: 2 },
    MigProfile { slices: 3, board_slices: 7, memory_eighths: 4 },
    MigProfile { slices: 4, board_slices: 7, memory_eighths: 4 },
];
