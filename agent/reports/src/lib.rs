//! Reports and audits, from the ledger's rows or from Prometheus.

pub mod audit;
pub mod fleet;
pub mod ledger_log;
pub mod remote;
pub mod report;
mod time_range;

pub use self::time_range::TimeRange;
