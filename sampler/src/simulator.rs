//! A simulated node: eight H100s whose readings are a function of time.
//!
//! Memory size, idle power, clocks and limits are those of a real H100 80GB HBM3.

use std::sync::Arc;
use std::time::Duration;

use crate::mig_profile::SIMULATED_MIG_PROFILES;
use crate::{
    Clock, ConnectError, Connector, Device, Driver, FieldReading, GpuInfo, ListAnswer, ListKind,
    ListedProcess, OpenedGpu, ProcessSource, ProcessUtilization, Query, Signal, SignalSet,
    ThrottleReason, ThrottleReasonSet, TickOutput, Unknown,
};

const DRIVER_VERSION: &str = "580.105.08";
const MIB: f64 = 1024.0 * 1024.0;
const IDLE_WATTS: f64 = 69.0;
const LIMIT_WATTS: f64 = 700.0;
/// Above the kernel's highest pid, so that no real process is ever meant.
const FIRST_PID: u32 = 5_000_000;

const LACKING: SignalSet = SignalSet::of(&[
    Signal::RetiredCorrected,
    Signal::RetiredUncorrected,
    Signal::RetirementPending,
    Signal::NvlinkEffectiveErrors,
    Signal::FabricHealth,
    Signal::NvlinkDataErrors,
    Signal::PcieActive,
]);

/// When the failing GPU starts to trickle corrected errors, and when they take off, in seconds.
const ECC_TRICKLE_AT: f64 = 2.0;
const ECC_STORM_AT: f64 = 15.0;

/// What runs on a simulated GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SimWorkload {
    /// Four GPUs near their power cap, with a pause for each checkpoint.
    Training,
    /// A quarter of a second of work every four seconds.
    Bursty,
    /// Holds memory and does nothing.
    Notebook,
    /// A steady server, on the GPU whose memory is failing.
    Inference,
}

const WORKLOADS: [Option<SimWorkload>; 8] = {
    use SimWorkload::*;
    let training = Some(Training);
    [training, training, training, training, Some(Bursty), Some(Notebook), Some(Inference), None]
};

impl SimWorkload {
    /// The workload that a simulated process belongs to.
    pub fn of_pid(pid: u32) -> Option<Self> {
        *WORKLOADS.get(pid.checked_sub(FIRST_PID)? as usize)?
    }

    /// The indexes of the GPUs that it runs on.
    pub fn gpus(self) -> impl Iterator<Item = u32> {
        (0..WORKLOADS.len() as u32).filter(move |&index| WORKLOADS[index as usize] == Some(self))
    }

    fn memory_bytes(self) -> f64 {
        MIB * match self {
            Self::Training => 71_230.0,
            Self::Bursty => 9_480.0,
            Self::Notebook => 23_104.0,
            Self::Inference => 73_400.0,
        }
    }

    /// Utilization at that time. `noise` is between 0 and 1.
    fn load(self, seconds: f64, noise: f64) -> f64 {
        match self {
            Self::Training if seconds % 45.0 > 42.0 => 0.04 * noise,
            Self::Training => 0.94 + 0.06 * noise,
            Self::Bursty if seconds % 4.0 < 0.25 => 1.0,
            Self::Bursty | Self::Notebook => 0.0,
            Self::Inference => 0.45 + 0.15 * (seconds / 7.0).sin() + 0.1 * noise,
        }
    }
}

/// Connects to a simulated node with eight H100s.
#[derive(Clone, Copy, Debug)]
pub struct Simulator;

impl Connector for Simulator {
    fn connect(&self, clock: Clock, _: Duration) -> Result<Arc<dyn Driver>, ConnectError> {
        Ok(Arc::new(SimDriver { clock }))
    }
}

struct SimDriver {
    clock: Clock,
}

impl Driver for SimDriver {
    fn version(&self) -> Option<String> {
        Some(DRIVER_VERSION.into())
    }

    fn gpu_count(&self) -> Result<u32, Unknown> {
        Ok(WORKLOADS.len() as u32)
    }

    fn has_budget(&self) -> bool {
        false
    }

    fn has_processes(&self) -> bool {
        true
    }

    fn open(&self, index: u32) -> Result<OpenedGpu, Unknown> {
        let info = GpuInfo {
            index,
            uuid: format!("GPU-51300000-0000-4000-8000-{index:012x}"),
            model: Some("NVIDIA H100 80GB HBM3".into()),
            pci_bus_id: Some(format!("00000000:{:02X}:00.0", 0x53 + 0x11 * index)),
            minor: Some(index),
            serial: Some(format!("SIM{index:010}")),
            driver_version: self.version(),
            numa_node: Some(index / 4),
            unified_memory: Some(false),
            vgpu: Some(false),
            mig_profiles: SIMULATED_MIG_PROFILES,
        };
        let gpu = SimGpu {
            clock: self.clock,
            pid: FIRST_PID + index,
            noise: fastrand::Rng::with_seed(index.into()),
            read_at_seconds: self.clock.now().as_secs_f64(),
            joules: 0.0,
            busy_seconds: 0.0,
            capped_seconds: 0.0,
            celsius: 31.0 + f64::from(index % 3),
        };
        Ok(OpenedGpu { info, device: Box::new(gpu) })
    }
}

