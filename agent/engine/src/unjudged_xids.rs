//! The Xids that cannot be judged yet.

use gpuwarden_sampler::ClassifiedXid;

use crate::health::{Anomaly, Timer};

#[derive(Default)]
pub(crate) struct UnjudgedXids {
    /// After a reboot the remembered addresses may be those of other GPUs, so the log's reports
    /// wait here until discovery is over. `None` at any other time.
    pub(crate) until_discovery: Option<HeldXids>,
    pub(crate) incomplete: Vec<IncompleteXid>,
    pub(crate) earlier: Vec<EarlierXid>,
}

#[derive(Default)]
pub(crate) struct HeldXids {
    pub(crate) xids: Vec<ClassifiedXid>,
    pub(crate) waited: Timer,
}

/// A report that does not say enough, and waits for a line of the log or for a reading.
pub(crate) struct IncompleteXid {
    pub(crate) uuid: String,
    pub(crate) xid: ClassifiedXid,
    pub(crate) missing: MissingDetail,
    pub(crate) waited: Timer,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MissingDetail {
    /// Only the kernel's line shows whether the fault was harmless.
    WhetherHarmless,
    /// The driver asks for a recovery action, and has not said which.
    RecoveryRequest,
}

/// A critical Xid from before the agent's first start, whose GPU is watched for a while.
pub(crate) struct EarlierXid {
    pub(crate) xid: ClassifiedXid,
    pub(crate) anomaly: Anomaly,
    pub(crate) waited: Timer,
    pub(crate) has_warned: bool,
}
