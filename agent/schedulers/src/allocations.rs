//! Finds out whom to ask about allocations, and keeps asking on a thread of its own.

use std::io;
use std::time::Duration;

use futures_util::FutureExt;
use gpuwarden_config::{Config, SourceName};
use gpuwarden_model::allocation::{AllocationSource, Allocations};
use gpuwarden_net::runtime;

use crate::diagnosis::Diagnosis;
use crate::registry;
use crate::scheduler::{Reporter, Scheduler};

/// A scheduler's daemon may start after the agent.
const DETECT_EVERY: Duration = Duration::from_secs(5);

/// Calls `notify` with the allocations, and again whenever they change.
pub fn follow(config: &Config, notify: impl Fn(Allocations) + Send + 'static) -> io::Result<()> {
    let mut reporter = Reporter::new(notify);

    // The simulator's jobs never change, and must be known before its first sample.
    if config.sampling.source == SourceName::Sim {
        registry::for_allocations(config).follow(config, &mut reporter).now_or_never();
        return Ok(());
    }

    let config = config.clone();
    let runtime = runtime()?;
    std::thread::Builder::new().name("scheduler".into()).spawn(move || {
        runtime.block_on(run(&config, || registry::for_allocations(&config), reporter));
    })?;
    Ok(())
}

pub(crate) async fn run<'a>(
    config: &Config,
    detect: impl Fn() -> &'a dyn Scheduler,
    mut reporter: Reporter,
) {
    loop {
        detect().follow(config, &mut reporter).await;
        tokio::time::sleep(DETECT_EVERY).await;
    }
}

/// Asks the source once, as `follow` would. Returns its name too.
pub fn examine(config: &Config) -> io::Result<(&'static str, Vec<Diagnosis>)> {
    let scheduler = registry::for_allocations(config);
    let name = scheduler.source().map_or("scheduler", AllocationSource::as_str);
    let diagnoses = runtime()?.block_on(scheduler.check_allocations(config));
    Ok((name, diagnoses))
}
