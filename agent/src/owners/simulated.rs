//! The owners of the simulator's processes, which are in no `/proc`.

use gpuwarden_sampler::SimWorkload;

use super::{JobId, Owner, Scheduler};

pub(crate) fn simulated_owner(pid: u32) -> Option<Owner> {
    let (scheduler, id, user) = match SimWorkload::of_pid(pid)? {
        SimWorkload::Training => (Scheduler::Slurm, "48211", "training"),
        SimWorkload::Bursty => (Scheduler::Slurm, "48230", "bursty"),
        SimWorkload::Notebook => (Scheduler::Slurm, "48102", "notebook"),
        _ => (Scheduler::Systemd, "inference.service", "serving"),
    };
    Some(Owner { job: JobId::new(scheduler, id), user: Some(user.into()), ..Owner::default() })
}
