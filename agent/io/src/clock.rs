//! The machine's clocks, and the id of the boot that its uptime counts from.

use std::io;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use nix::time::{ClockId, clock_gettime};

pub fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Seconds since the machine started, which no change of the wall clock moves.
pub fn uptime() -> f64 {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME);
    time.map_or(0.0, |time| Duration::from(time).as_secs_f64())
}

/// `proc` is where procfs is mounted.
pub fn boot_id(proc: &Path) -> io::Result<String> {
    let bytes = crate::input::read(proc.join("sys/kernel/random/boot_id"))?;
    Ok(crate::decode::lossy(&bytes).trim().into())
}
