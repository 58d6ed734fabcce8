//! `gpuwarden config check` and `config default`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use gpuwarden_config::{DEFAULT_FILE, SYSTEM_FILE, load, locate};

use super::ConfigFile;
use super::output::print;
use crate::export::Access;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Validate a config file
    Check {
        /// The file to check [default: the one that `run` would read]
        file: Option<PathBuf>,
        #[command(flatten)]
        usual: ConfigFile,
    },
    /// Print the defaults, with comments
    Default,
}

impl Command {
    pub(super) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Check { file, usual } => check(file.or(usual.config).as_deref()),
            Self::Default => print(DEFAULT_FILE),
        }
    }
}

fn check(file: Option<&Path>) -> anyhow::Result<()> {
    let config = load(file, gpuwarden_engine::AnomalyKind::NAMES)?;
    Access::load(config.server.web_config.as_deref())?;
    crate::dcgm_exporter::check(&config)?;
    config.caution().inspect(|caution| tracing::warn!("{caution}"));
    print(&match locate(file) {
        Some(path) => format!("{} is valid", path.display()),
        None => format!("there is no {SYSTEM_FILE}, so the defaults apply"),
    })
}
