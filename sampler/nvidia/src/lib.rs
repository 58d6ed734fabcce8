//! NVIDIA's GPUs for the sampler.
//!
//! [`NvmlConnector`] and [`DcgmConnector`] reach live GPUs. A [`Trace`] yields the same samples from
//! a recorded `nvidia-smi` log. All of the project's unsafe code is in the two library bindings.

#![warn(missing_docs)]

mod codes;
#[allow(unsafe_code)]
mod dcgm;
mod loader;
mod mig_profiles;
#[allow(unsafe_code)]
mod nvml;
mod trace;

pub use codes::recovery_request;
pub use dcgm::DcgmConnector;
pub use nvml::{NvmlConnector, is_in_nvml};
pub use trace::{Trace, TraceError, TraceRow, TraceWarning};
