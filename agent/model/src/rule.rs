//! The kinds of anomaly, and what to do about each.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::xid;

const RESET: &str = "Reset the GPU, and contact the vendor if it recurs";
const RETURN: &str = "Run NVIDIA's field diagnostic, and return the board";

macro_rules! kinds {
    ($($variant:ident $name:literal $advice:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum AnomalyKind { $($variant,)* }

        impl AnomalyKind {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn advice(self) -> &'static str {
                match self { $(Self::$variant => $advice,)* }
            }
        }
    };
}

kinds! {
    EccRate "ecc_rate" "Run NVIDIA's field diagnostic if it goes on",
    EccUncorrected "ecc_uncorrected" "Restart the job, and reset the GPU so that the row is remapped",
    RowRemapFailed "row_remap_failed" RETURN,
    SramThreshold "sram_threshold" RETURN,
    MemoryUnrepairable "memory_unrepairable" RETURN,
    RetiredPages "retired_pages" RETURN,
    RecoveryAction "recovery_action" "Do what the driver asks for: reset the GPU, or restart the machine",
    Xid "xid" RESET,
    GpuLost "gpu_lost" "Restart the machine, and check the GPU's seating and power if it recurs",
    GpuMissing "gpu_missing" "Restart the machine. If the GPU was taken out on purpose, run `gpuwarden uncordon --accept`",
    GpuUnreadable "gpu_unreadable" "Run `gpuwarden doctor`. Reset the GPU, or if nvidia-smi can read it, run `gpuwarden pause` and `gpuwarden resume`",
    DriverStalled "driver_stalled" "Look for an Xid in the kernel log, and restart the machine if nvidia-smi hangs too",
    DriverDown "driver_down" "Run `gpuwarden doctor`, and load the driver or restart the machine",
    RowRemapPending "row_remap_pending" "Reset the GPU when its work is done",
    EccDisabled "ecc_disabled" "Run `nvidia-smi -e 1`, and reset the GPU",
    FabricUnhealthy "fabric_unhealthy" "See whether the fabric manager runs, and read its log",
    ThermalThrottle "thermal_throttle" "Check the fans, the airflow and the heat sink",
    PowerBrake "power_brake" "Check the power supplies and their cables",
    PcieDegraded "pcie_degraded" "Reseat the GPU and its riser",
    NvlinkDegraded "nvlink_degraded" "Reset the GPU, and check its links if it recurs",
    MemoryPressure "memory_pressure" "Tell the job's owner that it may run out of memory",
    Stalled "stalled" "Tell the job's owner that a collective may hang",
    LeakedProcess "leaked_process" "End the process",
    UnallocatedUse "unallocated_use" "Have its owner ask the scheduler for the GPU, or add it to owners.daemons",
    CrossTeamSharing "cross_team_sharing" "Give each team a GPU or a MIG instance of its own",
}

/// What raises an anomaly. It is written as in `health.severity`, and stored so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Rule {
    Kind(AnomalyKind),
    Xid(u32),
    Sxid(u32),
}

impl Rule {
    pub fn kind(self) -> AnomalyKind {
        if let Self::Kind(kind) = self { kind } else { AnomalyKind::Xid }
    }

    pub fn xid(self) -> Option<u32> {
        if let Self::Xid(code) | Self::Sxid(code) = self { Some(code) } else { None }
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::Kind(kind) => kind.advice(),
            Self::Xid(code) => xid::describe(code).advice,
            Self::Sxid(_) => {
                "If it was fatal, reset every GPU and NVSwitch, and restart the fabric manager"
            }
        }
    }

    /// Whether it chooses between warning and critical by itself, so that a setting only caps it.
    pub fn is_graded(self) -> bool {
        matches!(
            self,
            Self::Kind(
                AnomalyKind::EccRate
                    | AnomalyKind::EccUncorrected
                    | AnomalyKind::RecoveryAction
                    | AnomalyKind::Xid
            )
        )
    }
}

impl From<AnomalyKind> for Rule {
    fn from(kind: AnomalyKind) -> Self {
        Self::Kind(kind)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Kind(kind) => formatter.write_str(kind.as_str()),
            Self::Xid(code) => write!(formatter, "xid:{code}"),
            Self::Sxid(code) => write!(formatter, "sxid:{code}"),
        }
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let code = |prefix| text.strip_prefix(prefix)?.parse().ok();
        let kind =
            AnomalyKind::ALL.iter().find(|kind| kind.as_str() == text).map(|&kind| kind.into());
        kind.or(code("xid:").map(Self::Xid)).or(code("sxid:").map(Self::Sxid)).ok_or_else(|| {
            let kinds =
                Vec::from_iter(AnomalyKind::ALL.iter().map(|kind| kind.as_str())).join(", ");
            format!(
                "{text:?} is no rule. Name a code, as in \"xid:119\", or a kind of anomaly: {kinds}"
            )
        })
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
