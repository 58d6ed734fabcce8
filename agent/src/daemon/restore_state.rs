//! Opens the store, and brings a new engine to where the last run of the agent left off.

use std::time::Duration;

use anyhow::{Context, bail};
use gpuwarden_config::Config;
use gpuwarden_engine::{AgentRun, DriverRole, DriverState, Engine, Input};
use gpuwarden_io::clock::uptime;
use gpuwarden_model::allocation::Allocations;
use gpuwarden_model::time::UnixTime;
use gpuwarden_sampler::Clock;
use gpuwarden_store::StoreError;
use gpuwarden_store::state_dir::{ControlSocket, StateDir};
use tokio::sync::mpsc::UnboundedSender;

use super::checkpointer::Checkpointer;
use crate::checkpoint::AgentStore;

/// If the state folder hangs, the agent starts without it after this long.
const LOAD_TIMEOUT: Duration = Duration::from_secs(5);

/// The id is random, since nodes that are made from one image can start alike in every other way.
pub(super) fn new_run_id() -> anyhow::Result<String> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.ok().context("cannot get random numbers from the kernel")?;
    Ok(format!("{:016x}", u64::from_be_bytes(random.expose())))
}

/// The time at which `clock` read zero.
pub(super) fn unix_epoch_of(clock: Clock) -> UnixTime {
    UnixTime::now() - clock.now()
}

/// Fails only if another agent has the state folder, or a later release wrote the database. After any
/// other trouble the agent starts, and the store goes on trying.
pub(super) async fn start_store(
    config: &Config,
    control_sockets: UnboundedSender<ControlSocket>,
) -> anyhow::Result<Option<AgentStore>> {
    if config.state.is_off {
        return Ok(None);
    }
    let state_dir = StateDir::new(config.state_dir(), control_sockets);
    let (store, first_try) = AgentStore::spawn(config, state_dir)?;

    let Ok(Ok(Err(error))) = tokio::time::timeout(LOAD_TIMEOUT, first_try).await else {
        return Ok(Some(store));
    };
    if let StoreError::InUse(in_use) = error {
        return Err(in_use.into());
    }
    if matches!(error, StoreError::UnknownSchema { .. }) {
        store.close();
        let database = config.records_dir().join(gpuwarden_store::FILE);
        bail!("cannot use {}: {error}", database.display());
    }
    Ok(Some(store))
}

pub(super) fn restore_engine(
    config: &Config,
    run_id: &str,
    clock: Clock,
    checkpointer: &mut Checkpointer,
    is_paused: bool,
) -> Engine {
    let mut engine = Engine::new(config.clone());
    engine.apply(Input::Epoch(unix_epoch_of(clock)));
    engine.begin(AgentRun {
        xid_catalog: gpuwarden_nvidia::xid::CATALOG,
        id: run_id.into(),
        node: config.node_name(),
        boot_id: config.boot_id(),
        uptime_at_start: uptime() - clock.now().as_secs_f64(),
    });

    checkpointer.restore_when_loaded(&mut engine);
    engine.apply(Input::Allocations(Allocations::awaited()));
    if is_paused {
        engine.apply(Input::Driver(DriverRole::Main, DriverState::Paused));
    }
    engine
}
