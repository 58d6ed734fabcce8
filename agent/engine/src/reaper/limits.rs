//! The idle limit that a job may ask for, and the jobs that the operator exempts.

use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::reaper::{LIMIT_ANNOTATION, LIMIT_COMMENT};

use crate::jobs::JobTotals;

/// A job may shorten its limit, but not so far that any pause would end it.
const SHORTEST_LIMIT: Duration = Duration::from_mins(1);

/// The limit as the job's owner wrote it. In a comment the last one counts, since each is appended.
pub(super) fn requested_limit(details: &JobDetails) -> Option<&str> {
    if let Some(annotation) = details.annotations.get(LIMIT_ANNOTATION) {
        return Some(annotation);
    }
    let (_, rest) = details.comment.as_ref()?.rsplit_once(LIMIT_COMMENT)?;
    rest.split([' ', ',', ';', '"', '\'']).next()
}

pub(super) fn longest_limit(config: &Config) -> Duration {
    config.reaper.max_idle_after.max(config.idle.after)
}

/// The requested limit, as far as it is allowed. An invalid value or zero gets the longest limit,
/// because whoever wrote it wanted more time.
pub(super) fn chosen_limit(details: &JobDetails, config: &Config) -> Option<Duration> {
    let requested = match humantime::parse_duration(requested_limit(details)?) {
        Ok(Duration::ZERO) | Err(_) => Duration::MAX,
        Ok(limit) => limit,
    };
    Some(requested.clamp(SHORTEST_LIMIT.min(config.idle.after), longest_limit(config)))
}

/// The name of the list under `reaper.exempt` that covers the job.
pub(super) fn exemption(
    totals: &JobTotals,
    details: &JobDetails,
    config: &Config,
) -> Option<&'static str> {
    let exempt = &config.reaper.exempt;
    // A pod's maker chooses its user.
    let is_pod = details.namespace.is_some();
    let user = details.user.as_deref().or(totals.user.as_deref()).filter(|_| !is_pod);
    let lists = [
        ("users", &exempt.users, user),
        ("teams", &exempt.teams, Some(config.owners.teams.trusted(user, details))),
        ("partitions", &exempt.partitions, details.partition.as_deref()),
        ("qos", &exempt.qos, details.qos.as_deref()),
        ("namespaces", &exempt.namespaces, details.namespace.as_deref()),
    ];
    for (list_name, list, value) in lists {
        // Slurm keeps accounts and QOS in lower case, however they were written.
        if value.is_some_and(|value| list.iter().any(|listed| listed.eq_ignore_ascii_case(value))) {
            return Some(list_name);
        }
    }
    None
}
