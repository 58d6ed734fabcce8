//! The agent's Prometheus metrics. `catalogue` lists them, and `exposition` writes them out.

mod catalogue;
mod exposition;

pub(crate) use self::exposition::compress;
pub use self::exposition::{ExpositionFormat, scrape};
