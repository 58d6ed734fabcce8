//! What can be read from a GPU, how often, and which values are believable.

use std::ops::{BitAnd, BitOr, RangeInclusive, Sub};
use std::time::Duration;

/// How often a signal is read. Driver calls are the agent's real cost, so few are made every tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    EveryTick,
    HalfSecond,
    Second,
    TenSeconds,
}

impl Tier {
    pub(crate) const ALL: [Self; 4] =
        [Self::EveryTick, Self::HalfSecond, Self::Second, Self::TenSeconds];

    pub(crate) fn period(self, interval: Duration) -> Duration {
        interval.max(match self {
            Self::EveryTick => Duration::ZERO,
            Self::HalfSecond => Duration::from_millis(500),
            Self::Second => Duration::from_secs(1),
            Self::TenSeconds => Duration::from_secs(10),
        })
    }

    pub(crate) fn signals(self) -> SignalSet {
        Signal::ALL.iter().copied().filter(|signal| signal.tier() == self).collect()
    }
}

// Drivers mark a blank with a value near the top of its integer type. Every range ends below those.
const RATIO: RangeInclusive<f64> = 0.0..=1.0;
const WATTS: RangeInclusive<f64> = 0.0..=1e4;
const JOULES: RangeInclusive<f64> = 0.0..=1e13;
const BYTES: RangeInclusive<f64> = 0.0..=1e14;
const COUNT: RangeInclusive<f64> = 0.0..=1e14;
const SECONDS: RangeInclusive<f64> = 0.0..=1e9;
const CELSIUS: RangeInclusive<f64> = -50.0..=200.0;
const HERTZ: RangeInclusive<f64> = 0.0..=1e11;
const MASK: RangeInclusive<f64> = 0.0..=1e9;

macro_rules! signals {
    ($($variant:ident $name:literal $tier:ident $range:ident $doc:literal,)*) => {
        /// One quantity that a GPU reports, in base units.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Signal {
            $(#[doc = $doc] $variant,)*
        }

        impl Signal {
            /// Every signal. A signal's place in this list is `signal as usize`.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The signal's name in JSON and in logs.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(crate) fn tier(self) -> Tier {
                match self { $(Self::$variant => Tier::$tier,)* }
            }

            pub(crate) fn range(self) -> RangeInclusive<f64> {
                match self { $(Self::$variant => $range,)* }
            }
        }
    };
}

signals! {
    Utilization "utilization_ratio" EveryTick RATIO "Share of time in which a kernel ran.",
    MemoryUtilization "memory_utilization_ratio" EveryTick RATIO "Share of time in which memory was accessed.",
    Power "power_watts" EveryTick WATTS "Instant power draw.",
    MemoryUsed "memory_used_bytes" HalfSecond BYTES "Memory in use.",
    MemoryTotal "memory_total_bytes" HalfSecond BYTES "Memory installed.",
    Energy "energy_joules" HalfSecond JOULES "Energy since the driver loaded.",
    EccCorrected "ecc_corrected_errors" HalfSecond COUNT "Corrected errors since the driver loaded.",
    EccUncorrected "ecc_uncorrected_errors" HalfSecond COUNT "Uncorrected errors since the driver loaded.",
    ThrottleReasons "throttle_reasons_mask" HalfSecond MASK "The reasons now holding the clocks down, as NVML's bit mask.",
    PowerCapTime "throttle_power_cap_seconds" HalfSecond SECONDS "Time held at the power cap.",
    SyncBoostTime "throttle_sync_boost_seconds" HalfSecond SECONDS "Time held to a sync boost group's clock.",
    SwThermalTime "throttle_sw_thermal_seconds" HalfSecond SECONDS "Time slowed by the driver for heat.",
    HwThermalTime "throttle_hw_thermal_seconds" HalfSecond SECONDS "Time slowed by the hardware for heat.",
    PowerBrakeTime "throttle_power_brake_seconds" HalfSecond SECONDS "Time slowed by the external power brake.",
    LifetimeEccCorrected "ecc_lifetime_corrected_errors" Second COUNT "Corrected errors in the board's life.",
    LifetimeEccUncorrected "ecc_lifetime_uncorrected_errors" Second COUNT "Uncorrected errors in the board's life.",
    Encoder "encoder_utilization_ratio" Second RATIO "Video encoder utilization.",
    Decoder "decoder_utilization_ratio" Second RATIO "Video decoder utilization.",
    Temperature "temperature_celsius" Second CELSIUS "Temperature of the die.",
    MemoryTemperature "memory_temperature_celsius" Second CELSIUS "Temperature of the memory.",
    SmClock "sm_clock_hertz" Second HERTZ "Clock of the streaming multiprocessors.",
    MemoryClock "memory_clock_hertz" Second HERTZ "Clock of the memory.",
    ComputeProcesses "compute_processes" Second COUNT "Number of processes with a compute context.",
    GraphicsProcesses "graphics_processes" Second COUNT "Number of processes with a graphics context.",
    MpsProcesses "mps_processes" Second COUNT "Number of MPS clients.",
    PowerLimit "power_limit_watts" TenSeconds WATTS "The enforced power limit.",
}

impl Signal {
    /// How often the signal is read when the sampler ticks every `interval`.
    pub fn period(self, interval: Duration) -> Duration {
        self.tier().period(interval)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SignalSet(u128);

const _: () = assert!(Signal::ALL.len() <= u128::BITS as usize);

impl SignalSet {
    pub(crate) const fn of(signals: &[Signal]) -> Self {
        let (mut bits, mut i) = (0, 0);
        while i < signals.len() {
            bits |= 1 << signals[i] as u32;
            i += 1;
        }
        Self(bits)
    }

    pub(crate) fn insert(&mut self, signal: Signal) {
        self.0 |= 1 << signal as u32;
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn iter(mut self) -> impl Iterator<Item = Signal> {
        std::iter::from_fn(move || {
            let signal = *Signal::ALL.get(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(signal)
        })
    }
}

impl FromIterator<Signal> for SignalSet {
    fn from_iter<I: IntoIterator<Item = Signal>>(signals: I) -> Self {
        signals.into_iter().fold(Self::default(), |set, signal| set | Self::of(&[signal]))
    }
}

impl BitOr for SignalSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for SignalSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for SignalSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
