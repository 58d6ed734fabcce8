//! GPUs in, samples out.
//!
//! A [`Sampler`] runs one thread per GPU, and each thread fills a [`Feed`] of fixed-size
//! [`Sample`]s. A [`Trace`] yields the same samples from a recorded `nvidia-smi` log.

#![warn(missing_docs)]

mod clock;
mod discovery;
mod feed;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod poller;
mod sample;
mod signal;
mod source;
mod throttle;
mod worker;

pub use clock::Clock;
pub use discovery::{Notice, Sampler};
pub use feed::Feed;
pub use sample::{GpuInfo, Process, ProcessList, Readings, Sample, Unknown};
pub use signal::Signal;
pub use source::Source;
pub use source::sim::SimWorkload;
pub use source::trace::{Trace, TraceError, TraceRow, TraceWarning};
pub use throttle::ThrottleReason;
