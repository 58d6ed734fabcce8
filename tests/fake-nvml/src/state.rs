//! The fake node, in memory that the test and the library share.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

pub const STATE_FILE: &str = "state";
const MAX_GPUS: usize = 16;
const MAX_PROCESSES: usize = 600;

#[repr(transparent)]
pub struct Cell(AtomicU64);

impl Cell {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, SeqCst);
    }
}

/// Nanoseconds on the clock that both processes see.
fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local of the declared type.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// One value in NVML's own unit. It can rise steadily, pulse, or fail.
///
/// Pulses and rises are computed from the clock, so they do not depend on the test's scheduling.
#[repr(C)]
pub struct Reading {
    base: Cell,
    error: Cell,
    since: Cell,
    per_second: Cell,
    pulse: Cell,
    pulse_length: Cell,
    pulse_period: Cell,
}

impl Reading {
    pub fn set(&self, value: u64) {
        self.per_second.set(0);
        self.pulse_length.set(0);
        self.base.set(value);
        self.error.set(0);
    }

    pub fn fail(&self, code: u32) {
        self.error.set(code.into());
    }

    pub fn rise(&self, per_second: u64) {
        self.since.set(now());
        self.per_second.set(per_second);
    }

    /// Reads `value` for `length`, starting now and again every `period`.
    pub fn pulse(&self, value: u64, length: Duration, period: Duration) {
        self.pulse.set(value);
        self.pulse_period.set(period.as_nanos() as u64);
        self.since.set(now());
        self.pulse_length.set(length.as_nanos() as u64);
    }

    pub fn read(&self) -> Result<u64, u32> {
        let (pulse_length, per_second) = (self.pulse_length.get(), self.per_second.get());
        let elapsed = || now().saturating_sub(self.since.get());
        match self.error.get() {
            0 if pulse_length > 0 && elapsed() % self.pulse_period.get() < pulse_length => {
                Ok(self.pulse.get())
            }
            0 if per_second > 0 => Ok(self.base.get() + elapsed() / 1_000_000 * per_second / 1_000),
            0 => Ok(self.base.get()),
            code => Err(code as u32),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcessKind {
    Compute,
    Graphics,
    Mps,
}

#[repr(C)]
pub struct Gpu {
    /// Every call on this GPU returns this code.
    pub error: Cell,
    /// Calls made while this is 1 do not return until it is 0.
    pub hung: Cell,
    pub calls: Cell,
    pub minor: Cell,
    pub utilization_percent: Reading,
    pub memory_utilization_percent: Reading,
    pub encoder_percent: Reading,
    pub decoder_percent: Reading,
    pub instant_milliwatts: Reading,
    pub average_milliwatts: Reading,
    pub limit_milliwatts: Reading,
    pub energy_millijoules: Reading,
    pub memory_used_bytes: Reading,
    pub memory_reserved_bytes: Reading,
    pub memory_total_bytes: Reading,
    pub celsius: Reading,
    pub memory_celsius: Reading,
    pub sm_megahertz: Reading,
    pub memory_megahertz: Reading,
    pub ecc_corrected: Reading,
    pub ecc_uncorrected: Reading,
    pub lifetime_ecc_corrected: Reading,
    pub lifetime_ecc_uncorrected: Reading,
    pub throttle_mask: Reading,
    pub power_cap_nanoseconds: Reading,
    pub sync_boost_nanoseconds: Reading,
    pub sw_thermal_nanoseconds: Reading,
    pub hw_thermal_nanoseconds: Reading,
    pub power_brake_nanoseconds: Reading,
    /// Pid (0 for a free place), kind and bytes.
    processes: [[Cell; 3]; MAX_PROCESSES],
    places_used: Cell,
}

impl Gpu {
    pub fn add_process(&self, kind: ProcessKind, pid: u32, bytes: u64) {
        let place = &self.processes[self.places_used.get() as usize];
        place[0].set(pid.into());
        place[1].set(kind as u64);
        place[2].set(bytes);
        self.places_used.add(1);
    }

    pub fn remove_process(&self, pid: u32) {
        for place in self.processes.iter().filter(|place| place[0].get() == u64::from(pid)) {
            place[0].set(0);
        }
    }

    pub(crate) fn processes(&self, kind: ProcessKind) -> impl Iterator<Item = (u32, u64)> {
        self.processes[..self.places_used.get() as usize]
            .iter()
            .map(|place| (place[0].get() as u32, place[1].get(), place[2].get()))
            .filter(move |&(pid, listed, _)| pid != 0 && listed == kind as u64)
            .map(|(pid, _, bytes)| (pid, bytes))
    }
}

#[repr(C)]
pub struct Node {
    /// Every call returns this code, `nvmlInit` included.
    pub error: Cell,
    /// Major, minor and patch. Newer entry points and fields come and go with it.
    driver_version: [Cell; 3],
    /// `nvmlDeviceGetFieldValues` returns this code.
    pub field_values_error: Cell,
    pub calls: Cell,
    /// `nvmlInit` calls not yet matched by `nvmlShutdown`.
    pub sessions: Cell,
    pub gpu_count: Cell,
    pub gpus: [Gpu; MAX_GPUS],
}

impl Node {
    /// Maps the file for the rest of the process's life. A new file is a node of zeroes.
    pub fn map(path: &Path) -> std::io::Result<&'static Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.set_len(size_of::<Self>() as u64)?;
        let map = Box::leak(Box::new(memmap2::MmapRaw::map_raw(&file)?));
        // SAFETY: the mapping is page-aligned, large enough and never unmapped, and `Node` holds
        // only atomics, for which any bits are valid and shared writes are allowed.
        Ok(unsafe { &*map.as_ptr().cast() })
    }

    pub fn set_driver_version(&self, version: [u64; 3]) {
        self.driver_version.iter().zip(version).for_each(|(cell, part)| cell.set(part));
    }

    pub(crate) fn driver_version(&self) -> [u64; 3] {
        self.driver_version.each_ref().map(Cell::get)
    }

    pub fn uuid(index: usize) -> String {
        format!("GPU-fa4e0000-0000-4000-8000-{index:012x}")
    }
}
