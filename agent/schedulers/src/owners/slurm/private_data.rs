//! Follows whether Slurm hides each user's jobs from the others.
//!
//! It asks apart from the tracker, so that a failure here casts no doubt on the allocations.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use gpuwarden_model::allocation::Problem;
use tokio::time::sleep;

use super::{client, gres_conf};
use crate::owners::{Backoff, jittered};

/// At most. Each wait is drawn from its upper half.
const ASK_EVERY: Duration = Duration::from_mins(10);
const LONGEST_RETRY: Duration = Duration::from_mins(5);
const CHECK_FILE_EVERY: Duration = Duration::from_secs(5);

/// Leaves time for `scontrol reconfigure`, and spreads the requests of a fleet.
const ASK_AFTER_EDIT: Duration = Duration::from_secs(30);

pub(in crate::owners) struct PrivateData {
    hides_jobs: Arc<AtomicBool>,
}

impl PrivateData {
    /// Keeps asking for as long as the current runtime lasts.
    pub(in crate::owners) fn follow() -> Self {
        let hides_jobs = Arc::new(AtomicBool::new(true));
        tokio::spawn(keep_asking(hides_jobs.clone()));
        Self { hides_jobs }
    }

    /// True until the controller has said otherwise. Its last answer holds while it is down.
    pub(in crate::owners) fn hides_jobs(&self) -> bool {
        self.hides_jobs.load(Relaxed)
    }
}

/// Asks the controller once.
pub async fn hides_jobs() -> Result<bool, Problem> {
    Ok(client::settings().await?.hides_jobs)
}

async fn keep_asking(answer: Arc<AtomicBool>) {
    let mut backoff = Backoff::default();
    sleep(Duration::from_secs(1).mul_f64(fastrand::f64())).await;
    loop {
        let edited_at = config_edited_at().await;
        match hides_jobs().await {
            Ok(hides_jobs) => {
                answer.store(hides_jobs, Relaxed);
                backoff = Backoff::default();
                wait_until_due(edited_at).await;
            }
            Err(_) => sleep(backoff.next(LONGEST_RETRY)).await,
        }
    }
}

async fn wait_until_due(edited_at: Option<SystemTime>) {
    let due_at = Instant::now() + jittered(ASK_EVERY);
    while Instant::now() < due_at {
        sleep(CHECK_FILE_EVERY).await;
        if config_edited_at().await != edited_at {
            return sleep(jittered(ASK_AFTER_EDIT)).await;
        }
    }
}

/// slurm.conf is often on a network file system, so the check has a thread of its own.
async fn config_edited_at() -> Option<SystemTime> {
    let check = || gres_conf::folder()?.join("slurm.conf").metadata().ok()?.modified().ok();
    tokio::task::spawn_blocking(check).await.ok()?
}
