//! The reasons for which a GPU runs below its full clocks.

use strum::{IntoStaticStr, VariantArray};

use crate::Signal;

/// One cause of lowered clocks. Idling and clocks that the operator set are not among them.
///
/// Each discriminant is the reason's bit in [`Signal::ThrottleReasons`]. That reading is exported
/// and recorded, so the bits never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum ThrottleReason {
    /// The driver holds the GPU at its power limit.
    PowerCap = 0x4,
    /// The hardware has slowed the GPU sharply, for heat or for power.
    HwSlowdown = 0x8,
    /// The GPU is held to the clock of the slowest GPU in its group.
    SyncBoost = 0x10,
    /// The driver has slowed the GPU for heat.
    SwThermal = 0x20,
    /// The hardware has slowed the GPU for heat.
    HwThermal = 0x40,
    /// The power supply has asked the GPU to slow down.
    PowerBrake = 0x80,
}

impl ThrottleReason {
    /// Every reason.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// The reason's name in labels.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether a reading of [`Signal::ThrottleReasons`] includes this reason.
    pub fn is_in(self, mask: f64) -> bool {
        ThrottleReasonSet::from_value(mask).contains(self)
    }

    /// The driver's own count of the time spent so, where any driver keeps one.
    pub fn counter(self) -> Option<Signal> {
        match self {
            Self::PowerCap => Some(Signal::PowerCapTime),
            Self::HwSlowdown => None,
            Self::SyncBoost => Some(Signal::SyncBoostTime),
            Self::SwThermal => Some(Signal::SwThermalTime),
            Self::HwThermal => Some(Signal::HwThermalTime),
            Self::PowerBrake => Some(Signal::PowerBrakeTime),
        }
    }
}

/// The reasons that hold a GPU's clocks down at one moment.
///
/// A vendor may use the bits that no [`ThrottleReason`] has. They are exported, and never judged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThrottleReasonSet(u64);

impl ThrottleReasonSet {
    /// The reasons that a reading stands for.
    pub fn from_value(value: f64) -> Self {
        Self(value as u64)
    }

    /// The reading that stands for these reasons.
    pub fn value(self) -> f64 {
        self.0 as f64
    }

    /// Whether the reason is among them.
    pub fn contains(self, reason: ThrottleReason) -> bool {
        self.0 & reason as u64 != 0
    }

    /// The reasons, in the order of [`ThrottleReason::ALL`].
    pub fn iter(self) -> impl Iterator<Item = ThrottleReason> {
        ThrottleReason::ALL.iter().copied().filter(move |&reason| self.contains(reason))
    }
}

impl FromIterator<ThrottleReason> for ThrottleReasonSet {
    fn from_iter<I: IntoIterator<Item = ThrottleReason>>(reasons: I) -> Self {
        Self(reasons.into_iter().fold(0, |bits, reason| bits | reason as u64))
    }
}
