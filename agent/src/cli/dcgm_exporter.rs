//! `gpuwarden dcgm-exporter`.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use clap::Args;

use super::output::print;
use super::{ConfigFile, SourceFlags, Usage, logging};
use crate::dcgm_exporter::{Flags, Request};

const NAME: &str = "dcgm-exporter";

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(super) struct Options {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    source: SourceFlags,
    /// dcgm-exporter's flags, which --help lists
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

/// The command line, with this command in it if the binary was called by its name.
pub(super) fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.first().is_some_and(|own| Path::new(own).ends_with(NAME)) {
        arguments.insert(1, NAME.into());
    }
    arguments
}

impl Options {
    pub(super) fn run(self, logging: &mut logging::Options) -> anyhow::Result<()> {
        let request = Flags::parse(&self.flags, |name| std::env::var(name).ok());
        if let Ok(Request::Serve(flags)) = &request {
            logging.amend(flags.logs_json, flags.is_verbose);
        }
        logging.start_queued();
        let flags = match request.map_err(Usage)? {
            Request::Print(text) => return print(&text),
            Request::Serve(flags) => flags,
        };
        flags.ignored.iter().for_each(|line| tracing::info!("{line}"));
        let exporter = flags.exporter(&self.file.load()?)?;
        let Self { file, source, .. } = self;
        let adjust = |config| flags.apply(source.apply(config), &exporter);
        crate::daemon::run(
            Arc::new(move || file.load()),
            adjust,
            |_| Ok(Some(exporter.clone())),
            |_| {},
        )
    }
}
