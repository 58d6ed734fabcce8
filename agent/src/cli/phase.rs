//! `gpuwarden phase`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;

use super::ConfigFile;
use crate::http::phase_name;

/// Where the packages and the chart put it. A container has no config file.
const USUAL_SOCKET: &str = "/run/gpuwarden/job.sock";
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct Options {
    /// Such as startup, data_loading, training or checkpoint
    #[arg(value_parser = phase_name)]
    name: String,
    #[command(flatten)]
    file: ConfigFile,
    /// In place of server.job_socket [default: /run/gpuwarden/job.sock]
    #[arg(long, env = "GPUWARDEN_JOB_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
}

fn send(socket: &Path, name: &str) -> std::io::Result<String> {
    let (mut stream, mut answer) = (UnixStream::connect(socket)?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("phase {name}\n").as_bytes())?;
    stream.read_to_string(&mut answer).map(|_| answer)
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let socket = match self.socket {
            Some(socket) => socket,
            None => self.file.load()?.server.job_socket.unwrap_or(USUAL_SOCKET.into()),
        };
        let answer = send(&socket, &self.name)
            .with_context(|| format!("no agent answers at {}", socket.display()))?;
        let reason = answer.strip_prefix("error: ").unwrap_or("the agent did not take it");
        ensure!(answer == "ok\n", "{}", reason.trim());
        Ok(())
    }
}
