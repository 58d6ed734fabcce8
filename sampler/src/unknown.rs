//! Why a reading has no value.

const FIRST_WITHOUT_CODE: u64 = 1 << 32;

/// Why a reading has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Unknown {
    /// This GPU or driver does not have the signal, or not in its present mode.
    #[error("unsupported")]
    Unsupported,
    /// The driver wants more privilege.
    #[error("denied")]
    Denied,
    /// A profiler holds the counters.
    #[error("in use by a profiler")]
    InUse,
    /// The value cannot be true, and was discarded.
    #[error("out of range")]
    OutOfRange,
    /// The GPU has fallen off the bus or is otherwise out of reach.
    #[error("GPU lost")]
    Lost,
    /// The GPU's firmware has crashed, and the driver refuses every call until a reset.
    #[error("GPU needs a reset")]
    ResetRequired,
    /// The driver has been unloaded or replaced.
    #[error("driver not loaded")]
    DriverGone,
    /// Any other failure, with the driver's own code.
    #[error("driver error {0}")]
    Error(u32),
}

impl Unknown {
    pub(crate) const WITHOUT_CODE: [Self; 7] = [
        Self::Unsupported,
        Self::Denied,
        Self::InUse,
        Self::OutOfRange,
        Self::Lost,
        Self::DriverGone,
        Self::ResetRequired,
    ];

    /// Whether it is about the whole GPU, so that no other call to it is worth making.
    pub fn ends_sampling(self) -> bool {
        matches!(self, Self::Lost | Self::ResetRequired | Self::DriverGone)
    }

    /// A driver's code is stored as itself, and the other causes follow the highest code.
    pub(crate) fn to_bits(self) -> u64 {
        if let Self::Error(code) = self {
            return code.into();
        }
        let position = Self::WITHOUT_CODE.iter().take_while(|&&cause| cause != self).count();
        FIRST_WITHOUT_CODE + position as u64
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        match bits.checked_sub(FIRST_WITHOUT_CODE) {
            Some(position) => Self::WITHOUT_CODE[position as usize],
            None => Self::Error(bits as u32),
        }
    }
}
