//! The series of faults, memory repairs and links.

use gpuwarden_engine::{DeviceXids, GpuSnapshot};
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::Signal::*;

use super::{Emit, Metric};
use crate::export::PublishedSnapshot;

pub(super) const METRICS: &[Metric<GpuSnapshot>] = &[
    Metric {
        name: "gpu_xid_errors_total",
        labels: &["xid"],
        help: "Faults since the agent started, each once however many channels report it. A fall off the bus is Xid 79.",
        read: |gpu, emit| {
            gpu.xids.iter().for_each(|own| emit(&[&own.code.to_string()], Some(own.count as f64)))
        },
    },
    Metric {
        name: "gpu_xid_age_seconds",
        labels: &["xid", "class", "meaning"],
        help: "Time since that Xid was last reported. Alert on this, since increase() misses a counter's first value.",
        read: |gpu, emit| {
            for own in &gpu.xids {
                let description = xid::describe(own.code);
                emit(
                    &[&own.code.to_string(), description.class.as_str(), description.meaning],
                    Some(own.age.as_secs_f64()),
                );
            }
        },
    },
    latest!(
        "gpu_recovery_action",
        RecoveryAction,
        "What the driver asks for: 0 nothing, 1 a GPU reset, 2 a reboot, 3 a drain of peer traffic, 4 a drain and a reset, or a later code of NVML's."
    ),
    latest!("gpu_remapped_rows", "type": ["corrected" => RemappedCorrected, "uncorrected" => RemappedUncorrected], "Memory rows remapped after corrected and uncorrected errors. From Ampere on."),
    latest!("gpu_row_remap_pending", RemapPending, "1 while a remap waits for a GPU reset."),
    latest!("gpu_row_remap_failed", RemapFailed, "1 once a row could not be remapped."),
    latest!("gpu_retired_pages", "type": ["corrected" => RetiredCorrected, "uncorrected" => RetiredUncorrected], "Memory pages retired after corrected and uncorrected errors. Before Ampere."),
    latest!(
        "gpu_page_retirement_pending",
        RetirementPending,
        "1 while a retirement waits for a GPU reset."
    ),
    latest!(
        "gpu_sram_uncorrected_errors_total",
        SramUncorrected,
        "Uncorrected SRAM errors over the board's life. Needs root."
    ),
    latest!(
        "gpu_sram_threshold_exceeded",
        SramThresholdExceeded,
        "1 once SRAM errors have passed NVIDIA's limit. Needs root."
    ),
    latest!("gpu_ecc_enabled", EccEnabled, "1 while ECC is on."),
    latest!(
        "gpu_memory_unrepairable",
        MemoryUnrepairable,
        "1 once memory has errors that can no longer be repaired."
    ),
    latest!("gpu_pcie_link_generation", "link": ["current" => PcieGeneration, "max" => PcieMaxGeneration], "The current and max PCIe generation. An idle link drops to a lower one."),
    latest!("gpu_pcie_link_width", "link": ["current" => PcieWidth, "max" => PcieMaxWidth], "The current and max number of PCIe lanes."),
    latest!("gpu_pcie_replays_total", PcieReplays, "Packets that had to be sent again over PCIe."),
    latest!("gpu_nvlinks", Nvlinks, "NVLinks that the GPU has."),
    latest!("gpu_nvlinks_up", NvlinksUp, "NVLinks that are active or asleep."),
    latest!("gpu_nvlink_errors_total", "type": ["crc_flit" => NvlinkFlitErrors, "crc_data" => NvlinkDataErrors, "replay" => NvlinkReplays, "recovery" => NvlinkRecoveries, "effective" => NvlinkEffectiveErrors], "Errors over all links: crc_flit, crc_data, replay and recovery, or from NVLink 5 effective and recovery."),
    latest!(
        "gpu_fabric_ready",
        FabricReady,
        "1 once the GPU has joined its NVLink fabric with success."
    ),
    Metric {
        name: "gpu_fabric_health",
        labels: &[],
        help: "0 healthy, 1 limited, 2 unhealthy.",
        read: |gpu, emit| match gpu.readings.value(FabricHealth) {
            Some(1.0) => emit(&[], Some(0.0)),
            Some(3.0) => emit(&[], Some(1.0)),
            Some(2.0) => emit(&[], Some(2.0)),
            _ => {}
        },
    },
];

fn counts(devices: &[DeviceXids], emit: Emit) {
    for DeviceXids { pci, xids, .. } in devices {
        xids.iter().for_each(|own| {
            emit(&[&pci.to_string(), &own.code.to_string()], Some(own.count as f64))
        });
    }
}

pub(super) const DEVICES: &[Metric<PublishedSnapshot>] = &[
    Metric {
        name: "gpu_nvswitch_sxid_errors_total",
        labels: &["pci_bus_id", "sxid"],
        help: "Faults of NVSwitches since the agent started.",
        read: |page, emit| counts(&page.snapshot.switches, emit),
    },
    Metric {
        name: "gpu_unlisted_anomaly",
        labels: &["pci_bus_id", "kind", "severity"],
        help: "As gpu_anomaly, for NVSwitches and for GPUs that have never answered.",
        read: |page, emit| {
            for device in page.snapshot.switches.iter().chain(&page.snapshot.unlisted_gpus) {
                for [kind, severity] in super::gpu::labels(&device.anomalies) {
                    emit(&[&device.pci.to_string(), kind, severity], Some(1.0));
                }
            }
        },
    },
    Metric {
        name: "gpu_node_anomaly",
        labels: &["kind", "severity", "device"],
        help: "1 while the node has a fault that belongs to no known GPU. The device is a PCI address, or empty for the node as a whole.",
        read: |page, emit| {
            for part in &page.snapshot.node_anomalies {
                for [kind, severity] in super::gpu::labels(&part.anomalies) {
                    emit(&[kind, severity, &part.device], Some(1.0));
                }
            }
        },
    },
    Metric {
        name: "gpu_unlisted_xid_errors_total",
        labels: &["pci_bus_id", "xid"],
        help: "Xids of GPUs that have never answered. They move to gpu_xid_errors_total if one does.",
        read: |page, emit| counts(&page.snapshot.unlisted_gpus, emit),
    },
];
