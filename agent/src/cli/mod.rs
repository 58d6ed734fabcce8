//! The command line. Data goes to stdout and logs to stderr.

mod actions;
mod audit;
mod client;
mod config;
mod dcgm_exporter;
mod defunct;
mod demo;
mod doctor;
mod incidents;
mod ledgers;
mod lint;
mod logging;
mod manuals;
mod output;
mod pause;
mod phase;
mod replay;
mod report;
mod run;
mod status;
mod top;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Parser, Subcommand};
use gpuwarden_config::{Config, ConfigError, SourceName, parse_address};
use gpuwarden_store as store;
use gpuwarden_store::Reader;

use crate::export::ControlRequest;

/// Watches this node's GPUs ten times a second, and tells Prometheus whose work is on them and
/// which are idle or failing.
#[derive(Parser)]
#[command(name = "gpuwarden", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    Run(run::Options),
    /// Run the agent on a simulated node, with short thresholds
    Demo(demo::Options),
    /// Show what the running agent sees
    Status(status::Options),
    /// Watch the node live, at the full rate
    Top(top::Options),
    /// Show what works on this node, what does not, and the fix
    Doctor(doctor::Options),
    /// Have the agent let go of the driver, for a reset, a MIG change or an upgrade
    Pause(pause::Options),
    /// End a pause
    Resume(Home),
    /// Show why the node was taken out of service, and what to do
    Incidents(incidents::Options),
    /// Acknowledge the open incident, and lift our cordon
    Uncordon(actions::Uncordon),
    /// Show who used the GPUs, what was wasted, what it cost, and what to change
    Report(report::Options),
    /// Sum up a node's or a fleet's use and waste on one screen
    Audit(audit::Options),
    /// Check an sbatch script or a Kubernetes manifest before it is submitted
    Lint(lint::Options),
    /// List Slurm's pending GPU jobs that can never start, and chains that keep failing
    Defunct(defunct::Options),
    /// From inside a job, mark what it is doing from now on
    Phase(phase::Options),
    /// List what the agent has done in the scheduler, or would have in a dry run
    Actions(actions::Options),
    /// Run a recorded `nvidia-smi --query-gpu=... --format=csv` log, or an incident, through the engine
    Replay(replay::Options),
    /// Stand in for dcgm-exporter, with its flags. So does a link of that name
    DcgmExporter(dcgm_exporter::Options),
    /// Check a config file, or print the defaults
    #[command(subcommand)]
    Config(config::Command),
    /// Write the man pages and the shell completions, for a package
    #[command(hide = true)]
    Manuals(manuals::Options),
}

/// Flags that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

#[derive(Args, Clone)]
struct ConfigFile {
    /// The config file [default: /etc/gpuwarden/config.toml, if it exists]
    #[arg(long, env = "GPUWARDEN_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ConfigFile {
    fn load(&self) -> Result<Config, ConfigError> {
        gpuwarden_config::load(self.config.as_deref(), gpuwarden_engine::AnomalyKind::NAMES)
    }
}

/// An agent's settings and state folder.
#[derive(Args, Clone)]
struct Home {
    #[command(flatten)]
    file: ConfigFile,
    /// The agent's state folder, in place of state.dir
    #[arg(long, env = "GPUWARDEN_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Home {
    fn load(&self) -> Result<Config, ConfigError> {
        let mut config = self.file.load()?;
        config.state.dir = self.state_dir.clone().or(config.state.dir);
        Ok(config)
    }

    /// Reads the agent's database, whether or not it runs.
    fn read<T>(
        &self,
        read: impl FnOnce(&Reader) -> Result<T, store::StoreError>,
    ) -> anyhow::Result<T> {
        let dir = self.load()?.records_dir();
        let file = dir.join(store::FILE);
        let found = Reader::open(&dir).and_then(|reader| reader.as_ref().map(read).transpose());
        let advice = "Run this as the agent's user, with its --state-dir";
        found
            .with_context(|| format!("cannot read {}", file.display()))?
            .with_context(|| format!("no agent has written {}. {advice}", file.display()))
    }
}

/// Where an agent runs, or is to be found.
#[derive(Args)]
struct Place {
    #[command(flatten)]
    home: Home,
    /// The agent's address, in place of server.listen
    #[arg(long, env = "GPUWARDEN_LISTEN", value_name = "ADDR", value_parser = parse_address)]
    listen: Option<SocketAddr>,
}

impl Place {
    fn load(&self) -> Result<Config, ConfigError> {
        let mut config = self.home.load()?;
        config.server.listen = self.listen.unwrap_or(config.server.listen);
        Ok(config)
    }
}

#[derive(Args)]
struct SourceFlags {
    /// Where samples come from, in place of sampling.source
    #[arg(long, env = "GPUWARDEN_SOURCE")]
    source: Option<SourceName>,
    /// Where else to look for the driver's libraries, with colons between, in place of host.driver_roots
    #[arg(long, env = "GPUWARDEN_DRIVER_ROOTS", value_name = "DIRS", value_delimiter = ':', value_parser = absolute)]
    driver_roots: Option<Vec<PathBuf>>,
}

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(text)).filter(|path| path.is_absolute()).ok_or("expected an absolute path")
}

impl SourceFlags {
    fn apply(&self, mut config: Config) -> Config {
        config.sampling.source = self.source.unwrap_or(config.sampling.source);
        config.host.driver_roots = self.driver_roots.clone().unwrap_or(config.host.driver_roots);
        config
    }
}

/// Runs the command on this process's command line, and returns its exit status: 0 for success,
/// 1 for failure, and 2 for bad usage or config.
pub fn run() -> i32 {
    let mut cli = match Cli::try_parse_from(dcgm_exporter::arguments()) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code();
        }
    };
    match cli.command {
        // Its own flags can change the log.
        Command::DcgmExporter(_) => {}
        Command::Run(_) | Command::Demo(_) => cli.logging.start_queued(),
        _ => cli.logging.start(),
    }
    // Left to itself, rustls panics in a build in which some crate has asked for a second provider.
    let _ = gpuwarden_net::crypto().install_default();
    let outcome = match cli.command {
        Command::Run(options) => options.run(),
        Command::Demo(options) => options.run(),
        Command::Status(options) => options.run(),
        Command::Doctor(options) => options.run(),
        Command::Pause(options) => options.run(),
        Command::Resume(home) => pause::give(&home, ControlRequest::Resume),
        Command::Incidents(options) => options.run(),
        Command::Uncordon(options) => options.run(),
        Command::Report(options) => options.run(),
        Command::Actions(options) => options.run(),
        Command::Top(options) => options.run(),
        Command::Audit(options) => options.run(),
        Command::Lint(options) => options.run(),
        Command::Defunct(options) => options.run(),
        Command::Phase(options) => options.run(),

        Command::Replay(options) => options.run(),
        Command::DcgmExporter(options) => options.run(&mut cli.logging),
        Command::Config(command) => command.run(),
        Command::Manuals(options) => options.run(),
    };
    let Err(error) = outcome else { return 0 };
    if error.is::<lint::Found>() {
        return 1;
    }
    cli.logging.report(&error);
    if error.is::<ConfigError>() || error.is::<Usage>() { 2 } else { 1 }
}
