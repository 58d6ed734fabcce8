//! `gpuwarden pause` and `resume`: ask the running agent to release the driver, or to use it again.

use std::time::Duration;

use clap::Args;

use super::client;
use super::flags::AgentFlags;
use super::output::print;
use crate::http::ControlRequest;

const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_hours(365 * 24);

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    agent: AgentFlags,
    /// Resume automatically after this long, such as 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_pause_duration)]
    duration: Option<Duration>,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        send(&self.agent, ControlRequest::Pause(self.duration))
    }
}

pub(super) fn resume(agent: &AgentFlags) -> anyhow::Result<()> {
    send(agent, ControlRequest::Resume)
}

fn send(agent: &AgentFlags, request: ControlRequest) -> anyhow::Result<()> {
    let state_dir = agent.load()?.state_dir();
    print(&client::send_control_request(&state_dir, request)?)
}

#[derive(Debug, thiserror::Error)]
#[error("expected a duration between a second and a year, like 90s, 10m or 1h30m")]
struct BadPauseDuration;

fn parse_pause_duration(text: &str) -> Result<Duration, BadPauseDuration> {
    match humantime::parse_duration(text) {
        Ok(duration) if (MIN_PAUSE..=MAX_PAUSE).contains(&duration) => Ok(duration),
        Ok(_) | Err(_) => Err(BadPauseDuration),
    }
}
