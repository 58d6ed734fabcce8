//! The anomalies of ownership: `leaked_process`, `unallocated_use` and `cross_team_sharing`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuwarden_config::HealthSettings;
use gpuwarden_model::allocation::Coverage;
use gpuwarden_model::gpu_key::GpuKey;
use gpuwarden_model::job::{JobId, UNTAGGED};

use super::claims::Placements;
use super::occupancy::{GpuOccupancy, JobOnGpu, Misuse, MisuseKind};
use crate::health::AnomalyKind;

/// Whether a job's processes belong on the GPU where they are.
enum Assessment {
    Allowed,
    Misuse(MisuseKind),
    /// The scheduler cannot tell just now.
    Undecided,
}

fn assess(id: &JobId, job: &JobOnGpu, gpu: &GpuKey, placements: &Placements) -> Assessment {
    let allocations = &placements.allocations;
    if job.allocated || id.is_unattributed() || allocations.coverage == Coverage::Processes {
        return Assessment::Allowed;
    }
    if placements.allocation_of(id).is_some() {
        if placements.unplaced.contains(id) || placements.is_doubtful(gpu) {
            return Assessment::Undecided;
        }
        return Assessment::Misuse(MisuseKind::Unallocated);
    }

    let Some(source) = allocations.source else { return Assessment::Undecided };
    if !source.lists(id.scheduler) {
        if allocations.problem.is_some() {
            return Assessment::Undecided;
        }
        return Assessment::Misuse(MisuseKind::Unallocated);
    }

    // The job's scheduler does not list it, so it has ended, unless the list is incomplete.
    if allocations.coverage != Coverage::Complete || allocations.lags {
        Assessment::Undecided
    } else if job.memory_bytes == Some(0) {
        Assessment::Allowed
    } else {
        Assessment::Misuse(MisuseKind::Leaked)
    }
}

fn has_lasted(misuse: Misuse, now: Duration, settings: &HealthSettings) -> bool {
    let limit = match misuse.kind {
        MisuseKind::Leaked => settings.leaked_after,
        MisuseKind::Unallocated => settings.misuse_after,
    };
    now >= misuse.since + limit
}

/// Adds evidence of the processes that have been out of place on one GPU for long enough.
pub(super) fn find_processes(
    now: Duration,
    gpu: &GpuKey,
    occupancy: &mut GpuOccupancy,
    placements: &Placements,
    settings: &HealthSettings,
    evidence: &mut BTreeMap<AnomalyKind, String>,
) {
    let elapsed = now.saturating_sub(occupancy.misuse_checked_at);
    occupancy.misuse_checked_at = now;
    let has_lasted = |misuse| has_lasted(misuse, now, settings);

    for (id, job) in &mut occupancy.jobs {
        if job.pids.is_empty() || occupancy.listed_at.is_none() {
            job.misuse = None;
            continue;
        }
        job.misuse = match assess(id, job, gpu, placements) {
            Assessment::Allowed => None,
            Assessment::Misuse(kind) => {
                let ongoing = job.misuse.filter(|misuse| misuse.kind == kind);
                Some(ongoing.unwrap_or(Misuse { kind, since: now }))
            }
            // The job is running, so it has leaked nothing. What was already reported stands.
            Assessment::Undecided if placements.allocation_of(id).is_some() => {
                job.misuse.filter(|&misuse| misuse.kind != MisuseKind::Leaked && has_lasted(misuse))
            }
            // Time in which the scheduler cannot tell, as whenever a job starts, does not count.
            Assessment::Undecided => job.misuse.map(|misuse| {
                let paused = Misuse { since: misuse.since + elapsed, ..misuse };
                if has_lasted(paused) { misuse } else { paused }
            }),
        };

        let Some(misuse) = job.misuse.filter(|&misuse| has_lasted(misuse)) else { continue };
        let pid = job.pids[0];
        match misuse.kind {
            MisuseKind::Leaked => evidence.insert(
                AnomalyKind::LeakedProcess,
                format!("process {pid} still holds memory, although {id} has ended"),
            ),
            MisuseKind::Unallocated => evidence.insert(
                AnomalyKind::UnallocatedUse,
                format!("process {pid} of {id} uses a GPU that it was not given"),
            ),
        };
    }
}

/// Adds evidence if several teams have had processes on one GPU for long enough, unless the
/// scheduler has given each of them its part.
pub(super) fn find_sharing<'a>(
    now: Duration,
    occupancy: &mut GpuOccupancy,
    team_of: impl Fn(&JobId) -> &'a str,
    settings: &HealthSettings,
    evidence: &mut BTreeMap<AnomalyKind, String>,
) {
    let with_processes = occupancy.jobs.iter().filter(|(_, job)| !job.pids.is_empty());
    let is_intended = with_processes.clone().all(|(_, job)| job.holds_a_part());
    let teams: BTreeSet<&str> =
        with_processes.map(|(id, _)| team_of(id)).filter(|&team| team != UNTAGGED).collect();
    if teams.len() < 2 || is_intended || occupancy.listed_at.is_none() {
        occupancy.shared_by_teams_since = None;
        return;
    }

    let since = *occupancy.shared_by_teams_since.get_or_insert(now);
    if now >= since + settings.misuse_after {
        let teams = Vec::from_iter(teams).join(", ");
        evidence.insert(
            AnomalyKind::CrossTeamSharing,
            format!("these teams have processes on it, with no MIG between them: {teams}"),
        );
    }
}
