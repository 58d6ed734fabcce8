//! The running agent: starts the threads, serves, reloads, and stops.

mod journal;
mod lookup;
mod pump;
mod readiness;
mod state_dir;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gpuwarden_sampler::{Clock, Sampler, Source};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};
use tracing::{error, info, warn};

use self::pump::Message;
pub(crate) use self::state_dir::CONTROL_SOCKET;
use self::state_dir::StateDir;
use crate::config::{Config, ConfigError, SourceName};
use crate::export::{self, About, Listener};

/// How long shutdown waits for a driver call to return.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

/// Runs until SIGTERM or SIGINT. `load` is called at the start and on each SIGHUP.
pub(crate) fn run(
    load: impl Fn() -> Result<Config, ConfigError>,
    listening: impl FnOnce(SocketAddr),
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tasks = LocalSet::new();
    let sampler = tasks.block_on(&runtime, serve(load, listening))?;
    // The ports close before we wait for the driver, which may never let go.
    drop(tasks);
    if !sampler.stop(STOP_PATIENCE) {
        warn!("a driver call is stuck, and is left behind");
    }
    Ok(())
}

async fn serve(
    load: impl Fn() -> Result<Config, ConfigError>,
    listening: impl FnOnce(SocketAddr),
) -> anyhow::Result<Sampler> {
    let mut config = load()?;
    config.caution().inspect(|caution| warn!("{caution}"));
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let port = export::bind(config.server.listen).with_context(|| {
        format!("cannot listen on {} (choose another address with --listen)", config.server.listen)
    })?;
    let (_state_dir, control) = StateDir::claim(&config.state_dir())?.unzip();
    let address = port.local_addr()?;
    let about = About { node: config.node_name(), source: config.sampling.source.as_str() };
    info!(
        version = env!("CARGO_PKG_VERSION"),
        node = about.node,
        source = about.source,
        "serving http://{address}/metrics"
    );
    listening(address);

    let clock = Clock::start();
    let (engine, board) = pump::spawn(config.clone(), Arc::new(about), clock)?;
    let source = match config.sampling.source {
        SourceName::Nvml => Source::Nvml,
        SourceName::Sim => Source::Sim,
    };
    let notices = engine.clone();
    let notify = move |notice| drop(notices.send(Message::Notice(notice)));
    let sampler = Sampler::start(source, config.sampling.interval, clock, notify)?;
    for listener in [Listener::Tcp(port)].into_iter().chain(control.map(Listener::Unix)) {
        spawn_local(export::serve(listener, board.clone(), config.server.clone()));
    }

    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => match load() {
                Ok(new) => {
                    for name in config.reload(new) {
                        warn!("the change to {name} needs a restart");
                    }
                    drop(engine.send(Message::Settings(Box::new(config.clone()))));
                    info!("reloaded the config");
                }
                Err(cause) => error!("keeping the old config: {cause}"),
            },
        }
    }
    info!("stopping");
    Ok(sampler)
}
