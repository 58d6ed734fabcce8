//! What dcgm-exporter's flags choose about its series.

use std::path::PathBuf;
use std::time::Duration;

use gpuwarden_config::dcgm_exporter::HostLabel;
use gpuwarden_schedulers::kubernetes::containers::ContainerOptions;
use regex_lite::Regex;

use super::devices::DeviceSelection;

#[derive(Clone, Debug)]
pub(super) struct ExporterOptions {
    /// Whether the agent serves none of its usual series and routes.
    pub(super) stands_alone: bool,
    pub(super) devices: DeviceSelection,
    pub(super) collect_interval: Duration,
    pub(super) xid_window: Duration,
    pub(super) clock_window: Duration,
    pub(super) host_label: Option<HostLabel>,
    pub(super) has_no_hostname: bool,
    /// Whether labels have the names of dcgm-exporter 1.x.
    pub(super) has_old_labels: bool,
    pub(super) replaces_blanks: bool,
    /// `None` if series do not name pods.
    pub(super) pods: Option<PodOptions>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct PodOptions {
    pub(super) kubelet_socket: PathBuf,
    pub(super) wanted: ContainerOptions,
    pub(super) with_uid: bool,
    /// The pod labels to show. With `None` none are shown, and with an empty list all are.
    pub(super) label_patterns: Option<Vec<Regex>>,
    /// Whether each pod on a shared GPU has its series.
    pub(super) has_virtual_gpus: bool,
}

impl Default for ExporterOptions {
    fn default() -> Self {
        Self {
            stands_alone: false,
            devices: DeviceSelection::default(),
            collect_interval: Duration::from_secs(30),
            xid_window: Duration::from_mins(5),
            clock_window: Duration::from_mins(5),
            host_label: None,
            has_no_hostname: false,
            has_old_labels: false,
            replaces_blanks: false,
            pods: None,
        }
    }
}

impl PodOptions {
    pub(super) fn shows_label(&self, name: &str) -> bool {
        let Some(patterns) = &self.label_patterns else { return false };
        patterns.is_empty() || patterns.iter().any(|pattern| pattern.is_match(name))
    }
}
