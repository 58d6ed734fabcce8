//! Starts the engine and the store, and brings the engine back to where the last run left it.

use std::time::Duration;

use anyhow::{Context, bail};
use gpuwarden_config::{Config, SourceName};
use gpuwarden_engine::{AgentRun, DriverRole, DriverState, Engine, Input};
use gpuwarden_model::allocation::Allocations;
use gpuwarden_sampler::Clock;
use gpuwarden_schedulers::actions;
use gpuwarden_store as store;
use gpuwarden_store::state_dir::{ControlSocket, StateDir};
use tokio::sync::mpsc::UnboundedSender;

use super::keeper::Keeper;
use super::post::{Message, Post};
use super::pump;
use crate::checkpoint::Store;

/// Where the state folder hangs, the agent starts without it after this long.
const LOAD_TIMEOUT: Duration = Duration::from_secs(5);

/// From the kernel, since nodes made from one image can start alike in every other way.
pub(super) fn run_name() -> anyhow::Result<String> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.ok().context("the kernel gives no random numbers")?;
    Ok(format!("{:016x}", u64::from_be_bytes(random.expose())))
}

/// Fails only if another agent has the folder, or a later release wrote the database. After any other
/// trouble the agent starts, and the store goes on trying.
pub(super) async fn start_store(
    config: &Config,
    controls: UnboundedSender<ControlSocket>,
) -> anyhow::Result<Option<Store>> {
    if config.state.is_off {
        return Ok(None);
    }
    let (store, first_try) = Store::spawn(config, StateDir::new(config.state_dir(), controls))?;
    match tokio::time::timeout(LOAD_TIMEOUT, first_try).await {
        Ok(Ok(Err(store::StoreError::InUse(in_use)))) => Err(in_use.into()),
        Ok(Ok(Err(error @ store::StoreError::Newer { .. }))) => {
            store.close();
            bail!("cannot use {}: {error}", config.records_dir().join(store::FILE).display())
        }
        _ => Ok(Some(store)),
    }
}

pub(super) fn start_engine(
    config: &Config,
    run_id: &str,
    clock: Clock,
    post: &Post,
    store: Option<Store>,
    is_paused: bool,
) -> anyhow::Result<(Engine, Keeper)> {
    let mut keeper = Keeper::new(store);
    if config.sampling.source != SourceName::Sim {
        let post = post.clone();
        keeper.actions = Some(actions::spawn(config, move |goal, standing| {
            post.send(Message::Acted(goal, standing))
        })?);
    }
    let told = post.clone();
    keeper.reaper =
        Some(actions::reaper::spawn(move |job, answer| told.send(Message::Answered(job, answer)))?);

    let mut engine = Engine::new(config.clone());
    engine.apply(Input::Epoch(pump::epoch(clock)));
    engine.begin(AgentRun {
        xid_catalog: gpuwarden_nvidia::xid::CATALOG,
        id: run_id.into(),
        node: config.node_name(),
        boot_id: config.boot_id(),
        uptime_at_start: gpuwarden_io::clock::uptime() - clock.now().as_secs_f64(),
    });
    keeper.restore_when_loaded(&mut engine);
    engine.apply(Input::Allocations(Allocations::awaited()));
    if is_paused {
        engine.apply(Input::Driver(DriverRole::Main, DriverState::Paused));
    }
    Ok((engine, keeper))
}
