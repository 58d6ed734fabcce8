//! Tells systemd that the agent is ready, alive or stopping. Outside a `Type=notify` unit this does nothing.
//!
//! Sending blocks while systemd's queue is full, so it is never done on the server's thread.

use std::sync::mpsc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::task::spawn_blocking;

use crate::published::SharedSnapshot;

/// How long shutdown waits for its notification to be sent.
const STOPPING_TIMEOUT: Duration = Duration::from_millis(100);

/// The agent is ready once it serves. The driver may answer much later, or never.
///
/// The watchdog is then fed for as long as the engine publishes. A hung GPU does not stop that,
/// since a restart would not cure it and would only lose the report of it.
pub(super) async fn notify_ready_and_feed_watchdog(shared_snapshot: SharedSnapshot) {
    let _ = spawn_blocking(|| notify(NotifyState::Ready)).await;

    let Some(watchdog_timeout) = sd_notify::watchdog_enabled() else { return };
    loop {
        if !shared_snapshot.load().is_stale() {
            let _ = spawn_blocking(|| notify(NotifyState::Watchdog)).await;
        }
        tokio::time::sleep(watchdog_timeout / 3).await;
    }
}

pub(super) fn notify_stopping() {
    let (sent, until_sent) = mpsc::channel();
    spawn_blocking(move || {
        notify(NotifyState::Stopping);
        let _ = sent.send(());
    });
    let _ = until_sent.recv_timeout(STOPPING_TIMEOUT);
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
