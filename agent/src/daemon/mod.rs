//! The running agent: starts the threads, serves, reloads, and stops.

mod feeds;
mod frozen;
mod inbox;
mod job_socket;
mod journal;
mod keeper;
mod lookup;
mod pause;
mod pci_scanner;
mod post;
mod pump;
mod readiness;
mod recall;
mod servers;
mod systemd;
mod uncordon;
mod workers;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use gpuwarden_config::{Config, ConfigError};
use gpuwarden_sampler::Clock;
use gpuwarden_schedulers::{allocations, labels};
use gpuwarden_store::state_dir::ControlSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, LocalSet, spawn_local};
use tracing::{error, info, warn};

pub(crate) use self::pause::PAUSE_PATIENCE;
use self::pause::{Pause, Wish};
use self::post::{Message, Post};
use self::servers::Servers;
use self::uncordon::uncordon;
use crate::export::{self, Access, BuildInfo, ControlRequest, ExtraExporter};
use crate::samplers::{self, Samplers};
use crate::{doctor, kernel_log};

/// How long shutdown waits for a driver call to return.
const STOP_PATIENCE: Duration = Duration::from_secs(1);

/// And for the store, before that.
const SAVE_PATIENCE: Duration = Duration::from_millis(1_500);

/// Reads the config file. That can block, so a reload does it on another thread.
pub(crate) type LoadConfig = Arc<dyn Fn() -> Result<Config, ConfigError> + Send + Sync>;

/// Runs until SIGTERM or SIGINT. `load` and then `adjust` are called at the start and on each SIGHUP.
pub(crate) fn run(
    load: LoadConfig,
    adjust: impl Fn(Config) -> Config,
    annex: impl FnOnce(&Config) -> anyhow::Result<Option<Rc<dyn ExtraExporter>>>,
    listening: impl FnOnce(SocketAddr),
) -> anyhow::Result<()> {
    let runtime = gpuwarden_net::runtime()?;
    let tasks = LocalSet::new();
    let samplers = tasks.block_on(&runtime, serve(load, adjust, annex, listening));
    // The ports close before we wait for the driver, which may never let go.
    drop(tasks);
    runtime.shutdown_background();
    if samplers?.is_some_and(|samplers| !samplers.stop(STOP_PATIENCE)) {
        warn!("a driver call is stuck, and is left behind");
    }
    Ok(())
}

/// Returns the samplers, if it got as far as starting them.
async fn serve(
    load: LoadConfig,
    adjust: impl Fn(Config) -> Config,
    annex: impl FnOnce(&Config) -> anyhow::Result<Option<Rc<dyn ExtraExporter>>>,
    listening: impl FnOnce(SocketAddr),
) -> anyhow::Result<Option<Arc<Samplers>>> {
    let mut config = adjust(load()?).without_actions_on_made_up_data();
    config.caution().inspect(|caution| warn!("{caution}"));
    // These read files, which can hang. Until the handlers below are set, a signal simply ends us.
    let annex = annex(&config)?;
    let access = Access::load(config.server.web_config.as_deref())?;

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let port = export::bind(config.server.listen).with_context(|| {
        format!("cannot listen on {} (choose another address with --listen)", config.server.listen)
    })?;
    let (send_control, mut controls) = tokio::sync::mpsc::unbounded_channel();
    let store = tokio::select! {
        store = recall::start_store(&config, send_control) => store?,
        _ = terminate.recv() => return Ok(None),
        _ = interrupt.recv() => return Ok(None),
    };
    // Nothing could end a pause without a control socket, so the two come together.
    let control: Option<ControlSocket> = controls.try_recv().ok();
    let paused = control.as_ref().and_then(|control| control.pause.clone());
    let (clock, (post, mailbox)) = (Clock::start(), Post::new());
    let run_id = recall::run_name()?;
    let (engine, keeper) =
        recall::start_engine(&config, &run_id, clock, &post, store, paused.is_some())?;
    let address = port.local_addr()?;
    let about = BuildInfo {
        run_id,
        node: config.node_name(),
        source: config.sampling.source,
        supplement: samplers::supplement(&config),
    };
    info!(
        version = env!("CARGO_PKG_VERSION"),
        node = about.node,
        source = about.source.as_str(),
        "serving {}://{address}/metrics",
        access.scheme()
    );
    listening(address);

    if !config.state.is_off {
        doctor::pid_namespace(&config).problem().inspect(|problem| warn!("{problem}"));
    }

    if let Some(path) = config.kernel_log() {
        let post = post.clone();
        kernel_log::follow(
            path,
            clock,
            config.boot_id(),
            keeper.kernel_log.clone(),
            move |news| post.kernel_log(news),
        )?;
    }
    let scheduler = post.clone();
    allocations::follow(&config, move |allocations| scheduler.allocations(allocations))?;
    let notices = post.clone();
    let notify = move |role, notice| notices.notice(role, notice);
    let fields = annex.as_ref().map(|own| own.fields()).unwrap_or_default();
    let samplers = Arc::new(Samplers::start(&config, clock, paused.is_some(), &fields, notify)?);
    let mut pause = Pause::new(samplers.clone(), &config.state_dir(), paused);
    let board = pump::spawn(
        config.clone(),
        Arc::new(about),
        clock,
        samplers.clone(),
        (engine, keeper),
        mailbox,
    )?;

    let (orders, mut ordered) = tokio::sync::mpsc::unbounded_channel();
    annex.clone().map(|own| spawn_local(own.attend(board.clone(), samplers.clone())));
    let servers = Servers::start(&config, port, access, annex, board.clone(), &post);
    let serve_control = |socket| {
        servers.serve_control(tokio::net::UnixListener::from_std(socket)?, orders.clone());
        std::io::Result::Ok(())
    };
    if let Some(control) = control {
        serve_control(control.socket)?;
    }

    spawn_local(systemd::attend(board.clone()));

    let mut follows_labels = false;
    let mut reloads = JoinSet::new();
    loop {
        if config.cost.needs_labels() && !std::mem::replace(&mut follows_labels, true) {
            let post = post.clone();
            labels::follow(&config, move |labels| post.send(Message::Labels(labels)))?;
        }
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            () = pause.ends() => drop(pause.obey(Wish::Resume)),
            Some((order, reply)) = ordered.recv() => {
                let outcome = match order {
                    ControlRequest::Pause(span) => pause.obey(Wish::Pause(span)).boxed_local(),
                    ControlRequest::Resume => pause.obey(Wish::Resume).boxed_local(),
                    ControlRequest::Uncordon { accept } => uncordon(post.clone(), board.clone(), accept).boxed_local(),
                };
                spawn_local(async { reply.send(outcome.await) });
            }
            Some(control) = controls.recv() => {
                info!("serving the control socket");
                serve_control(control.socket)?;
                pause.reconcile(control.pause);
            }
            _ = hangup.recv(), if reloads.is_empty() => {
                let load = load.clone();
                reloads.spawn_blocking(move || load());
            }
            Some(Ok(loaded)) = reloads.join_next() => match loaded {
                Ok(new) => {
                    for name in config.reload(adjust(new)) {
                        warn!("the change to {name} needs a restart");
                    }
                    config = config.without_actions_on_made_up_data();
                    post.settings(&config);
                    servers.reload(&config);
                    info!("reloaded the config");
                }
                Err(cause) => error!("keeping the old config: {cause}"),
            },
        }
    }
    info!("stopping");
    systemd::stopping();
    if !post.stop(SAVE_PATIENCE) {
        error!(
            "the last save did not finish in time. The next start in this boot enters what it lacks as unknown time"
        );
    }
    Ok(Some(samplers))
}
