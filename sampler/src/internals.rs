//! Drives a GPU on the caller's thread, for benchmarks and hardware tests.

use std::time::{Duration, Instant};

use crate::poller::Poller;
use crate::signal::SignalSet;
use crate::source::{Harvest, Opened};
use crate::{Clock, Feed, GpuInfo, Options, Readings, Sample, Source};

fn open_all(source: &Source) -> Result<Vec<Opened>, String> {
    let driver = source
        .connect(&Options::new(source.clone(), Duration::from_millis(100)), Clock::start())?;
    (0..driver.gpu_count().map_err(|cause| cause.to_string())?)
        .map(|index| driver.clone().open(index).map_err(|cause| format!("GPU {index}: {cause}")))
        .collect()
}

/// Each call is the first GPU's next tick, through its ring, without the wait in between.
pub fn ticker(source: &Source, interval: Duration) -> impl FnMut() -> Option<Sample> + use<> {
    let (_, gpu) = open_all(source).expect("a driver").swap_remove(0);
    let (mut poller, feed) = (Poller::new(gpu, SignalSet::ALL, interval), Feed::new(interval));
    let (clock, mut skipped) = (Clock::start(), Duration::ZERO);
    move || {
        skipped += interval;
        poller.tick(|| clock.now() + skipped, &feed).ok()?;
        feed.take_sample()
    }
}

pub struct TimedCall {
    pub gpu: GpuInfo,
    pub name: &'static str,
    /// The last answer.
    pub readings: Readings,
    /// Sorted.
    pub durations: Vec<Duration>,
}

/// Makes every query of every GPU, fallbacks included, `rounds` times and `pause` apart.
pub fn time_calls(source: &Source, rounds: u32, pause: Duration) -> Result<Vec<TimedCall>, String> {
    let mut calls = Vec::new();
    for (info, mut gpu) in open_all(source)? {
        for (number, query) in gpu.queries().into_iter().enumerate() {
            let mut harvest = Harvest::default();
            let mut time = |_| {
                std::thread::sleep(pause);
                let began = Instant::now();
                gpu.read(number, query.signals, &mut harvest);
                began.elapsed()
            };
            let mut durations: Vec<_> = (0..rounds).map(&mut time).collect();
            durations.sort();
            let (gpu, readings) = (info.clone(), harvest.readings);
            calls.push(TimedCall { gpu, name: query.name, readings, durations });
        }
    }
    Ok(calls)
}
