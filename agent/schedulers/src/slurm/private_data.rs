//! Follows whether Slurm hides each user's jobs from the others.
//!
//! It asks apart from the tracker, so that a failure here casts no doubt on the allocations.

use std::time::{Duration, Instant, SystemTime};

use gpuwarden_model::allocation::Problem;
use tokio::time::sleep;

use super::{client, settings};
use crate::backoff::{Backoff, jittered, random_part_of};
use crate::scheduler::JobPrivacy;

/// At most. Each wait is drawn from its upper half.
const ASK_EVERY: Duration = Duration::from_mins(10);
const LONGEST_RETRY: Duration = Duration::from_mins(5);
const CHECK_FILE_EVERY: Duration = Duration::from_secs(5);

/// Leaves time for `scontrol reconfigure`, and spreads the requests of a fleet.
const ASK_AFTER_EDIT: Duration = Duration::from_secs(30);

/// Keeps asking for as long as the current runtime lasts. The controller's last answer holds while
/// it is down.
pub(super) fn follow() -> JobPrivacy {
    let privacy = JobPrivacy::unknown();
    tokio::spawn(keep_asking(privacy.clone()));
    privacy
}

/// Asks the controller once.
pub async fn hides_jobs() -> Result<bool, Problem> {
    Ok(client::settings().await?.hides_jobs)
}

async fn keep_asking(privacy: JobPrivacy) {
    let mut backoff = Backoff::default();
    sleep(random_part_of(Duration::from_secs(1))).await;
    loop {
        let edited_at = config_edited_at().await;
        match hides_jobs().await {
            Ok(hides_jobs) => {
                privacy.set_hides_jobs(hides_jobs);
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
            sleep(jittered(ASK_AFTER_EDIT)).await;
            return;
        }
    }
}

/// slurm.conf is often on a network file system, so the check has a thread of its own.
async fn config_edited_at() -> Option<SystemTime> {
    let check = || settings::config_folder()?.join("slurm.conf").metadata().ok()?.modified().ok();
    tokio::task::spawn_blocking(check).await.ok()?
}
