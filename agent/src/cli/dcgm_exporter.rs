//! `gpuwarden dcgm-exporter`: runs the agent with dcgm-exporter's flags and metrics.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use clap::Args;

use super::flags::{ConfigFlag, SourceFlags, UsageError};
use super::logging;
use super::output::print;
use crate::daemon::{self, RunOptions};
use crate::dcgm_exporter::{ExporterCommand, ExporterFlags};

const NAME: &str = "dcgm-exporter";

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(super) struct Options {
    #[command(flatten)]
    config_file: ConfigFlag,
    #[command(flatten)]
    source: SourceFlags,
    /// dcgm-exporter's flags, which --help lists
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

/// The command line. If the program was called as `dcgm-exporter`, that is added as its command.
pub(super) fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.first().is_some_and(|program| Path::new(program).ends_with(NAME)) {
        arguments.insert(1, NAME.into());
    }
    arguments
}

impl Options {
    pub(super) fn run(self, logging: &mut logging::Options) -> anyhow::Result<()> {
        let request = ExporterFlags::parse(&self.flags, |name| std::env::var(name).ok());
        if let Ok(ExporterCommand::Serve(flags)) = &request {
            if flags.logs_json {
                logging.use_json();
            }
            if flags.is_verbose {
                logging.use_debug_level();
            }
        }
        logging.start_queued();

        let flags = match request.map_err(|error| UsageError(error.to_string()))? {
            ExporterCommand::Print(text) => return print(&text),
            ExporterCommand::Serve(flags) => flags,
        };
        for explanation in &flags.ignored {
            tracing::info!("{explanation}");
        }

        let Self { config_file, source, .. } = self;
        let exporter = flags.exporter(&config_file.load()?)?;
        daemon::run(RunOptions {
            load_config: Arc::new(move || config_file.load()),
            apply_flags: &|config| flags.apply(source.apply(config), &exporter),
            make_extra_exporter: &|_| Ok(Some(exporter.clone())),
            on_listening: &|_| {},
        })
    }
}
