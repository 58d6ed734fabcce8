//! The settings that take one of a few words.

use gpuwarden_model::job::SchedulerKind;
use schemars::JsonSchema;
use serde::Deserialize;
use strum::IntoStaticStr;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
    IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SourceName {
    /// NVIDIA's driver
    #[default]
    Nvml,
    /// DCGM, inside the agent or through dcgm.host_engine
    Dcgm,
    /// A simulated node
    Sim,
}

impl SourceName {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SchedulerName {
    Auto,
    Kubernetes,
    Slurm,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MappedScheduler {
    Slurm,
    Pbs,
    Lsf,
    Nomad,
    Htcondor,
    Other,
}

impl From<MappedScheduler> for SchedulerKind {
    fn from(name: MappedScheduler) -> Self {
        match name {
            MappedScheduler::Slurm => Self::Slurm,
            MappedScheduler::Pbs => Self::Pbs,
            MappedScheduler::Lsf => Self::Lsf,
            MappedScheduler::Nomad => Self::Nomad,
            MappedScheduler::Htcondor => Self::Htcondor,
            MappedScheduler::Other => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SeverityLevel {
    Off,
    Warning,
    Critical,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    Off,
    DryRun,
    Enforce,
}

impl Mode {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}
