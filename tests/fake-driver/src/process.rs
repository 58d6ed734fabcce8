//! The table of the processes on one GPU.

use crate::cell::SharedU64;

const MAX_PROCESSES: usize = 600;

/// Which of NVML's three process lists holds a process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcessKind {
    /// A process with a CUDA context.
    Compute,
    /// A process with an OpenGL or a Vulkan context.
    Graphics,
    /// A client of the Multi-Process Service.
    Mps,
}

pub(crate) struct ListedProcess {
    pub(crate) pid: u32,
    /// `u64::MAX` means that the driver does not know.
    pub(crate) bytes: u64,
    /// The MIG device on which it runs.
    pub(crate) mig_index: Option<usize>,
}

#[repr(C)]
struct ProcessEntry {
    /// This is 0 while the entry is free.
    pid: SharedU64,
    kind: SharedU64,
    bytes: SharedU64,
    /// This is 0 for a process that is not on a MIG device.
    mig_index_plus_one: SharedU64,
    is_idle: SharedU64,
}

impl ProcessEntry {
    fn read(&self) -> ListedProcess {
        ListedProcess {
            pid: self.pid.get() as u32,
            bytes: self.bytes.get(),
            mig_index: (self.mig_index_plus_one.get() as usize).checked_sub(1),
        }
    }
}

#[repr(C)]
pub(crate) struct ProcessTable {
    entries: [ProcessEntry; MAX_PROCESSES],
    /// Only this many entries have ever been used, so a search can stop there.
    entries_used: SharedU64,
}

impl ProcessTable {
    fn used_entries(&self) -> impl Iterator<Item = &ProcessEntry> {
        self.entries[..self.entries_used.get() as usize].iter()
    }

    fn entries_of(&self, pid: u32) -> impl Iterator<Item = &ProcessEntry> {
        self.used_entries().filter(move |entry| entry.pid.get() == u64::from(pid))
    }

    pub(crate) fn add(&self, kind: ProcessKind, process: ListedProcess) {
        let free =
            self.entries.iter().position(|entry| entry.pid.get() == 0).expect("a free entry");
        let entry = &self.entries[free];
        entry.is_idle.set(0);
        entry.mig_index_plus_one.set(process.mig_index.map_or(0, |index| index as u64 + 1));
        entry.bytes.set(process.bytes);
        entry.kind.set(kind as u64);

        // The pid is written last, because it makes the entry visible to the library.
        entry.pid.set(process.pid.into());
        self.entries_used.set(self.entries_used.get().max(free as u64 + 1));
    }

    pub(crate) fn remove(&self, pid: u32) {
        for entry in self.entries_of(pid) {
            entry.pid.set(0);
        }
    }

    pub(crate) fn set_idle(&self, pid: u32, is_idle: bool) {
        for entry in self.entries_of(pid) {
            entry.is_idle.set(is_idle.into());
        }
    }

    pub(crate) fn is_idle(&self, pid: u32) -> bool {
        self.entries_of(pid).any(|entry| entry.is_idle.get() == 1)
    }

    /// The processes of one kind on one MIG device, or on the whole GPU for `None`.
    pub(crate) fn list(
        &self,
        mig_index: Option<usize>,
        kind: ProcessKind,
    ) -> impl Iterator<Item = ListedProcess> {
        self.used_entries()
            .filter(move |entry| entry.kind.get() == kind as u64)
            .map(ProcessEntry::read)
            .filter(|process| process.pid != 0)
            .filter(move |process| mig_index.is_none() || process.mig_index == mig_index)
    }
}
