//! NVLink states and errors, and PCIe activity. Each architecture has its own fields for these.

use std::time::Instant;

use nvml_wrapper_sys::bindings::{self as sys, field_id::*};

use super::Device;
use super::fields::{self, ALL_LINKS};
use super::identity::Architecture;
use crate::signal::SignalSet;
use crate::source::Harvest;
use crate::{Signal, Unknown};

const MAX_LINKS: u32 = 72;

/// Reading a GPU is itself traffic, of far less than this.
const ACTIVE_PCIE_BYTES_PER_SECOND: f64 = 10e6;

/// All links in one call.
pub(super) fn states(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    const ACTIVE: f64 = 1.0;
    const ASLEEP: f64 = 2.0;
    let mut states = [fields::request(NVML_FI_DEV_NVLINK_GET_STATE, 0); MAX_LINKS as usize];
    let up = fetch_for_each_link(gpu, &mut states).and_then(|states| {
        let is_up = |state| Ok(matches!(fields::number(state)?, ACTIVE | ASLEEP).into());
        sum_over_links(states.iter().map(is_up))
    });
    into.readings.set(Signal::NvlinksUp, up);
}

pub(super) fn states_one_by_one(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let is_up = |link| {
        let mut state = 0;
        // SAFETY: the handle is live, and the pointer is to a local of the declared type.
        unsafe { call!(gpu.nvml, nvmlDeviceGetNvLinkState(gpu.handle, link, &mut state)) }?;
        Ok((state == sys::nvmlEnableState_enum_NVML_FEATURE_ENABLED).into())
    };
    let up = sum_over_links((0..gpu.nvlinks.min(MAX_LINKS)).map(is_up));
    into.readings.set(Signal::NvlinksUp, up);
}

pub(super) fn errors(gpu: &mut Device, wanted: SignalSet, into: &mut Harvest) {
    match gpu.architecture {
        // The totals are unsupported there, or are always zero. DCGM has nothing better.
        Architecture::Hopper => {
            for signal in wanted.iter() {
                into.readings.set(signal, hopper_errors(gpu, signal));
            }
        }
        _ if gpu.nvml.is_supplement => into.readings.fail(wanted, Unknown::Unsupported),
        Architecture::BeforeHopper => fields::read_by(gpu, wanted, into, |signal| {
            let id = match signal {
                Signal::NvlinkFlitErrors => NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
                Signal::NvlinkDataErrors => NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
                Signal::NvlinkReplays => NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
                Signal::NvlinkRecoveries => NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
                _ => return None,
            };
            Some((id, 0, 1.0))
        }),
        Architecture::AfterHopper => fields::read_by(gpu, wanted, into, |signal| {
            let id = match signal {
                Signal::NvlinkRecoveries => NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
                Signal::NvlinkEffectiveErrors => NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS,
                _ => return None,
            };
            Some((id, ALL_LINKS, 1.0))
        }),
    }
}

fn hopper_errors(gpu: &Device, signal: Signal) -> Result<f64, Unknown> {
    let id = match signal {
        Signal::NvlinkFlitErrors => NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
        Signal::NvlinkReplays => NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
        Signal::NvlinkRecoveries => NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
        _ => return Err(Unknown::Unsupported),
    };
    let mut counts = [fields::request(id, 0); MAX_LINKS as usize];
    sum_over_links(fetch_for_each_link(gpu, &mut counts)?.iter().map(fields::number))
}

/// Uses as many of `requests` as the GPU has links, and returns those.
fn fetch_for_each_link<'a>(
    gpu: &Device,
    requests: &'a mut [sys::nvmlFieldValue_t; MAX_LINKS as usize],
) -> Result<&'a [sys::nvmlFieldValue_t], Unknown> {
    let requests = &mut requests[..gpu.nvlinks.min(MAX_LINKS) as usize];
    for (link, request) in (0..).zip(requests.iter_mut()) {
        request.scopeId = link;
    }
    fields::fetch(gpu, requests)?;
    Ok(requests)
}

/// A link that is not wired up is unsupported, and says nothing against the others.
fn sum_over_links(links: impl Iterator<Item = Result<f64, Unknown>>) -> Result<f64, Unknown> {
    let mut sum = Err(Unknown::Unsupported);
    for link in links.filter(|&link| link != Err(Unknown::Unsupported)) {
        sum = Ok(sum.unwrap_or(0.0) + link?);
    }
    sum
}

/// The PCIe byte counters when they were last read.
#[derive(Clone, Copy)]
pub(super) struct PcieCounts {
    read_at: Instant,
    bytes: [u32; 2],
}

/// Before Hopper the PCIe counters have 32 bits, and a busy link wraps them several times a second.
/// So they cannot tell how much has moved, but only that something has.
pub(super) fn pcie_activity(gpu: &mut Device, _: SignalSet, into: &mut Harvest) {
    let counts = read_pcie_counts(gpu);
    let before = gpu.pcie_counts;
    gpu.pcie_counts = counts.ok();
    let reading = match (counts, before) {
        (Err(cause), _) => Err(cause),
        (Ok(_), None) => return,
        (Ok(counts), Some(before)) => {
            let [sent, received] =
                [0, 1].map(|way| counts.bytes[way].wrapping_sub(before.bytes[way]));
            let seconds = (counts.read_at - before.read_at).as_secs_f64();
            let bytes_per_second = f64::from(sent.max(received)) / seconds;
            Ok((bytes_per_second > ACTIVE_PCIE_BYTES_PER_SECOND).into())
        }
    };
    into.readings.set(Signal::PcieActive, reading);
}

fn read_pcie_counts(gpu: &Device) -> Result<PcieCounts, Unknown> {
    // Later GPUs have the true rates among their profiling counters.
    if gpu.architecture != Architecture::BeforeHopper {
        return Err(Unknown::Unsupported);
    }
    let ids = [NVML_FI_DEV_PCIE_COUNT_TX_BYTES, NVML_FI_DEV_PCIE_COUNT_RX_BYTES];
    let mut values = ids.map(|id| fields::request(id, 0));
    fields::fetch(gpu, &mut values)?;
    let [sent, received] = values.each_ref().map(fields::number);
    Ok(PcieCounts {
        read_at: Instant::now(),
        bytes: [sent? as u64 as u32, received? as u64 as u32],
    })
}
