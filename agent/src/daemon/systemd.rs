//! What systemd is told. Outside a `Type=notify` unit this does nothing.
//!
//! Sending blocks while systemd's queue is full, so it is never done on the server's thread.

use std::sync::mpsc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::task::spawn_blocking;

use crate::published::SharedSnapshot;

/// How long an exit waits to be announced.
const STOPPING_TIMEOUT: Duration = Duration::from_millis(100);

/// The agent is ready once it serves. The driver may answer much later, or never.
///
/// The watchdog is then fed for as long as the engine publishes. A restart cures no hung GPU, and
/// would only lose the report of it.
pub(super) async fn attend(board: SharedSnapshot) {
    let _ = spawn_blocking(|| tell(NotifyState::Ready)).await;
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        if !board.load().is_stale() {
            let _ = spawn_blocking(|| tell(NotifyState::Watchdog)).await;
        }
        tokio::time::sleep(limit / 3).await;
    }
}

pub(super) fn stopping() {
    let (sent, waiting) = mpsc::channel();
    spawn_blocking(move || {
        tell(NotifyState::Stopping);
        let _ = sent.send(());
    });
    let _ = waiting.recv_timeout(STOPPING_TIMEOUT);
}

fn tell(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
