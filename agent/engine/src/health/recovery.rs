//! How severe the driver's request for a recovery action is.

use gpuwarden_sampler::RecoveryRequest;

use super::verdict::Severity::{self, Critical, Warning};

/// The severity of the request, and the evidence. `None` if the driver asks for nothing.
pub fn judge_recovery_request(request: RecoveryRequest) -> Option<(Severity, String)> {
    let (severity, action) = match request {
        RecoveryRequest::Nothing => return None,
        RecoveryRequest::ResetGpu => (Critical, "a reset of the GPU"),
        RecoveryRequest::RebootNode | RecoveryRequest::RebootSystem => (Critical, "a reboot"),
        RecoveryRequest::DrainPeerTraffic => (Warning, "a drain of peer traffic"),
        RecoveryRequest::DrainAndReset => (Critical, "a drain and a reset"),
        RecoveryRequest::RecoverMemoryDomain => (Warning, "a recovery of the IMEX domain"),
        RecoveryRequest::ResetBus => (Critical, "a reset of the bus"),
        RecoveryRequest::Other(_) => (Warning, "an action that this release does not know"),
    };
    Some((severity, format!("the driver asks for {action} (code {})", request.value())))
}
