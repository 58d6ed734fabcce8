//! The reasons for which a GPU runs below its full clocks.

use crate::Signal;

/// One cause of lowered clocks. Idling and clocks that the operator set are not among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThrottleReason {
    name: &'static str,
    bit: u64,
    counter: Option<Signal>,
}

impl ThrottleReason {
    /// Every reason.
    pub const ALL: &[Self] = &[
        Self { name: "power_cap", bit: 0x4, counter: Some(Signal::PowerCapTime) },
        Self { name: "hw_slowdown", bit: 0x8, counter: None },
        Self { name: "sync_boost", bit: 0x10, counter: Some(Signal::SyncBoostTime) },
        Self { name: "sw_thermal", bit: 0x20, counter: Some(Signal::SwThermalTime) },
        Self { name: "hw_thermal", bit: 0x40, counter: Some(Signal::HwThermalTime) },
        Self { name: "power_brake", bit: 0x80, counter: Some(Signal::PowerBrakeTime) },
    ];

    /// The reason's name in labels.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// Whether a reading of [`Signal::ThrottleReasons`] includes this reason.
    pub fn is_in(self, mask: f64) -> bool {
        mask as u64 & self.bit != 0
    }

    /// The driver's own count of the time spent so, where any driver keeps one.
    pub fn counter(self) -> Option<Signal> {
        self.counter
    }
}
