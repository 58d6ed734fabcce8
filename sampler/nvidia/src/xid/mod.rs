//! Gives NVIDIA's Xids their meaning in the sampler's terms.

pub(crate) mod catalog;

use gpuwarden_sampler::{ClassifiedXid, RecoveryRequest, XidCatalog, XidEffect, XidReport};

pub use self::catalog::describe;
use self::catalog::describe_sxid;
use crate::codes::recovery_request;

/// Describes the codes of NVIDIA's GPUs and NVSwitches.
pub const CATALOG: XidCatalog = XidCatalog { describe_xid: describe, describe_sxid };

/// Adds to a report what its code and its line in the log mean.
pub fn classify(report: XidReport) -> ClassifiedXid {
    let description =
        if report.is_of_switch() { describe_sxid(report.code) } else { describe(report.code) };
    let recovery_request = if description.effect == Some(XidEffect::RecoveryActionChanged) {
        report.line.as_deref().and_then(announced_request)
    } else {
        None
    };
    ClassifiedXid { report, description, recovery_request }
}

/// Reads a line such as `GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)`.
fn announced_request(line: &str) -> Option<RecoveryRequest> {
    let (_, action) = line.rsplit_once(" to 0x")?;
    let code = u32::from_str_radix(action.split(' ').next()?, 16).ok()?;
    Some(recovery_request(code))
}

#[cfg(test)]
mod tests {
    use gpuwarden_sampler::{PciAddress, XidOrigin};

    use super::*;

    fn address() -> PciAddress {
        PciAddress::parse("0000:1a:00").unwrap()
    }

    #[test]
    fn only_the_line_of_xid_154_announces_a_recovery_action() {
        let request = |code| {
            let mut report = XidReport::new(XidOrigin::GpuLog(address()), code);
            report.line = Some("changed from 0x0 (None) to 0x4 (Drain and Reset)".into());
            classify(report).recovery_request
        };
        assert_eq!(request(154), Some(RecoveryRequest::DrainAndReset));
        assert_eq!(request(48), None);
    }

    #[test]
    fn a_switchs_code_does_not_have_the_meaning_of_a_gpus() {
        let sxid = classify(XidReport::new(XidOrigin::SwitchLog(address()), 79));
        assert_eq!(sxid.description.effect, None);
        assert!(!sxid.is_grave());
    }
}
