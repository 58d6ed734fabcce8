//! `gpuwarden uncordon`: asks the running agent to close the open incident.

use clap::Args;

use super::client;
use super::flags::AgentFlags;
use super::output::print;
use crate::http::ControlRequest;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    agent: AgentFlags,
    /// Return the node to service even if a fault is still present, and stop expecting GPUs that are missing
    #[arg(long)]
    accept: bool,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let state_dir = self.agent.load()?.state_dir();
        print(&client::send_control_request(
            &state_dir,
            ControlRequest::Uncordon { accept: self.accept },
        )?)
    }
}
