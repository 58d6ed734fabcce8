//! The gpuwarden agent. Its interface is the command line, the settings, the routes and the
//! metrics, as `docs/` describes them; `docs/design.md` is the map of this crate.

mod checkpoint;
mod cli;
mod daemon;
mod dcgm_exporter;
mod defunct;
mod doctor;
mod export;
mod kernel_log;
mod pci;
mod recording;
mod replay;
mod samplers;
mod stderr;
mod top;

pub use cli::run;
pub use export::{BuildInfo, ExpositionFormat, PublishedSnapshot};
