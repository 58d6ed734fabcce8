//! Watches how each job uses its GPUs, and says what its owner could change.

mod gpu_profile;
mod job_profile;
mod job_view;
mod rules;

pub(crate) use self::job_profile::JobProfile;
pub(crate) use self::job_view::{GpuView, JobView};
