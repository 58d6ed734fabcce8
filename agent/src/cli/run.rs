//! `gpuwarden run`.

use clap::Args;

use super::Place;
use crate::config::SourceName;

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    place: Place,
    /// Where samples come from, in place of sampling.source
    #[arg(long, env = "GPUWARDEN_SOURCE")]
    source: Option<SourceName>,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let load = || {
            let mut config = self.place.load()?;
            config.sampling.source = self.source.unwrap_or(config.sampling.source);
            Ok(config)
        };
        crate::live::run(load, |_| {})
    }
}
