//! Cuts what jobs and GPUs use into rows of the ledger, by the hour.

mod closed_rows;
mod gpu_usage;
mod idle_credit;
mod row_writer;

pub(crate) use self::closed_rows::Ledger;
pub use self::gpu_usage::{GpuCost, GpuTime, GpuUsage};
pub(crate) use self::idle_credit::IdleCredit;
pub(crate) use self::row_writer::{RowWriter, UsageDelta};
