//! `gpuwarden pause` and `resume`.

use std::time::Duration;

use clap::Args;

use super::output::print;
use super::{Home, client};
use crate::http::ControlRequest;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    home: Home,
    /// Resume by itself after this long, as in 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = span)]
    span: Option<Duration>,
}

fn span(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_hours(365 * 24);
    let span = humantime::parse_duration(text).ok().filter(|span| allowed.contains(span));
    span.ok_or("expected a duration between a second and a year, like 90s, 10m or 1h30m")
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        give(&self.home, ControlRequest::Pause(self.span))
    }
}

pub(super) fn give(home: &Home, order: ControlRequest) -> anyhow::Result<()> {
    print(&client::order(&home.load()?.state_dir(), order)?)
}
