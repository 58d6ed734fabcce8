//! Divides what one GPU or MIG instance has used in a step among the jobs on it.

use std::time::Duration;

use gpuwarden_model::job::JobId;

use super::occupancy::{GpuOccupancy, JobOnGpu};
use crate::activity::Activity;
use crate::ledger::GpuUsage;

/// The share of the GPU's time that each job pays for, in the order of `occupancy.jobs`.
///
/// A holder pays for what it was given, whoever else is there. Only where a scheduler has given out
/// more than the whole GPU are the shares scaled down to fit. Jobs that were given nothing divide
/// the rest equally.
pub(super) fn billed_shares(occupancy: &GpuOccupancy) -> Vec<f64> {
    let running = || occupancy.jobs.values().filter(|job| !job.is_held_up);
    let given: f64 = running().filter(|job| job.allocated).map(|job| job.share).sum();
    let guests = running().filter(|job| !job.allocated).count();

    let share_of = |job: &JobOnGpu| {
        if job.is_held_up {
            0.0
        } else if job.allocated {
            job.share / given.max(1.0)
        } else {
            (1.0 - given).max(0.0) / guests as f64
        }
    };
    occupancy.jobs.values().map(share_of).collect()
}

/// The share of the GPU's work that each job did. A job that pays for no time is given none.
fn work_shares(usage: &GpuUsage, occupancy: &GpuOccupancy, shares: &[f64]) -> Vec<f64> {
    if usage.active == 0.0 {
        return shares.to_vec();
    }
    let load_of = |(job, &share): (&JobOnGpu, &f64)| if share > 0.0 { job.load } else { 0.0 };
    let loads: Vec<f64> = occupancy.jobs.values().zip(shares).map(load_of).collect();
    let weights = if loads.iter().any(|&load| load > 0.0) { &loads } else { shares };

    let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    weights.iter().map(|weight| weight / total).collect()
}

/// Time follows `shares`. Busy time and energy follow the jobs' utilization where that is known.
pub(super) fn divide_among_jobs(
    usage: GpuUsage,
    occupancy: &mut GpuOccupancy,
    shares: &[f64],
    idle_after: Duration,
    mut charge: impl FnMut(&JobId, &JobOnGpu, GpuUsage),
) {
    let work_shares = work_shares(&usage, occupancy, shares);
    let activities: Vec<_> =
        occupancy.jobs.values().map(|job| occupancy.activity_on_active_gpu(job)).collect();

    for (index, (id, job)) in occupancy.jobs.iter_mut().enumerate() {
        let work = usage.times(work_shares[index]);
        let mut of_job =
            GpuUsage { busy: work.busy, joules: work.joules, ..usage.times(shares[index]) };
        // A time slice may use what its neighbours leave, but no more than all of itself is busy.
        if shares[index] < 1.0 {
            of_job.busy = of_job.busy.map(|busy| busy.min(of_job.held()));
        }

        match activities[index] {
            Activity::Active => {}
            Activity::Inactive => {
                of_job.inactive += of_job.active;
                of_job.active = 0.0;
            }
            Activity::Unknown => {
                of_job.unknown += of_job.active;
                of_job.active = 0.0;
            }
        }
        of_job.idle = job.idle_credit.add(of_job.inactive, job.inactive_for, idle_after);
        charge(id, job, of_job);
    }
}
