//! `gpuwarden phase`: tells the agent, through the job socket, which phase the calling job is in.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use gpuwarden_io::input;

use super::flags::ConfigFlag;
use crate::http::phase_name;

/// Where the packages and the chart put the socket. A job's container has no config file to name it.
const DEFAULT_SOCKET: &str = "/run/gpuwarden/job.sock";
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// The agent's reply is one short line.
const MAX_REPLY_BYTES: usize = 4 << 10;

#[derive(Args)]
pub(super) struct Options {
    /// The name of the phase, such as startup, data_loading, training or checkpoint
    #[arg(value_parser = phase_name)]
    name: String,
    #[command(flatten)]
    config_file: ConfigFlag,
    /// The agent's job socket [default: the setting server.job_socket, or /run/gpuwarden/job.sock]
    #[arg(long, env = "GPUWARDEN_JOB_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Options {
    pub(super) fn run(self) -> anyhow::Result<()> {
        let socket = match self.socket {
            Some(socket) => socket,
            None => self.config_file.load()?.server.job_socket.unwrap_or(DEFAULT_SOCKET.into()),
        };
        let reply = send_phase(&socket, &self.name)
            .with_context(|| format!("no agent answers at {}", socket.display()))?;

        if reply == "ok\n" {
            return Ok(());
        }
        let reason = reply.strip_prefix("error: ").unwrap_or("the agent did not accept the phase");
        bail!("{}", reason.trim())
    }
}

/// Returns the agent's reply.
fn send_phase(socket: &Path, name: &str) -> io::Result<String> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    stream.write_all(format!("phase {name}\n").as_bytes())?;

    let reply = input::read_at_most(MAX_REPLY_BYTES, stream)?;
    Ok(String::from_utf8_lossy(&reply).into_owned())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn a_reply_that_is_too_long_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("job.sock");
        let listener = UnixListener::bind(&socket).unwrap();
        let server = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).read_line(&mut String::new()).unwrap();
            stream.write_all(&[b'x'; MAX_REPLY_BYTES + 1]).unwrap();
        });

        let error = send_phase(&socket, "training").unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::FileTooLarge);
        server.join().unwrap();
    }
}
