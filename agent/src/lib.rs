//! The gpuwarden agent. Its interface is the command line, the settings, the routes and the
//! metrics, as `docs/` describes them; `docs/design.md` is the map of this crate.

mod checkpoint;
mod cli;
mod daemon;
mod dcgm_exporter;
mod defunct;
mod doctor;
mod http;
mod kernel_log;
mod metrics;
mod pci;
mod process_stats;
mod published;
mod recording;
mod replay;
mod samplers;
mod status;
mod stderr;
mod top;

pub use cli::run;
pub use metrics::{ExpositionFormat, scrape};
pub use published::{BuildInfo, PublishedSnapshot};
