//! The line `phase NAME` on the job socket. Its sender is known by credentials and cgroup alone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use gpuwarden_engine::PhaseMark;
use gpuwarden_model::job::{JobId, SchedulerKind};
use gpuwarden_schedulers::cgroup::Caller;
use nix::sys::socket::{MsgFlags, recv};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Interest};
use tokio::net::UnixStream;

use super::callers::Callers;
use super::token_bucket::TokenBucket;

const MAX_LINE_BYTES: u64 = 256;
const MAX_NAME_BYTES: usize = 32;

/// The rate limit applies to each job, or to each user outside any scheduler.
const MARK_INTERVAL: Duration = Duration::from_millis(100);
const BURST: u32 = 50;
const MAX_SENDERS: usize = 1_024;

#[derive(Debug, thiserror::Error)]
pub(crate) enum PhaseMarkError {
    #[error("expected `phase NAME`")]
    NotAMark,
    #[error("a phase's name is 1 to 32 letters, digits, _ and -")]
    BadName,
    #[error("the agent cannot tell your job. Wait for its answer before you exit")]
    UnknownJob,
    #[error("the user database does not answer")]
    UnknownUser,
    #[error("too many marks: a job may send 10 a second")]
    TooMany,
}

/// Checks a phase's name, and returns it in lower case.
pub(crate) fn phase_name(text: &str) -> Result<String, PhaseMarkError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(is_allowed) {
        Ok(text.to_ascii_lowercase())
    } else {
        Err(PhaseMarkError::BadName)
    }
}

fn parse(line: &[u8]) -> Result<String, PhaseMarkError> {
    let text = String::from_utf8_lossy(line);
    phase_name(text.strip_prefix("phase ").ok_or(PhaseMarkError::NotAMark)?.trim())
}

pub(crate) struct PhaseMarks {
    /// The engine takes them at its next step, so that no user can wake it.
    engine: SyncSender<PhaseMark>,
    buckets: RefCell<BTreeMap<JobId, TokenBucket>>,
}

/// Tells a mark from an HTTP request, whose method is in capitals.
pub(super) async fn is_mark(stream: &UnixStream) -> bool {
    let mut first = [0];
    let peek = || Ok(recv(stream.as_raw_fd(), &mut first, MsgFlags::MSG_PEEK)?);
    stream.async_io(Interest::READABLE, peek).await.is_ok() && first[0].is_ascii_lowercase()
}

pub(super) async fn read_line(stream: &mut UnixStream) -> Vec<u8> {
    let mut line = Vec::new();
    let _ = BufReader::new(stream.take(MAX_LINE_BYTES)).read_until(b'\n', &mut line).await;
    line
}

impl PhaseMarks {
    pub(crate) fn new(engine: SyncSender<PhaseMark>) -> Self {
        Self { engine, buckets: RefCell::default() }
    }

    pub(super) async fn answer(&self, line: &[u8], caller: Caller, callers: &Callers) -> String {
        match self.record(line, caller, callers).await {
            Ok(()) => "ok\n".into(),
            Err(reason) => format!("error: {reason}\n"),
        }
    }

    async fn record(
        &self,
        line: &[u8],
        caller: Caller,
        callers: &Callers,
    ) -> Result<(), PhaseMarkError> {
        let name = parse(line)?;
        let job = callers.job(caller).await.ok_or(PhaseMarkError::UnknownJob)?;
        // Only outside any scheduler can two users' jobs have the same id.
        let user = if job.scheduler.is_named_by_users() && caller.uid != 0 {
            Some(callers.user_name(caller).await.ok_or(PhaseMarkError::UnknownUser)?)
        } else {
            None
        };

        self.limit_rate(&job, caller)?;
        self.engine.try_send(PhaseMark { job, user, name }).map_err(|_| PhaseMarkError::TooMany)
    }

    fn limit_rate(&self, job: &JobId, caller: Caller) -> Result<(), PhaseMarkError> {
        // A user can start any number of services, so these share the user's limit.
        let sender = if job.scheduler == SchedulerKind::Systemd {
            JobId::new(SchedulerKind::None, &format!("uid-{}", caller.uid))
        } else {
            job.clone()
        };
        let mut buckets = self.buckets.borrow_mut();
        if buckets.len() >= MAX_SENDERS {
            buckets.clear();
        }
        let bucket =
            buckets.entry(sender).or_insert_with(|| TokenBucket::new(MARK_INTERVAL, BURST));
        let has_token = bucket.try_take(Instant::now());
        if has_token { Ok(()) } else { Err(PhaseMarkError::TooMany) }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn any_line_is_refused_or_gives_a_plain_name(line in r"(phase )?(\PC{0,40}|[\w-]{0,40})\r?\n?") {
        let plain = regex_lite::Regex::new("^[a-z0-9_-]{1,32}$").unwrap();
        assert!(parse(line.as_bytes()).ok().is_none_or(|name| plain.is_match(&name)));
    }
}
