//! Reads the logs that nodes write with `state.ledger_log`, as log collectors have stored them.

mod downtime;
mod line;
mod merge;
mod row;

pub use self::merge::{LedgerLogError, merge};
