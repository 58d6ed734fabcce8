//! The log's format and level.

use std::io::{IsTerminal, Write};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::stderr;

#[derive(Args)]
#[group(id = "logging")]
#[command(next_help_heading = "Logging")]
pub(super) struct Options {
    /// The format of the log on stderr
    #[arg(
        long,
        global = true,
        env = "GPUWARDEN_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: Format,
    /// The least severe messages to log
    #[arg(
        long,
        global = true,
        env = "GPUWARDEN_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    #[arg(value_parser = PossibleValuesParser::new(["error", "warn", "info", "debug"]).try_map(|name| name.parse::<Level>()))]
    log_level: Level,
    #[arg(skip)]
    queue: Option<stderr::Queue>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Options {
    fn is_json(&self) -> bool {
        self.log_format == Format::Json
    }

    pub(super) fn amend(&mut self, is_json: bool, is_verbose: bool) {
        self.log_format = if is_json { Format::Json } else { self.log_format };
        self.log_level = if is_verbose { Level::DEBUG } else { self.log_level };
    }

    /// For a command, which waits for its stderr as any other program does.
    pub(super) fn start(&self) {
        self.start_with(BoxMakeWriter::new(std::io::stderr));
    }

    /// For the agent, which never waits for it.
    pub(super) fn start_queued(&mut self) {
        let writer = self.queue.insert(stderr::Queue::start()).writer();
        self.start_with(BoxMakeWriter::new(writer));
    }

    /// Says why the program ends.
    pub(super) fn report(&self, error: &anyhow::Error) {
        if self.is_json() {
            return tracing::error!("{error:#}");
        }
        let lines: Vec<_> =
            format!("{error:#}").lines().map(gpuwarden_model::text::plain).collect();
        let line = format!("error: {}\n", lines.join("\n"));
        let _ = match &self.queue {
            Some(queue) => queue.writer().write_all(line.as_bytes()),
            None => std::io::stderr().write_all(line.as_bytes()),
        };
    }

    fn start_with(&self, writer: BoxMakeWriter) {
        let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        let log = tracing_subscriber::fmt()
            .with_writer(writer)
            .with_max_level(self.log_level)
            .with_target(false)
            // Its complaint about a closed stderr would go to stderr, and panic.
            .log_internal_errors(false);
        if self.is_json() {
            log.json().flatten_event(true).init()
        } else {
            log.with_ansi(colour).init()
        }
    }
}
