//! Reports and audits, from the ledger's rows or from Prometheus.

pub mod fleet;
pub mod remote;
pub mod report;
