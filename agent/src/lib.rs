//! The gpuwarden agent. Its interface is the command line, the settings, the routes and the
//! metrics, as `docs/` describes them; `docs/design.md` is the map of this crate.

mod cli;
mod config;
mod engine;
mod export;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod live;
mod owners;
mod replay;

pub use cli::run;
