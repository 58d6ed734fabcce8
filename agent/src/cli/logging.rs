//! Starts the log, in the format and at the level that the flags ask for.

use std::io::{IsTerminal, Write};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use gpuwarden_model::text::plain;
use tracing::Level;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use crate::stderr::QueuedStderr;

#[derive(Args)]
#[group(id = "logging")]
#[command(next_help_heading = "Logging")]
pub(super) struct Options {
    /// The format of the log, which goes to stderr
    #[arg(
        long,
        global = true,
        env = "GPUWARDEN_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: LogFormat,
    /// Log only messages of this level and more severe ones
    #[arg(
        long,
        global = true,
        env = "GPUWARDEN_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info"
    )]
    #[arg(value_parser = level_parser())]
    log_level: Level,
    #[arg(skip)]
    queue: Option<QueuedStderr>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

fn level_parser() -> impl TypedValueParser<Value = Level> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"])
        .try_map(|name| name.parse::<Level>())
}

impl Options {
    fn is_json(&self) -> bool {
        self.log_format == LogFormat::Json
    }

    /// This has an effect only before the log is started.
    pub(super) fn use_json(&mut self) {
        self.log_format = LogFormat::Json;
    }

    /// This has an effect only before the log is started.
    pub(super) fn use_debug_level(&mut self) {
        self.log_level = Level::DEBUG;
    }

    /// Starts the log of a command, which waits for its stderr as any other program does.
    pub(super) fn start_blocking(&self) {
        self.start_with(BoxMakeWriter::new(std::io::stderr));
    }

    /// Starts the log of the running agent, which must never wait for stderr.
    pub(super) fn start_queued(&mut self) {
        let queue = QueuedStderr::start();
        self.start_with(BoxMakeWriter::new(queue.writer()));
        self.queue = Some(queue);
    }

    /// Says why the program ends.
    pub(super) fn report_fatal_error(&self, error: &anyhow::Error) {
        if self.is_json() {
            tracing::error!("{error:#}");
            return;
        }

        let lines: Vec<_> = format!("{error:#}").lines().map(plain).collect();
        let message = format!("error: {}\n", lines.join("\n"));
        let _ = match &self.queue {
            Some(queue) => queue.writer().write_all(message.as_bytes()),
            None => std::io::stderr().write_all(message.as_bytes()),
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
