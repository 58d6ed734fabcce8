//! `gpuwarden run`: runs the agent.

use std::sync::Arc;

use clap::Args;

use super::flags::{AgentAddressFlags, SourceFlags};
use crate::daemon::{self, RunOptions};

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    agent: AgentAddressFlags,
    #[command(flatten)]
    source: SourceFlags,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let Self { agent, source } = self;
        daemon::run(RunOptions {
            load_config: Arc::new(move || agent.load()),
            apply_flags: &|config| source.apply(config),
            make_extra_exporter: &crate::dcgm_exporter::from_config,
            on_listening: &|_| {},
        })
    }
}
