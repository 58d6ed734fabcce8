//! Whose a process is, by its cgroup. This works under every scheduler, and without one.
//!
//! Identity comes from cgroups and allocations, which a process cannot choose. It never comes from
//! the process's environment.

mod batch;
mod caller;
mod containers;
pub(crate) mod names;
mod parse;
mod placement;
mod proc_file;
mod resolver;
pub(crate) mod tree;

use futures_util::future::LocalBoxFuture;
use gpuwarden_config::Config;
use gpuwarden_model::allocation::{AllocationSource, Allocations};

pub(crate) use self::batch::slurm_job_id;
pub use self::caller::{Caller, CallerLocation};
pub(crate) use self::containers::pod_uid;
pub use self::resolver::Resolver;
use crate::diagnosis::Diagnosis;
use crate::scheduler::{Reporter, Scheduler};

/// Stands in where there is no scheduler to ask, so that jobs are known only by their processes.
pub(crate) struct CgroupsOnly;

impl Scheduler for CgroupsOnly {
    fn source(&self) -> Option<AllocationSource> {
        None
    }

    /// Returns at once, so that a scheduler that starts later is detected.
    fn follow<'a>(&'a self, _: &'a Config, reporter: &'a mut Reporter) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move { reporter.report(Allocations::default()) })
    }

    fn check_allocations<'a>(&'a self, _: &'a Config) -> LocalBoxFuture<'a, Vec<Diagnosis>> {
        let text = "no scheduler is queried, so jobs are identified by their processes";
        Box::pin(async move { vec![Diagnosis::Fine(text.into())] })
    }
}
