//! The simulator's jobs, which are in no `/proc` and no scheduler.

use gpuwarden_model::allocation::{Allocation, Allocations, Coverage, JobDetails, label};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, Owner, SchedulerKind};
use gpuwarden_sampler::SimWorkload::{self, *};

/// With their ids, their names and their accounts.
const JOBS: [(SimWorkload, &str, &str, &str); 4] = [
    (Training, "48211", "training", "language"),
    (Bursty, "48230", "bursty", "robotics"),
    (Notebook, "48102", "notebook", "vision"),
    (Inference, "47950", "serving", "language"),
];

pub fn simulated_owner(pid: u32) -> Option<Owner> {
    let (_, id, ..) = JOBS.iter().find(|job| Some(job.0) == SimWorkload::of_pid(pid))?;
    Some(Owner { job: JobId::new(SchedulerKind::Slurm, id), ..Owner::default() })
}

pub(super) fn allocations() -> Allocations {
    let allocation = |(workload, id, name, account): (SimWorkload, _, _, _)| {
        let details = JobDetails {
            name: label(name),
            user: label(name),
            account: label(account),
            nodes: Some(1),
            interactive: Some(workload == Notebook),
            ..JobDetails::default()
        };
        Allocation {
            job: JobId::new(SchedulerKind::Slurm, id),
            aliases: Vec::new(),
            devices: Some(workload.gpus().map(|index| DeviceRef::Index((index, None))).collect()),
            details: details.into(),
        }
        .into()
    };
    Allocations {
        coverage: Coverage::Complete,
        jobs: JOBS.map(allocation).into(),
        ..Allocations::default()
    }
}
