//! The simulator's jobs, which are in no `/proc` and no scheduler. They pass for Slurm's.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use gpuwarden_config::Config;
use gpuwarden_model::allocation::{
    Allocation, AllocationSource, Allocations, Coverage, HeldDevice, JobDetails, Problem, label,
};
use gpuwarden_model::device::DeviceRef;
use gpuwarden_model::job::{JobId, Owner, SchedulerKind};
use gpuwarden_model::reaper::{JobReview, ReaperReply};
use gpuwarden_sampler::SimWorkload;

use crate::cgroup::CgroupsOnly;
use crate::diagnosis::Diagnosis;
use crate::scheduler::{
    JobNotice, JobQuery, LastCheck, ReapableJob, Reporter, ReviewedJob, Scheduler,
};
use crate::slurm;

struct SimulatedJob {
    workload: SimWorkload,
    id: &'static str,
    /// Of both the job and its user.
    name: &'static str,
    account: &'static str,
}

const JOBS: [SimulatedJob; 4] = [
    SimulatedJob {
        workload: SimWorkload::Training,
        id: "48211",
        name: "training",
        account: "language",
    },
    SimulatedJob {
        workload: SimWorkload::Bursty,
        id: "48230",
        name: "bursty",
        account: "robotics",
    },
    SimulatedJob {
        workload: SimWorkload::Notebook,
        id: "48102",
        name: "notebook",
        account: "vision",
    },
    SimulatedJob {
        workload: SimWorkload::Inference,
        id: "47950",
        name: "serving",
        account: "language",
    },
];

impl SimulatedJob {
    fn job_id(&self) -> JobId {
        JobId::new(SchedulerKind::Slurm, self.id)
    }

    fn allocation(&self) -> Arc<Allocation> {
        let details = JobDetails {
            name: label(self.name),
            user: label(self.name),
            account: label(self.account),
            nodes: Some(1),
            interactive: Some(self.workload == SimWorkload::Notebook),
            ..JobDetails::default()
        };
        let devices = self.workload.gpus().map(|index| DeviceRef::Index((index, None)));
        Arc::new(Allocation {
            job: self.job_id(),
            devices: devices.map(HeldDevice::whole).collect(),
            details: details.into(),
            ..Allocation::default()
        })
    }
}

/// The owner of one of the simulator's processes.
pub fn simulated_owner(pid: u32) -> Option<Owner> {
    let workload = SimWorkload::of_pid(pid)?;
    let job = JOBS.iter().find(|job| job.workload == workload)?;
    Some(Owner { job: job.job_id(), ..Owner::default() })
}

pub(crate) struct Simulated;

impl Scheduler for Simulated {
    fn source(&self) -> Option<AllocationSource> {
        None
    }

    /// Reports once, and without waiting.
    fn follow<'a>(&'a self, _: &'a Config, reporter: &'a mut Reporter) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            let jobs = JOBS.iter().map(SimulatedJob::allocation).collect();
            let coverage = Coverage::Complete;
            reporter.report(Allocations { coverage, jobs, ..Allocations::default() });
        })
    }

    fn check_allocations<'a>(&'a self, config: &'a Config) -> LocalBoxFuture<'a, Vec<Diagnosis>> {
        CgroupsOnly.check_allocations(config)
    }

    fn find_job<'a>(
        &'a self,
        query: JobQuery<'a>,
    ) -> LocalBoxFuture<'a, Result<Option<ReviewedJob>, Problem>> {
        let review = JobReview {
            details: (*query.request.details).clone(),
            running_for: Some(Duration::MAX),
            extend_command: slurm::extend_command(&query.request.job.id),
            ..JobReview::default()
        };
        Box::pin(async { Ok(Some(ReviewedJob { job: Box::new(DryRunJob), review })) })
    }
}

/// With the simulator the reaper always makes a dry run, in which it asks only for reviews.
struct DryRunJob;

fn refusal() -> ReaperReply {
    ReaperReply::Blocked("it is a simulated job".into())
}

impl ReapableJob for DryRunJob {
    fn notify<'a>(
        &'a self,
        _: JobNotice,
        _: &'a str,
    ) -> LocalBoxFuture<'a, Result<ReaperReply, Problem>> {
        Box::pin(async { Ok(refusal()) })
    }

    fn end<'a>(&'a self, _: &'a str, _: LastCheck<'a>) -> LocalBoxFuture<'a, ReaperReply> {
        Box::pin(async { refusal() })
    }
}
