//! The labels of a series, in dcgm-exporter's order.

use std::collections::BTreeMap;

use gpuwarden_config::dcgm_exporter::{Dialect, HostLabel};
use gpuwarden_engine::{JobGpu, Snapshot};

use super::exported_device::ExportedDevice;
use super::options::ExporterOptions;

pub(super) type LabelMap = BTreeMap<String, String>;

/// The labels that identify a device. They come first, and are not sorted.
pub(super) type DeviceLabels = Vec<(&'static str, String)>;

/// After the device's labels, dcgm-exporter writes these two groups, and sorts each by itself.
#[derive(Clone, Default)]
pub(super) struct ExtraLabels {
    pub(super) labels: LabelMap,
    pub(super) attributes: LabelMap,
}

pub(super) fn label_map<const N: usize>(pairs: [(&str, &str); N]) -> LabelMap {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub(super) fn escape_help(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}

fn escape_label_value(text: &str) -> String {
    escape_help(text).replace('"', "\\\"")
}

pub(super) fn device_labels(
    device: &ExportedDevice,
    node: &str,
    dialect: Dialect,
    options: &ExporterOptions,
) -> DeviceLabels {
    let info = &device.gpu.info;
    let mut model = info.model.clone().unwrap_or_default();
    if options.replaces_blanks {
        model = Vec::from_iter(model.split_whitespace()).join("-");
    }
    let uuid_label = if options.has_old_labels { "uuid" } else { "UUID" };
    let mut labels = vec![
        ("gpu", info.index.to_string()),
        (uuid_label, info.uuid.clone()),
        ("pci_bus_id", info.pci_bus_id.clone().unwrap_or_default()),
        ("device", format!("nvidia{}", info.index)),
        ("modelName", model),
    ];

    if let Some(mig) = &device.partition.mig {
        labels.push(("GPU_I_PROFILE", mig.profile.clone().unwrap_or_default()));
        labels.push(("GPU_I_ID", mig.id.to_string()));
    }
    if !options.has_no_hostname {
        let is_capital = match options.host_label {
            Some(chosen) => chosen == HostLabel::Capital,
            None => dialect == Dialect::Legacy,
        };
        labels.push((if is_capital { "Hostname" } else { "hostname" }, node.into()));
    }
    labels
}

/// The `hpc_job` attribute of each batch job on the device. With no job, there is one empty set.
pub(super) fn batch_job_labels(snapshot: &Snapshot, device: &ExportedDevice) -> Vec<ExtraLabels> {
    let is_this_device = |gpu: &JobGpu| {
        gpu.info.uuid == device.gpu.info.uuid
            && device.instance_id().is_none_or(|id| gpu.mig_instance == Some(id))
    };
    let mut sets = Vec::new();
    for job in &snapshot.jobs {
        let is_batch_job = job.totals.job.scheduler.is_batch();
        if is_batch_job && job.gpus.iter().any(is_this_device) {
            let attributes = label_map([("hpc_job", &job.totals.job.id)]);
            sets.push(ExtraLabels { attributes, ..ExtraLabels::default() });
        }
    }
    if sets.is_empty() {
        sets.push(ExtraLabels::default());
    }
    sets
}

/// The text between a series' braces. Where two sets have the same name, the later one wins, and a
/// label gives way to an attribute or to one of the device's labels.
pub(super) fn format_labels(device_labels: &DeviceLabels, sets: &[&ExtraLabels]) -> String {
    let attributes: BTreeMap<_, _> = sets.iter().flat_map(|set| &set.attributes).collect();
    let mut labels: BTreeMap<_, _> = sets.iter().flat_map(|set| &set.labels).collect();
    labels.retain(|name, _| {
        !attributes.contains_key(name) && device_labels.iter().all(|(taken, _)| taken != name)
    });

    let format_pair = |name: &str, value: &str| format!("{name}=\"{}\"", escape_label_value(value));
    let mut pairs: Vec<_> =
        device_labels.iter().map(|(name, value)| format_pair(name, value)).collect();
    pairs.extend(labels.iter().chain(&attributes).map(|(name, value)| format_pair(name, value)));
    pairs.join(",")
}
