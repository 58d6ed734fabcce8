//! The settings for serving dcgm-exporter's series beside ours.

use std::path::PathBuf;

use serde::Deserialize;

/// The `[dcgm_exporter]` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings")]
pub struct DcgmExporterSettings {
    pub names: Option<Dialect>,
    pub counters: Option<PathBuf>,
    pub hostname_label: Option<HostLabel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum HostLabel {
    #[serde(rename = "Hostname")]
    Capital,
    #[serde(rename = "hostname")]
    Lower,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Legacy,
    /// Of release 4.9.
    Current,
}
