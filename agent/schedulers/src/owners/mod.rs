//! Whose work is on each GPU: by its processes' cgroups, and by the scheduler's allocations.
//!
//! Identity comes from these two, which a process cannot choose, and never from its environment.

mod backoff;
mod caller;
mod cgroup;
mod folder;
pub mod kubernetes;
mod resolver;
mod schedulers;
mod simulated;
pub mod slurm;
mod users;

pub use self::backoff::{Backoff, jittered};
pub use self::caller::{Caller, Standpoint};
pub use self::resolver::Resolver;
pub use self::schedulers::{Diagnosis, examine, follow, scheduler};
pub use self::simulated::simulated_owner;
pub use self::users::{STATUS as USERS_STATUS, user_name};