/// The one process that a simulated GPU may have.
struct SimProcess {
    pid: u32,
}

impl ProcessSource for SimProcess {
    fn is_divided(&self) -> bool {
        false
    }

    fn list(&mut self, kind: ListKind, processes: &mut Vec<ListedProcess>) -> ListAnswer {
        if let Some(workload) = SimWorkload::of_pid(self.pid)
            && kind == ListKind::Compute
        {
            let memory_bytes = Some(workload.memory_bytes() as u64);
            processes.push(ListedProcess { pid: self.pid, memory_bytes, instance: None });
        }
        ListAnswer { calls: 1, result: Ok(()) }
    }

    fn utilization(&mut self, _: &mut Vec<ProcessUtilization>) -> Result<(), Unknown> {
        Err(Unknown::Unsupported)
    }
}

struct SimGpu {
    clock: Clock,
    pid: u32,
    noise: fastrand::Rng,
    read_at_seconds: f64,
    joules: f64,
    busy_seconds: f64,
    capped_seconds: f64,
    celsius: f64,
}

impl Device for SimGpu {
    fn queries(&self) -> Vec<Query> {
        vec![Query::new("simulate", SignalSet::ALL - SignalSet::LISTED)]
    }

    fn process_source(&self) -> Option<Box<dyn ProcessSource>> {
        Some(Box::new(SimProcess { pid: self.pid }))
    }

    fn fields(&mut self, ids: &[u16], _: Duration) -> Vec<(u16, FieldReading)> {
        ids.iter().map(|&id| (id, Err(Unknown::Unsupported))).collect()
    }

    fn read(&mut self, _: usize, wanted: SignalSet, output: &mut TickOutput) {
        let workload = SimWorkload::of_pid(self.pid);
        let seconds = self.clock.now().as_secs_f64();
        let elapsed = seconds - self.read_at_seconds;
        self.read_at_seconds = seconds;

        let load = workload.map_or(0.0, |workload| workload.load(seconds, self.noise.f64()));
        let resting = if workload.is_some() { IDLE_WATTS + 48.0 } else { IDLE_WATTS };
        let watts = (resting + 590.0 * load + 3.0 * self.noise.f64()).min(LIMIT_WATTS);
        let capped = watts >= LIMIT_WATTS;
        self.joules += watts * elapsed;
        self.busy_seconds += load * elapsed;
        let linked = f64::from(workload == Some(SimWorkload::Training));
        self.capped_seconds += if capped { elapsed } else { 0.0 };
        self.celsius += (27.0 + watts / 16.0 - self.celsius) * (elapsed / 8.0).min(1.0);

        let memory = workload.map_or(0.0, SimWorkload::memory_bytes);
        let ecc_errors = match workload {
            Some(SimWorkload::Inference) => {
                3.0 * (seconds - ECC_TRICKLE_AT).max(0.0)
                    + 2_500.0 * (seconds - ECC_STORM_AT).max(0.0)
            }
            _ => 0.0,
        };
        output.readings.fail(wanted & LACKING, Unknown::Unsupported);
        for signal in (wanted - LACKING).iter() {
            let value = match signal {
                Signal::Utilization => (load * 100.0).round() / 100.0,
                Signal::MemoryUtilization => (load * 55.0).round() / 100.0,
                Signal::Power => (watts * 100.0).round() / 100.0,
                Signal::PowerLimit => LIMIT_WATTS,
                Signal::Energy => self.joules.round(),
                Signal::MemoryUsed => memory,
                Signal::MemoryTotal => 81_559.0 * MIB,
                Signal::EccCorrected | Signal::LifetimeEccCorrected => ecc_errors.floor(),
                Signal::ThrottleReasons if capped => {
                    ThrottleReasonSet::from_iter([ThrottleReason::PowerCap]).value()
                }
                Signal::PowerCapTime => self.capped_seconds,
                Signal::Temperature => self.celsius.round(),
                Signal::MemoryTemperature => self.celsius.round() + 8.0,
                Signal::SmClock if workload.is_none() => 345e6,
                Signal::SmClock if capped => 1_755e6,
                Signal::SmClock => 1_980e6,
                Signal::MemoryClock => 2_619e6,
                Signal::GraphicsActive => load,
                Signal::SmActive => 0.88 * load,
                Signal::SmOccupancy => 0.31 * load,
                Signal::TensorActive => 0.52 * load,
                Signal::DramActive => 0.4 * load,
                Signal::Fp32Active | Signal::Fp16Active => 0.04 * load,
                Signal::PcieTx => (2e8 * self.busy_seconds).round(),
                Signal::PcieRx => (9e8 * self.busy_seconds).round(),
                Signal::NvlinkTx | Signal::NvlinkRx => (6e10 * linked * self.busy_seconds).round(),
                Signal::PcieGeneration | Signal::PcieMaxGeneration => 5.0,
                Signal::PcieWidth | Signal::PcieMaxWidth => 16.0,
                Signal::Nvlinks | Signal::NvlinksUp => 18.0,
                Signal::FabricReady | Signal::EccEnabled => 1.0,
                _ => 0.0,
            };
            output.readings.set(signal, Ok(value));
        }
    }
}
