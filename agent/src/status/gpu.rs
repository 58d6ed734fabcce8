//! Builds the status of GPUs, MIG instances and other devices.

use std::collections::BTreeMap;

use gpuwarden_engine::{
    Anomaly, DeviceXids, GpuSnapshot, NodeAnomalies, Stats, WindowValues, XidCount,
};
use gpuwarden_model::status::{
    AnomalyStatus, DeviceStatus, GpuStatus, MigStatus, NodeAnomaly, UsageStatus, WindowStatus,
    Windows, XidStatus,
};
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::Signal;

use super::job::{idle_status, process_status};

/// Indexed by the value of `gpu_health`.
const HEALTH_NAMES: [&str; 3] = ["good", "warning", "critical"];

pub(super) fn gpu_status(gpu: &GpuSnapshot) -> GpuStatus {
    let info = (*gpu.info).clone();
    let sample_interval = gpu.pace.map(|pace| pace.period(Signal::Utilization));
    GpuStatus {
        gpu: info.index,
        uuid: Some(info.uuid).filter(|uuid| !uuid.is_empty()),
        model: info.model,
        pci_bus_id: info.pci_bus_id,
        minor: info.minor,
        serial: info.serial,
        numa_node: info.numa_node,
        unified_memory: info.unified_memory,
        vgpu: info.vgpu,
        up: gpu.up,
        error: gpu.error.clone(),
        sample_age_seconds: gpu.sample_age.map(|age| age.as_secs_f64()),
        sample_interval_seconds: sample_interval.map(|interval| interval.as_secs_f64()),
        usage: usage_status(gpu),
        windows: Windows {
            utilization_ratio: gpu.utilization_window.as_ref().and_then(window_status),
            power_watts: gpu.power_window.as_ref().and_then(window_status),
            memory_used_bytes: gpu.memory_window.as_ref().and_then(window_status),
        },
        health: gpu.health().map(|level| HEALTH_NAMES[usize::from(level)].into()),
        anomalies: gpu.anomalies.iter().map(anomaly_status).collect(),
        xids: gpu.xids.iter().map(xid_status).collect(),
        mig_instances: gpu.instances.iter().filter_map(mig_status).collect(),
    }
}

fn window_status(window: &WindowValues) -> Option<WindowStatus> {
    let Stats { min, mean, p50, p95, max } = window.stats()?;
    Some(WindowStatus { min, mean, p50, p95, max })
}

fn mig_status(instance: &GpuSnapshot) -> Option<MigStatus> {
    let mig = instance.mig.as_deref()?.clone();
    Some(MigStatus {
        mig_instance: mig.id,
        profile: mig.profile,
        compute_slices: mig.slices,
        uuids: mig.uuids,
        usage: usage_status(instance),
    })
}

fn usage_status(gpu: &GpuSnapshot) -> UsageStatus {
    let mut readings = BTreeMap::new();
    let mut unavailable = BTreeMap::new();
    for (signal, reading) in gpu.readings.iter() {
        match reading {
            Ok(value) => {
                readings.insert(signal.name().into(), value);
            }
            Err(cause) => {
                unavailable.insert(signal.name().into(), cause.to_string());
            }
        }
    }

    let processes = gpu.processes.as_ref();
    UsageStatus {
        readings,
        unavailable,
        idleness: idle_status(gpu.idleness),
        allocated: gpu.allocated,
        processes: processes.map(|processes| processes.iter().map(process_status).collect()),
    }
}

fn anomaly_status(anomaly: &Anomaly) -> AnomalyStatus {
    AnomalyStatus {
        kind: anomaly.rule.kind().as_str().into(),
        severity: anomaly.severity.as_str().into(),
        xid: anomaly.rule.xid(),
        evidence: anomaly.evidence.clone(),
        advice: anomaly.advice().into(),
    }
}

pub(super) fn node_anomalies(group: &NodeAnomalies) -> impl Iterator<Item = NodeAnomaly> {
    group.anomalies.iter().map(|anomaly| NodeAnomaly {
        device: Some(group.device.clone()).filter(|device| !device.is_empty()),
        anomaly: anomaly_status(anomaly),
    })
}

fn xid_status(xid: &XidCount) -> XidStatus {
    let description = xid::describe(xid.code);
    XidStatus {
        class: Some(description.class.as_str().into()),
        meaning: Some(description.meaning.into()),
        ..sxid_status(xid)
    }
}

/// The Xid table does not describe an NVSwitch's errors.
fn sxid_status(sxid: &XidCount) -> XidStatus {
    XidStatus {
        code: sxid.code,
        count: sxid.count,
        age_seconds: sxid.age.as_secs_f64(),
        class: None,
        meaning: None,
        fatal: sxid.fatal,
    }
}

pub(super) fn unlisted_gpu_status(gpu: &DeviceXids) -> DeviceStatus {
    device_status(gpu, xid_status)
}

pub(super) fn nvswitch_status(switch: &DeviceXids) -> DeviceStatus {
    device_status(switch, sxid_status)
}

fn device_status(device: &DeviceXids, describe: fn(&XidCount) -> XidStatus) -> DeviceStatus {
    DeviceStatus {
        pci_bus_id: device.pci.to_string(),
        anomalies: device.anomalies.iter().map(anomaly_status).collect(),
        xids: device.xids.iter().map(describe).collect(),
    }
}
