//! The one thread that makes the calls which lock the whole driver: the lists of processes and
//! their utilization.
//!
//! Such a call waits for every call under way on any GPU, and holds up every later one, the jobs'
//! too. So it is made seldom, and never while a GPU is taking its turn or a call is stuck.

mod gpu_lists;
mod handle;
mod queue;
mod rate_limit;
mod subscription;
mod thread;

pub(crate) use handle::Lister;
pub(crate) use subscription::Subscription;
pub(crate) use thread::run;

#[cfg(test)]
mod tests;
