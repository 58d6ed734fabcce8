//! What can be read from a GPU, how often, and which values are believable.

use std::ops::{BitAnd, BitOr, RangeInclusive, Sub};
use std::time::Duration;

/// How often a signal is read, which follows from what its call costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    /// Recent drivers answer these from a page of shared memory, with no system call.
    EveryTick,
    /// Twice a second, from the same page.
    Ecc,
    /// Twice a second. The call enters the kernel, and so proves that the GPU lives.
    Memory,
    /// Most of these lock the GPU for a call to its firmware.
    Second,
    TenSeconds,
}

impl Tier {
    pub(crate) const ALL: [Self; 5] =
        [Self::EveryTick, Self::Ecc, Self::Memory, Self::Second, Self::TenSeconds];

    pub(crate) fn period(self, interval: Duration) -> Duration {
        interval.max(match self {
            Self::EveryTick => Duration::ZERO,
            Self::Ecc | Self::Memory => Duration::from_millis(500),
            Self::Second => Duration::from_secs(1),
            Self::TenSeconds => Duration::from_secs(10),
        })
    }

    pub(crate) fn is_slow(self) -> bool {
        matches!(self, Self::Second | Self::TenSeconds)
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
const FLAG: RangeInclusive<f64> = 0.0..=1.0;
const FEW: RangeInclusive<f64> = 0.0..=1e4;
// Only a `Meter` gives these, and it has checked each step.
const TRAFFIC: RangeInclusive<f64> = 0.0..=f64::MAX;

macro_rules! signals {
    ($($variant:ident $name:literal $tier:ident $range:ident $doc:literal,)*) => {
        /// One quantity that a GPU reports, in base units.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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
    MemoryUsed "memory_used_bytes" Memory BYTES "Memory in use.",
    MemoryTotal "memory_total_bytes" Memory BYTES "Memory installed.",
    Energy "energy_joules" Second JOULES "Energy since the driver loaded.",
    EccCorrected "ecc_corrected_errors" Ecc COUNT "Corrected errors since the driver loaded.",
    EccUncorrected "ecc_uncorrected_errors" Ecc COUNT "Uncorrected errors since the driver loaded.",
    ThrottleReasons "throttle_reasons_mask" Second MASK "The reasons now holding the clocks down, as the value of a `ThrottleReasonSet`.",
    PowerCapTime "throttle_power_cap_seconds" Second SECONDS "Time held at the power cap.",
    SyncBoostTime "throttle_sync_boost_seconds" Second SECONDS "Time held to a sync boost group's clock.",
    SwThermalTime "throttle_sw_thermal_seconds" Second SECONDS "Time slowed by the driver for heat.",
    HwThermalTime "throttle_hw_thermal_seconds" Second SECONDS "Time slowed by the hardware for heat.",
    PowerBrakeTime "throttle_power_brake_seconds" Second SECONDS "Time slowed by the external power brake.",
    LifetimeEccCorrected "ecc_lifetime_corrected_errors" TenSeconds COUNT "Corrected errors in the board's life.",
    LifetimeEccUncorrected "ecc_lifetime_uncorrected_errors" TenSeconds COUNT "Uncorrected errors in the board's life.",
    Encoder "encoder_utilization_ratio" Second RATIO "Video encoder utilization.",
    Decoder "decoder_utilization_ratio" Second RATIO "Video decoder utilization.",
    Temperature "temperature_celsius" Second CELSIUS "Temperature of the die.",
    MemoryTemperature "memory_temperature_celsius" Second CELSIUS "Temperature of the memory.",
    SmClock "sm_clock_hertz" Second HERTZ "Clock of the streaming multiprocessors.",
    MemoryClock "memory_clock_hertz" Second HERTZ "Clock of the memory.",
    ComputeProcesses "compute_processes" Second COUNT "Number of processes with a compute context.",
    GraphicsProcesses "graphics_processes" Second COUNT "Number of processes with a graphics context.",
    MpsProcesses "mps_processes" Second COUNT "Number of MPS clients.",
    ActiveProcesses "active_processes" Second COUNT "Number of processes that have worked since the last reading.",
    GraphicsActive "graphics_active_ratio" Second RATIO "Share of time in which the graphics and compute engine worked.",
    SmActive "sm_active_ratio" Second RATIO "Share of multiprocessors with work.",
    SmOccupancy "sm_occupancy_ratio" Second RATIO "Resident warps, as a share of the most possible.",
    TensorActive "tensor_active_ratio" Second RATIO "Share of cycles in which a tensor pipe worked.",
    DramActive "dram_active_ratio" Second RATIO "Share of the memory's bandwidth in use.",
    Fp64Active "fp64_active_ratio" Second RATIO "Share of cycles in which the FP64 pipe worked.",
    Fp32Active "fp32_active_ratio" Second RATIO "Share of cycles in which the FP32 pipe worked.",
    Fp16Active "fp16_active_ratio" Second RATIO "Share of cycles in which the FP16 pipe worked.",
    PcieTx "pcie_tx_bytes" Second TRAFFIC "Bytes sent over PCIe since the GPU was opened.",
    PcieRx "pcie_rx_bytes" Second TRAFFIC "Bytes received over PCIe since the GPU was opened.",
    NvlinkTx "nvlink_tx_bytes" Second TRAFFIC "Bytes sent over all NVLinks since the GPU was opened.",
    NvlinkRx "nvlink_rx_bytes" Second TRAFFIC "Bytes received over all NVLinks since the GPU was opened.",
    PowerLimit "power_limit_watts" TenSeconds WATTS "The enforced power limit.",
    RemappedCorrected "remapped_corrected_rows" TenSeconds FEW "Rows remapped after corrected errors.",
    RemappedUncorrected "remapped_uncorrected_rows" TenSeconds FEW "Rows remapped after uncorrected errors.",
    RemapPending "row_remap_pending" TenSeconds FLAG "Whether a remap waits for a reset.",
    RemapFailed "row_remap_failed" TenSeconds FLAG "Whether a remap has ever failed.",
    RetiredCorrected "retired_corrected_pages" TenSeconds FEW "Pages retired after corrected errors.",
    RetiredUncorrected "retired_uncorrected_pages" TenSeconds FEW "Pages retired after uncorrected errors.",
    RetirementPending "page_retirement_pending" TenSeconds FLAG "Whether a retirement waits for a reset.",
    SramUncorrected "sram_lifetime_uncorrected_errors" TenSeconds COUNT "Uncorrected SRAM errors in the board's life.",
    SramThresholdExceeded "sram_threshold_exceeded" TenSeconds FLAG "Whether SRAM errors have passed the vendor's limit.",
    MemoryUnrepairable "memory_unrepairable" TenSeconds FLAG "Whether memory has errors that can no longer be repaired.",
    EccEnabled "ecc_enabled" TenSeconds FLAG "Whether ECC is on.",
    RecoveryAction "recovery_action" TenSeconds FEW "What the driver asks for, as the value of a `RecoveryRequest`.",
    PcieGeneration "pcie_generation" TenSeconds FEW "The PCIe link's present generation.",
    PcieMaxGeneration "pcie_max_generation" TenSeconds FEW "The highest generation that GPU and slot allow.",
    PcieWidth "pcie_width_lanes" TenSeconds FEW "The PCIe link's present width.",
    PcieMaxWidth "pcie_max_width_lanes" TenSeconds FEW "The link's greatest width.",
    PcieReplays "pcie_replays" TenSeconds COUNT "Packets sent again over PCIe.",
    Nvlinks "nvlinks" TenSeconds FEW "Number of NVLinks.",
    NvlinksUp "nvlinks_up" TenSeconds FEW "Number of NVLinks that are active or asleep.",
    NvlinkFlitErrors "nvlink_crc_flit_errors" TenSeconds COUNT "Flow control CRC errors, before NVLink 5. On Hopper, all CRC errors.",
    NvlinkDataErrors "nvlink_crc_data_errors" TenSeconds COUNT "Data CRC errors, before Hopper.",
    NvlinkReplays "nvlink_replay_errors" TenSeconds COUNT "Replays, before NVLink 5.",
    NvlinkRecoveries "nvlink_recovery_errors" TenSeconds COUNT "Times that a link had to recover.",
    NvlinkEffectiveErrors "nvlink_effective_errors" TenSeconds COUNT "Errors left after correction, from NVLink 5.",
    FabricReady "fabric_ready" TenSeconds FLAG "Whether the GPU has joined its NVLink fabric.",
    FabricHealth "fabric_health" TenSeconds FEW "How well the fabric works, as the value of a `FabricCondition`.",
    MigMode "mig_enabled" TenSeconds FLAG "Whether MIG mode is on.",
    MigInstances "mig_instances" TenSeconds FEW "Number of GPU instances that can run work.",
    PcieActive "pcie_active" Second FLAG "Whether data moves over PCIe, on a GPU that cannot tell how much.",
}

impl Signal {
    /// The profiling counters. Each is a mean over the time since it was last read.
    pub const ENGINES: &[Self] = &[
        Self::GraphicsActive,
        Self::SmActive,
        Self::SmOccupancy,
        Self::TensorActive,
        Self::DramActive,
        Self::Fp64Active,
        Self::Fp32Active,
        Self::Fp16Active,
    ];

    /// The counters of bytes on a GPU's links.
    pub const TRAFFIC: &[Self] = &[Self::PcieTx, Self::PcieRx, Self::NvlinkTx, Self::NvlinkRx];
}

/// A set of signals that fits in two words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SignalSet(u128);

const _: () = assert!(Signal::ALL.len() <= u128::BITS as usize);

impl SignalSet {
    /// Every signal.
    pub const ALL: Self = Self::of(Signal::ALL);
    pub(crate) const ENGINES: Self = Self::of(Signal::ENGINES);
    /// The profiling counters and the counters of traffic.
    pub const PROFILING: Self = Self::ENGINES.and(Signal::TRAFFIC);
    pub(crate) const PROCESSES: Self =
        Self::of(&[Signal::ComputeProcesses, Signal::GraphicsProcesses, Signal::MpsProcesses]);
    /// What the calls that lock the whole driver answer.
    pub const LISTED: Self = Self::PROCESSES.and(&[Signal::ActiveProcesses]);
    /// These reach the GPU, and so prove that it lives where memory use cannot be read: on a GPU
    /// that shares the host's memory, or without root on one in MIG mode.
    pub const OTHER_PROOFS: Self = Self::of(&[
        Signal::Energy,
        Signal::ThrottleReasons,
        Signal::Encoder,
        Signal::Decoder,
        Signal::GraphicsActive,
    ]);
    /// The counters of errors on the links between GPUs.
    pub const NVLINK_ERRORS: Self = Self::of(&[
        Signal::NvlinkFlitErrors,
        Signal::NvlinkDataErrors,
        Signal::NvlinkReplays,
        Signal::NvlinkRecoveries,
        Signal::NvlinkEffectiveErrors,
    ]);
    /// Whether and how the GPU is divided.
    pub const LAYOUT: Self = Self::of(&[Signal::MigMode, Signal::MigInstances]);
    /// What a MIG instance has of its own. All else is the board's.
    pub const INSTANCE: Self =
        Self::PROCESSES.and(Signal::ENGINES).and(&[Signal::MemoryUsed, Signal::MemoryTotal]);

    /// This set with those signals added.
    pub const fn and(self, signals: &[Signal]) -> Self {
        Self(self.0 | Self::of(signals).0)
    }

    /// Whether the signal is in the set.
    pub fn contains(self, signal: Signal) -> bool {
        self.0 & 1 << signal as u32 != 0
    }

    /// The set of those signals.
    pub const fn of(signals: &[Signal]) -> Self {
        let mut bits = 0;
        let mut position = 0;
        while position < signals.len() {
            bits |= 1 << signals[position] as u32;
            position += 1;
        }
        Self(bits)
    }

    pub(crate) fn insert(&mut self, signal: Signal) {
        self.0 |= 1 << signal as u32;
    }

    pub(crate) fn remove(&mut self, signal: Signal) {
        self.0 &= !(1 << signal as u32);
    }

    /// Whether the set has no signal.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The signals, in the order of [`Signal::ALL`].
    pub fn iter(mut self) -> impl Iterator<Item = Signal> + use<> {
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
