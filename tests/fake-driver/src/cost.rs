//! What each class of call costs, and the lock that all of them share.
//!
//! The costs and their sources are listed in `docs/testing.md`.

use std::sync::RwLock;
use std::time::{Duration, Instant};

use crate::clock::thread_cpu_time;
use crate::code::NvmlCode;
use crate::gpu::FakeGpu;
use crate::host::{hang_if, hung_calls, node};

const PAGE_NANOSECONDS: u64 = 2_500;
const KERNEL_NANOSECONDS: u64 = 12_000;
const FIRMWARE_NANOSECONDS: u64 = 400_000;
const DRIVER_WIDE_NANOSECONDS: u64 = 4_500_000;

/// From this major version on, the GPU publishes some readings in a page of shared memory.
pub(crate) const FIRST_DRIVER_WITH_PAGE: u64 = 550;

/// As in the kernel, a writer that waits for this holds up every later reader.
static DRIVER_LOCK: RwLock<()> = RwLock::new(());

/// How far into the driver a call goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallClass {
    /// The library answers from its own memory.
    Library,
    /// The answer is in the shared page. An older driver makes this many firmware calls instead.
    Page(u64),
    /// The library makes this many calls to the kernel module.
    Kernel(u64),
    /// The driver makes this many calls to the GPU's firmware.
    Firmware(u64),
    /// The call takes the driver-wide lock for writing.
    DriverWide,
}

impl CallClass {
    fn on_this_driver(self) -> Self {
        if let Self::Page(calls) = self
            && node().driver_major() < FIRST_DRIVER_WITH_PAGE
        {
            return Self::Firmware(calls);
        }
        self
    }

    fn nanoseconds(self) -> u64 {
        match self {
            Self::Library => 0,
            Self::Page(_) => PAGE_NANOSECONDS,
            Self::Kernel(calls) => calls * KERNEL_NANOSECONDS,
            Self::Firmware(calls) => calls * FIRMWARE_NANOSECONDS,
            Self::DriverWide => DRIVER_WIDE_NANOSECONDS,
        }
    }
}

/// Takes the locks and the time of a call of that class, and fails or hangs if the GPU does.
pub(crate) fn enter_driver(gpu: &FakeGpu, class: CallClass) -> Result<(), NvmlCode> {
    let class = class.on_this_driver();
    let error = match class {
        CallClass::Library => return Ok(()),
        CallClass::Page(_) => {
            charge(class);
            &gpu.page_error
        }
        CallClass::Kernel(_) | CallClass::Firmware(_) => {
            let _read_lock = DRIVER_LOCK.read().unwrap();
            hang_if(&gpu.hung);
            charge(class);
            &gpu.error
        }
        CallClass::DriverWide => {
            let costs = &node().costs;
            costs.driver_wide_calls.add(1);
            costs.driver_wide_calls_while_stuck.add(u64::from(hung_calls() > 0));
            let _write_lock = DRIVER_LOCK.write().unwrap();
            hang_if(&node().lock_held_by_a_job);
            charge(class);
            &gpu.error
        }
    };
    error.injected_error()
}

fn charge(class: CallClass) {
    let costs = &node().costs;
    costs.modelled_nanoseconds.add(class.nanoseconds());
    if costs.burn_cpu.get() == 1 {
        // The real driver spins while it waits for the firmware.
        let until = thread_cpu_time() + class.nanoseconds();
        while thread_cpu_time() < until {}
    }
}

/// A slow driver adds this wait to every call, whatever its class.
pub(crate) fn wait_if_slow(gpu: &FakeGpu) {
    let delay = Duration::from_micros(gpu.call_microseconds.get());
    if !delay.is_zero() {
        let began = Instant::now();
        std::thread::sleep(delay);
        gpu.busy_microseconds.add(began.elapsed().as_micros() as u64);
    }
}
