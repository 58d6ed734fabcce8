//! The kinds of fault in the campaign, and what each kind takes away from the agent.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    Hang,
    LostGpu,
    DriverReload,
    MigChange,
    ClockStep,
    SchedulerOutage,
    FullDisk,
    Kill,
    /// An Xid that a job causes and a burst of corrected errors, which look like faults of the GPU.
    HarmlessErrors,
    /// The agent is stopped for the fault's whole length.
    Downtime,
    /// One short run with the clock more than `state.retention` ahead.
    WrongClockStart,
    BlockedStderr,
    BlockedLedgerLog,
    LockedDatabase,
    /// The agent starts on a state folder that is read-only.
    ReadOnlyStart,
    /// The agent starts on a state folder that has no free inodes.
    NoInodesStart,
    DeletedDatabase,
    /// A start that finds a rule of a newer release, and one value that is no JSON.
    OddValues,
}

impl FaultKind {
    pub const ALL: [Self; 18] = [
        Self::Hang,
        Self::LostGpu,
        Self::DriverReload,
        Self::MigChange,
        Self::ClockStep,
        Self::SchedulerOutage,
        Self::FullDisk,
        Self::Kill,
        Self::HarmlessErrors,
        Self::Downtime,
        Self::WrongClockStart,
        Self::BlockedStderr,
        Self::BlockedLedgerLog,
        Self::LockedDatabase,
        Self::ReadOnlyStart,
        Self::NoInodesStart,
        Self::DeletedDatabase,
        Self::OddValues,
    ];

    /// The test could not do or undo two of these at once.
    fn changes_the_state_folder(self) -> bool {
        use FaultKind::*;
        [FullDisk, LockedDatabase, ReadOnlyStart, NoInodesStart, DeletedDatabase, OddValues]
            .contains(&self)
    }

    pub fn must_wait_for(self, other: Self) -> bool {
        self == other || (self.changes_the_state_folder() && other.changes_the_state_folder())
    }

    /// Whether the agent cannot tell who holds a GPU meanwhile.
    pub fn hides_allocations(self) -> bool {
        use FaultKind::*;
        [Hang, LostGpu, DriverReload, MigChange, SchedulerOutage].contains(&self)
    }

    /// Whether the agent cannot write to its database meanwhile.
    pub fn stops_saving(self) -> bool {
        use FaultKind::*;
        [FullDisk, LockedDatabase, ReadOnlyStart, NoInodesStart].contains(&self)
    }
}
