//! What a job may ask for, and which jobs the operator exempts.

use std::time::Duration;

use gpuwarden_config::{Config, ExemptSettings};
use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::reaper::{LIMIT_ANNOTATION, LIMIT_COMMENT};

use crate::JobTotals;

/// A job may shorten its limit, but not so far that any pause would do.
const SHORTEST: Duration = Duration::from_mins(1);

/// As its owner wrote it.
pub(super) fn asked(details: &JobDetails) -> Option<&str> {
    let in_comment = || {
        let (_, rest) = details.comment.as_ref()?.split_once(LIMIT_COMMENT)?;
        rest.split([' ', ',', ';', '"', '\'']).next()
    };
    details.annotations.get(LIMIT_ANNOTATION).map(String::as_str).or_else(in_comment)
}

pub(super) fn longest(config: &Config) -> Duration {
    config.reaper.max_idle_after.max(config.idle.after)
}

/// Whoever wrote something that is no duration wanted more time, and gets the most.
pub(super) fn chosen_limit(details: &JobDetails, config: &Config) -> Option<Duration> {
    let limit = humantime::parse_duration(asked(details)?).ok().filter(|own| !own.is_zero());
    Some(limit.unwrap_or(Duration::MAX).clamp(SHORTEST.min(config.idle.after), longest(config)))
}

/// The list that names it.
pub(super) fn exemption(
    bill: &JobTotals,
    details: &JobDetails,
    exempt: &ExemptSettings,
) -> Option<&'static str> {
    let lists = [
        ("users", &exempt.users, details.user.as_deref().or(bill.user.as_deref())),
        ("teams", &exempt.teams, Some(&*bill.team)),
        ("partitions", &exempt.partitions, details.partition.as_deref()),
        ("qos", &exempt.qos, details.qos.as_deref()),
        ("namespaces", &exempt.namespaces, details.namespace.as_deref()),
    ];
    // Slurm keeps accounts and QOS in lower case, however they were written.
    let is_listed =
        |list: &[String], name: &str| list.iter().any(|own| own.eq_ignore_ascii_case(name));
    lists
        .into_iter()
        .find(|(_, list, name)| name.is_some_and(|name| is_listed(list, name)))
        .map(|own| own.0)
}
