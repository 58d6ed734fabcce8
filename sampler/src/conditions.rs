//! The signals whose value stands for one of a few conditions.
//!
//! The numbers are exported and recorded, so they never change. A vendor's crate maps its own codes
//! to these enums, and records their `value`.

/// What the driver asks the operator to do. This is the meaning of
/// [`Signal::RecoveryAction`](crate::Signal::RecoveryAction).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryRequest {
    /// Nothing needs to be done.
    Nothing,
    /// Reset the GPU.
    ResetGpu,
    /// Reboot the node.
    RebootNode,
    /// Stop the traffic between this GPU and its peers.
    DrainPeerTraffic,
    /// Let the GPU's work end, and then reset it.
    DrainAndReset,
    /// Recover the group of nodes that share GPU memory.
    RecoverMemoryDomain,
    /// Reset the bus that the GPU is on.
    ResetBus,
    /// Reboot the whole system that the node is part of.
    RebootSystem,
    /// A request that is newer than this program, with a number above those of the others.
    Other(u32),
}

impl RecoveryRequest {
    /// The request that a reading stands for.
    pub fn from_value(value: f64) -> Self {
        match value as u32 {
            0 => Self::Nothing,
            1 => Self::ResetGpu,
            2 => Self::RebootNode,
            3 => Self::DrainPeerTraffic,
            4 => Self::DrainAndReset,
            5 => Self::RecoverMemoryDomain,
            6 => Self::ResetBus,
            7 => Self::RebootSystem,
            number => Self::Other(number),
        }
    }

    /// The reading that stands for this request.
    pub fn value(self) -> f64 {
        match self {
            Self::Nothing => 0.0,
            Self::ResetGpu => 1.0,
            Self::RebootNode => 2.0,
            Self::DrainPeerTraffic => 3.0,
            Self::DrainAndReset => 4.0,
            Self::RecoverMemoryDomain => 5.0,
            Self::ResetBus => 6.0,
            Self::RebootSystem => 7.0,
            Self::Other(number) => number.into(),
        }
    }
}

/// How well the fabric between GPUs works. This is the meaning of
/// [`Signal::FabricHealth`](crate::Signal::FabricHealth).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FabricCondition {
    /// It works fully.
    Healthy,
    /// It does not work.
    Unhealthy,
    /// It works with less bandwidth than it should have.
    Limited,
    /// A condition that is newer than this program, with a number above those of the others.
    Other(u32),
}

impl FabricCondition {
    /// The condition that a reading stands for.
    pub fn from_value(value: f64) -> Self {
        match value as u32 {
            1 => Self::Healthy,
            2 => Self::Unhealthy,
            3 => Self::Limited,
            number => Self::Other(number),
        }
    }

    /// The reading that stands for this condition.
    pub fn value(self) -> f64 {
        match self {
            Self::Healthy => 1.0,
            Self::Unhealthy => 2.0,
            Self::Limited => 3.0,
            Self::Other(number) => number.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_comes_back_from_its_condition() {
        for value in (0..20).map(f64::from) {
            assert_eq!(RecoveryRequest::from_value(value).value(), value);
            assert_eq!(FabricCondition::from_value(value).value(), value);
        }
    }
}
