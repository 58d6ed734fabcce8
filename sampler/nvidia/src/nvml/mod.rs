//! Reads GPUs through NVML.
//!
//! nvml-wrapper loads the library, identifies GPUs and makes the slow reads. The raw bindings make
//! the calls that come every second or faster, and those that the wrapper lacks or cannot serve. It
//! allocates for field values, process lists and profiling, and whenever a symbol is missing. It
//! cannot name an NVLink in a field, has no fallback to older entry points, and drops codes and bits
//! that are newer than itself.

mod dcgm_fields;
mod device;
mod driver;
mod events;
mod fields;
mod gpm;
mod handle;
mod health;
mod identity;
mod library;
mod links;
mod mig;
mod processes;
mod queries;
mod state;
mod version;

pub use dcgm_fields::is_in_nvml;
pub use driver::NvmlConnector;
