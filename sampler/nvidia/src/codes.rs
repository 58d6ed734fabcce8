//! Translates the codes and names that NVML and DCGM share into the sampler's terms.

use gpuwarden_sampler::{
    FabricCondition, RecoveryRequest, ThrottleReason, ThrottleReasonSet, Unknown,
};
use nvml_wrapper_sys::bindings as sys;

/// A code that has come as a number. A cast alone would turn a negative number into zero, which
/// means that all is well.
pub(crate) fn checked(value: f64) -> Result<u32, Unknown> {
    u32::try_from(value as i64).map_err(|_| Unknown::OutOfRange)
}

/// The meaning of the driver's code for a recovery action, which Xid 154 also prints.
pub fn recovery_request(code: u32) -> RecoveryRequest {
    match code {
        0 => RecoveryRequest::Nothing,
        1 => RecoveryRequest::ResetGpu,
        2 => RecoveryRequest::RebootNode,
        3 => RecoveryRequest::DrainPeerTraffic,
        4 => RecoveryRequest::DrainAndReset,
        5 => RecoveryRequest::RecoverMemoryDomain,
        6 => RecoveryRequest::ResetBus,
        7 => RecoveryRequest::RebootSystem,
        newer => RecoveryRequest::Other(newer),
    }
}

/// The meaning of the fabric's health summary. `None` if the driver has no summary.
pub(crate) fn fabric_condition(summary: u32) -> Option<FabricCondition> {
    match summary {
        0 => None,
        1 => Some(FabricCondition::Healthy),
        2 => Some(FabricCondition::Unhealthy),
        3 => Some(FabricCondition::Limited),
        newer => Some(FabricCondition::Other(newer)),
    }
}

/// The driver's mask is taken whole, because dcgm-exporter's users expect its other bits too.
pub(crate) fn throttle_reasons(mask: u32) -> ThrottleReasonSet {
    const {
        assert!(ThrottleReason::PowerCap as u32 == sys::nvmlClocksEventReasonSwPowerCap);
        assert!(ThrottleReason::HwSlowdown as u32 == sys::nvmlClocksThrottleReasonHwSlowdown);
        assert!(ThrottleReason::SyncBoost as u32 == sys::nvmlClocksEventReasonSyncBoost);
        assert!(ThrottleReason::SwThermal as u32 == sys::nvmlClocksEventReasonSwThermalSlowdown);
        assert!(ThrottleReason::HwThermal as u32 == sys::nvmlClocksThrottleReasonHwThermalSlowdown);
        assert!(
            ThrottleReason::PowerBrake as u32 == sys::nvmlClocksThrottleReasonHwPowerBrakeSlowdown
        );
    }
    ThrottleReasonSet::from_value(mask.into())
}

/// Whether a virtualization mode is that of a vGPU, or of a GPU that is divided into them.
pub(crate) fn is_vgpu(mode: u32) -> bool {
    matches!(
        mode,
        sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_VGPU
            | sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_HOST_VGPU
    )
}

/// The GPU instance's profile in a name such as `NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb`.
pub(crate) fn mig_profile(name: &str) -> Option<String> {
    let word = name.rsplit(' ').next().filter(|word| word.contains("g."))?;
    Some(word.split_once("c.").map_or(word, |(_, profile)| profile).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exported_numbers_are_the_drivers_codes() {
        for code in 1..20 {
            assert_eq!(recovery_request(code).value(), f64::from(code));
            assert_eq!(fabric_condition(code).unwrap().value(), f64::from(code));
        }
    }
}
