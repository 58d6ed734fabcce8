//! The earlier runs of a job, by which `lint` and `defunct` judge the next.

use crate::ledger::Amounts;

pub const HISTORY_DAYS: u32 = 30;

/// What controllers add to a pod's name. Their random parts have no vowels.
pub const POD_SUFFIX: &str = "(-[0-9]+|-[bcdfghjklmnpqrstvwxz2456789]{5,10}){0,2}";

#[derive(Clone, Debug, PartialEq)]
pub enum RunQuery {
    Named { user: String, name: String },
    Pods { namespace: String, name: String },
}

#[derive(Clone, Debug, Default)]
pub struct PastRun {
    pub id: String,
    pub amounts: Amounts,
    /// Each as its kind and its MIG profile.
    pub findings: Vec<(String, Option<String>)>,
}
