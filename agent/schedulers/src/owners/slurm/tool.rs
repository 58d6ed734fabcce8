//! Runs Slurm's client tools, with no shell, with a time-out and with limits on what they print.

use std::io::{self, ErrorKind};
use std::process::Stdio;
use std::time::Duration;

use gpuwarden_io::input::{Budget, too_large};
use gpuwarden_model::allocation::Problem;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Command;

/// Half as much again as Slurm's own default `MessageTimeout`.
const TIMEOUT: Duration = Duration::from_secs(15);

/// `defunct` reads the whole queue, at some 500 bytes a job.
const MAX_OUTPUT_BYTES: usize = 256 << 20;
const MAX_LINE_BYTES: usize = 1 << 20;

/// Of an answer that is kept whole, such as one job or the settings.
const MAX_TEXT_BYTES: usize = 4 << 20;

pub(super) const INSTALL: &str = "Install Slurm's client tools, or put them on the agent's PATH. Until then, jobs are known only by their processes";
const CHECK: &str = "See whether `squeue` works for the agent's user";

/// All that the tool prints.
pub async fn run(program: &str, arguments: &[&str]) -> Result<String, Problem> {
    let mut text = String::new();
    let mut budget = Budget::new("it", MAX_TEXT_BYTES);
    let add_line = |line: &str| {
        budget.spend(line.len())?;
        text += line;
        Ok(())
    };
    each_line(program, arguments, add_line).await?;
    Ok(text)
}

/// Shows `each` the lines as they come, with their ends. An error from it stops the tool.
pub async fn each_line(
    program: &str,
    arguments: &[&str],
    each: impl FnMut(&str) -> io::Result<()>,
) -> Result<(), Problem> {
    let mut child = match command(program).args(arguments).spawn() {
        Ok(child) => child,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err(Problem::new(format!("cannot find {program}"), INSTALL));
        }
        Err(error) => return Err(Problem::new(format!("cannot run {program}: {error}"), CHECK)),
    };
    let stdout = child.stdout.take().expect("it is piped");
    let stderr = child.stderr.take().expect("it is piped");
    let finish = async {
        let (last_output, last_error) =
            tokio::try_join!(read_lines(stdout, each), read_lines(stderr, |_| Ok(())))?;
        io::Result::Ok((child.wait().await?, last_error.or(last_output)))
    };
    let found = match tokio::time::timeout(TIMEOUT, finish).await {
        Ok(Ok((status, _))) if status.success() => return Ok(()),
        Ok(Ok((_, said))) => {
            format!("{program} failed: {}", said.as_deref().unwrap_or("it gave no reason"))
        }
        Ok(Err(error)) => return Err(unreadable(program, &error)),
        Err(_) => format!("{program} has not answered within {TIMEOUT:?}"),
    };
    Err(Problem::new(found, CHECK))
}

pub(super) fn unreadable(program: &str, error: &io::Error) -> Problem {
    Problem::new(format!("cannot read the output of {program}: {error}"), CHECK)
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    // These would filter, reshape or redirect the answer.
    for (name, _) in std::env::vars_os() {
        if ["SQUEUE_", "SCONTROL_", "SCANCEL_", "SACCT_", "SLURM_CLUSTERS"]
            .iter()
            .any(|start| name.to_string_lossy().starts_with(start))
        {
            command.env_remove(name);
        }
    }
    command.env("SLURM_TIME_FORMAT", "%s");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// Returns the last line, which is where a tool that fails says why.
async fn read_lines(
    pipe: impl AsyncRead + Unpin,
    mut each: impl FnMut(&str) -> io::Result<()>,
) -> io::Result<Option<String>> {
    let mut pipe = BufReader::with_capacity(64 << 10, pipe);
    let mut budget = Budget::new("it", MAX_OUTPUT_BYTES);
    let mut line = Vec::new();
    let mut last = Vec::new();
    while (&mut pipe).take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line).await? > 0 {
        if line.len() > MAX_LINE_BYTES {
            return Err(too_large("a line", MAX_LINE_BYTES));
        }
        budget.spend(line.len())?;
        each(&String::from_utf8_lossy(&line))?;
        std::mem::swap(&mut line, &mut last);
        line.clear();
    }
    Ok((!last.is_empty()).then(|| String::from_utf8_lossy(&last).trim_end().to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn output_without_end_is_refused() {
        let long_line = "x".repeat(100_000);
        let whole = run("yes", &[&long_line]).await.unwrap_err();
        assert_eq!(whole.found, "cannot read the output of yes: it is over 4 MiB");
        let streamed = each_line("yes", &[&long_line], |_| Ok(())).await.unwrap_err();
        assert_eq!(streamed.found, "cannot read the output of yes: it is over 256 MiB");
        let unbroken = run("sh", &["-c", "exec cat /dev/zero >&2"]).await.unwrap_err();
        assert_eq!(unbroken.found, "cannot read the output of sh: a line is over 1 MiB");
    }
}
