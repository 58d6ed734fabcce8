//! The anomalies of ownership: `leaked_process`, `unallocated_use` and `cross_team_sharing`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuwarden_config::HealthSettings;
use gpuwarden_model::allocation::Coverage;
use gpuwarden_model::job::{JobId, UNTAGGED};

use super::claims::Placements;
use super::tenancy::{Hold, Tenancy};
use crate::health::AnomalyKind;

/// Why a process should not be where it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stray {
    Leaked,
    Unallocated,
}

/// The outer `None` means that the scheduler cannot tell just now.
fn stray(job: &JobId, hold: &Hold, placements: &Placements) -> Option<Option<Stray>> {
    let allocations = &placements.allocations;
    if hold.allocated || job.tells_nothing() || allocations.coverage == Coverage::Processes {
        Some(None)
    } else if placements.of(job).is_some() {
        (!placements.unplaced.contains(job)).then_some(Some(Stray::Unallocated))
    } else if allocations.source?.lists(job.scheduler) {
        (allocations.coverage == Coverage::Complete && !allocations.lags)
            .then(|| (hold.memory_bytes != Some(0)).then_some(Stray::Leaked))
    } else {
        allocations.problem.is_none().then_some(Some(Stray::Unallocated))
    }
}

/// Adds what has lasted long enough on one GPU or instance to `found`, by kind.
pub(super) fn examine<'a>(
    now: Duration,
    tenancy: &mut Tenancy,
    placements: &Placements,
    team: impl Fn(&JobId) -> &'a str,
    rules: &HealthSettings,
    found: &mut BTreeMap<AnomalyKind, String>,
) {
    let (mut teams, elapsed) =
        (BTreeSet::new(), now.saturating_sub(std::mem::replace(&mut tenancy.examined_at, now)));
    for (job, hold) in &mut tenancy.holds {
        let Some(pid) = hold.pids.first().copied().filter(|_| tenancy.listed_at.is_some()) else {
            hold.stray = None;
            continue;
        };
        teams.extend(Some(team(job)).filter(|&team| team != UNTAGGED));
        let has_lasted = |&(kind, since): &(Stray, Duration)| {
            now >= since
                + if kind == Stray::Leaked { rules.leaked_after } else { rules.misuse_after }
        };
        hold.stray = match stray(job, hold, placements) {
            Some(verdict) => verdict
                .map(|kind| hold.stray.filter(|&(own, _)| own == kind).unwrap_or((kind, now))),
            None if placements.of(job).is_some() => {
                hold.stray.filter(|own| own.0 != Stray::Leaked && has_lasted(own))
            }
            // Doubt, as when any job starts, stops its time.
            None => hold.stray.map(|own| {
                (
                    own.0,
                    own.1
                        + if has_lasted(&(own.0, own.1 + elapsed)) {
                            Duration::ZERO
                        } else {
                            elapsed
                        },
                )
            }),
        };
        match hold.stray.filter(has_lasted) {
            Some((Stray::Leaked, _)) => {
                found.insert(
                    AnomalyKind::LeakedProcess,
                    format!("process {pid} still holds memory, although {job} has ended"),
                );
            }
            Some((Stray::Unallocated, _)) => {
                found.insert(
                    AnomalyKind::UnallocatedUse,
                    format!("process {pid} of {job} uses a GPU that it was not given"),
                );
            }
            _ => {}
        }
    }
    let since = &mut tenancy.shared_by_teams_since;
    *since = (teams.len() > 1).then(|| since.unwrap_or(now));
    if since.is_some_and(|since| now >= since + rules.misuse_after) {
        let teams = Vec::from_iter(teams).join(", ");
        found.insert(
            AnomalyKind::CrossTeamSharing,
            format!("these teams have processes on it, with no MIG between them: {teams}"),
        );
    }
}
