//! A stand-in for `libnvidia-ml.so.1` and `libdcgm.so`, with their symbols, their types and their
//! quirks.
//!
//! The library answers from a [`Node`] in a file called `state` beside it. A test maps the same
//! file and changes it while the program under test runs. Every NVML call is counted there.

#![allow(unsafe_code, non_snake_case)]

mod cell;
mod clock;
pub mod code;
mod cost;
mod dcgm;
mod gpu;
mod host;
mod instance;
mod node;
mod nvml;
mod populate;
mod process;
mod profile;
mod reading;

pub use cell::SharedU64;
pub use gpu::{FakeGpu, MIB};
pub use instance::{FakeMigDevice, ProfilingCounters};
pub use node::{CallCostCounters, FakeDriverState, STATE_FILE};
pub use process::ProcessKind;
pub use profile::GpuModel;
pub use reading::FakeReading;
