//! Xids, the driver's reports of faults: where one comes from, and what its code means.

mod catalog;

use std::sync::Arc;

use crate::pci::PciAddress;
pub use crate::xid::catalog::{Class, Impact, describe};

pub const NVLINK_ERROR: u32 = 74;
pub const FALLEN_OFF_THE_BUS: u32 = 79;
pub const RECOVERY_ACTION_CHANGED: u32 = 154;

/// The channel that reported a fault, with its own name for the device.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum XidOrigin {
    Event {
        uuid: Arc<str>,
    },
    GpuLog(PciAddress),
    /// Its codes are SXids.
    SwitchLog(PciAddress),
}

/// One or more reports of one code from one origin.
#[derive(Clone, Debug, PartialEq)]
pub struct XidReport {
    pub origin: XidOrigin,
    pub code: u32,
    pub count: u64,
    /// Whether the log called any of them fatal, where it has a word for that. For Xid 74,
    /// whether any had an error bit that may not be ignored.
    pub fatal: Option<bool>,
    /// The process on the GPU at the time, which need not be to blame.
    pub pid: Option<u32>,
    /// The kernel's own words for the last of them.
    pub line: Option<Arc<str>>,
}

impl XidReport {
    /// Whether the default settings would call it critical. Limits keep room for such reports.
    pub fn is_grave(&self) -> bool {
        let is_fatal = self.fatal == Some(true);
        if let XidOrigin::SwitchLog(_) = self.origin {
            return is_fatal;
        }
        match describe(self.code).impact {
            Impact::Critical => true,
            Impact::CriticalIfFatal => is_fatal,
            Impact::CriticalUnlessHarmless => self.fatal != Some(false),
            Impact::Nothing | Impact::Warning => self.code == RECOVERY_ACTION_CHANGED,
        }
    }

    /// Whether our table has its code. It has no SXids.
    pub fn is_catalogued(&self) -> bool {
        !matches!(self.origin, XidOrigin::SwitchLog(_))
            && describe(self.code).class != Class::Unknown
    }

    /// The code of the recovery action that a line of Xid 154 announces. An event does not tell.
    pub fn recovery_action(&self) -> Option<u32> {
        if self.code != RECOVERY_ACTION_CHANGED {
            return None;
        }
        // As in `GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)`.
        let (_, action) = self.line.as_ref()?.rsplit_once(" to 0x")?;
        u32::from_str_radix(action.split(' ').next()?, 16).ok()
    }
}
