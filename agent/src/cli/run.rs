//! `gpuwarden run`.

use std::sync::Arc;

use clap::Args;

use super::{Place, SourceFlags};

#[derive(Args)]
pub(super) struct Options {
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    source: SourceFlags,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let Self { place, source } = self;
        crate::daemon::run(
            Arc::new(move || place.load()),
            |config| source.apply(config),
            crate::dcgm_exporter::beside,
            |_| {},
        )
    }
}
