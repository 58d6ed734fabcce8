//! `gpuwarden uncordon`: asks the running agent to close the open incident.

use clap::Args;

use super::client;
use super::flags::Home;
use super::output::print;
use crate::http::ControlRequest;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    agent: Home,
    /// Return the node to service even if a fault is still present, and stop expecting GPUs that are missing
    #[arg(long)]
    accept: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let state_dir = self.agent.load()?.state_dir();
        print(&client::order(&state_dir, ControlRequest::Uncordon { accept: self.accept })?)
    }
}
