//! The sampler's threads allocate nothing once they run. This is the only test in its binary,
//! because the allocator counts for the whole process.

use std::alloc::System;
use std::sync::mpsc;
use std::time::Duration;

use gpuwarden_harness::{FakeNode, ProcessKind, code, wait_until};
use gpuwarden_sampler::{Clock, Feed, Notice, Sampler, Signal, Source, Unknown};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn wait_for(feed: &Feed, signal: Signal, reading: Result<f64, Unknown>) {
    let mut samples = std::iter::from_fn(|| feed.take_sample());
    wait_until(signal.name(), || {
        samples.any(|sample| sample.readings.get(signal) == Some(reading))
    });
}

#[test]
fn the_sampling_loop_does_not_allocate() {
    let node = FakeNode::new(2);
    let (notify, notices) = mpsc::channel();
    let (source, interval) = (Source::NvmlAt(node.library()), Duration::from_millis(2));
    let starting = Region::new(ALLOCATOR);
    let sampler =
        Sampler::start(source, interval, Clock::start(), move |n| drop(notify.send(n))).unwrap();
    let found = notices.iter().filter_map(|notice| match notice {
        Notice::GpuFound { info, feed, .. } => Some((info.index, feed)),
        Notice::DriverUp { .. } => None,
        failure => panic!("{failure:?}"),
    });
    let feeds: std::collections::BTreeMap<_, _> = found.take(2).collect();
    feeds.values().for_each(|feed| wait_for(feed, Signal::PowerLimit, Ok(700.0)));
    assert!(starting.change().allocations > 0, "the counter is not counting");

    let running = Region::new(ALLOCATOR);
    let (gpu, feed) = (&node.gpus[0], &feeds[&0]);
    (1..=100).for_each(|pid| gpu.add_process(ProcessKind::Compute, pid, 1));
    wait_for(feed, Signal::ComputeProcesses, Ok(100.0));
    gpu.instant_milliwatts.fail(code::NOT_SUPPORTED);
    wait_for(feed, Signal::Power, Ok(99.0));
    gpu.utilization_percent.fail(code::UNKNOWN);
    wait_for(feed, Signal::Utilization, Err(Unknown::Error(code::UNKNOWN)));
    gpu.limit_milliwatts.set(500_000);
    wait_for(feed, Signal::PowerLimit, Ok(500.0));
    wait_until("the ring that nobody drains overflows", || feeds[&1].take_dropped() > 0);
    let change = running.change();

    assert_eq!((change.allocations, change.reallocations), (0, 0));
    assert!(sampler.stop(Duration::from_secs(60)));
    assert_eq!(node.sessions.get(), 0, "NVML was not shut down");
}
