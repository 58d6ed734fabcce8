//! What the agent does over and over: a tick, an engine step and an encode.

mod busy_node;

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use gpuwarden_harness::{FakeNode, ProcessKind};
use gpuwarden_nvidia::NvmlConnector;
use gpuwarden_sampler::{Allowed, Clock, Connector, Feed, Poller, Sample, SignalScope, Simulator};

use self::busy_node::BusyNode;

const INTERVAL: Duration = Duration::from_millis(100);

/// Each call is the first GPU's next tick, through its ring, without the wait in between.
fn ticker(connector: &dyn Connector) -> impl FnMut() -> Option<Sample> + use<> {
    let clock = Clock::start();
    let gpu = connector.connect(clock, INTERVAL).unwrap().open(0).unwrap();
    let mut poller = Poller::new(gpu.device, SignalScope::ALL, INTERVAL, 0);
    let feed = Feed::new(INTERVAL);
    let mut skipped = Duration::ZERO;
    move || {
        skipped += INTERVAL;
        poller.tick(|| clock.now() + skipped, Allowed::All, &feed).ok()?;
        feed.take_sample()
    }
}

fn tick(criterion: &mut Criterion) {
    let node = FakeNode::new(1);
    for pid in 1..=2 {
        node.gpus[0].add_process(ProcessKind::Compute, pid, 1 << 30);
    }
    let mut tick =
        ticker(&NvmlConnector { library: Some(node.library()), ..NvmlConnector::default() });
    criterion.bench_function("tick of one GPU", |bench| bench.iter(|| tick().unwrap()));
}

fn engine_and_encode(criterion: &mut Criterion) {
    let samples = std::iter::from_fn(ticker(&Simulator)).skip(1).take(100);
    let mut node = BusyNode::new(samples.collect());
    criterion.bench_function("engine step for 8 GPUs", |bench| bench.iter(|| node.step()));
    criterion.bench_function("encode 8 GPUs", |bench| bench.iter(|| node.encode(false)));
    criterion.bench_function("encode and gzip 8 GPUs", |bench| bench.iter(|| node.encode(true)));
}

criterion_group!(benches, tick, engine_and_encode);
criterion_main!(benches);
