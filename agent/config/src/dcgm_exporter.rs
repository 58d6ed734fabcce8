//! The settings for serving dcgm-exporter's series beside ours.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

/// The `[dcgm_exporter]` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
pub struct DcgmExporterSettings {
    pub names: Option<Dialect>,
    pub counters: Option<PathBuf>,
    pub hostname_label: Option<HostLabel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
pub enum HostLabel {
    #[serde(rename = "Hostname")]
    Capital,
    #[serde(rename = "hostname")]
    Lower,
}

/// Which names the series have. dcgm-exporter changed them in its release 4.9.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Legacy,
    Current,
}
