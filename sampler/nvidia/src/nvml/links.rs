//! NVLink states and errors, and PCIe activity. Each architecture has its own fields for these.

use std::time::Instant;

use gpuwarden_sampler::{Signal, SignalSet, TickOutput, Unknown};
use nvml_wrapper_sys::bindings::{self as sys, field_id::*};

use super::fields::{self, ALL_LINKS, NvmlField};
use super::handle::read_integer;
use super::identity::Architecture;
use super::state::{NvmlDevice, PcieCounts};

const MAX_LINKS: u32 = 72;

/// Reading a GPU is itself traffic, of far less than this.
const ACTIVE_PCIE_BYTES_PER_SECOND: f64 = 10e6;

/// Reads the state of every link in one call.
pub(super) fn states(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    const ACTIVE: f64 = 1.0;
    const ASLEEP: f64 = 2.0;
    let mut states = [fields::request(NVML_FI_DEV_NVLINK_GET_STATE, 0); MAX_LINKS as usize];
    let up = fetch_for_each_link(gpu, &mut states).and_then(|states| {
        let is_up = |state| Ok(matches!(fields::number(state)?, ACTIVE | ASLEEP).into());
        sum_over_links(states.iter().map(is_up))
    });
    output.readings.set(Signal::NvlinksUp, up);
}

pub(super) fn states_one_by_one(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let is_up = |link| {
        let state = read_integer!(gpu.handle, nvmlDeviceGetNvLinkState(link))?;
        Ok((state == sys::nvmlEnableState_enum_NVML_FEATURE_ENABLED).into())
    };
    let up = sum_over_links((0..gpu.nvlinks.min(MAX_LINKS)).map(is_up));
    output.readings.set(Signal::NvlinksUp, up);
}

pub(super) fn errors(gpu: &mut NvmlDevice, wanted: SignalSet, output: &mut TickOutput) {
    match gpu.architecture {
        // The totals are unsupported there, or are always zero. DCGM has nothing better.
        Architecture::Hopper => {
            for signal in wanted.iter() {
                output.readings.set(signal, hopper_errors(gpu, signal));
            }
        }
        Architecture::BeforeHopper | Architecture::AfterHopper
            if gpu.handle.library.is_supplement =>
        {
            output.readings.fail(wanted, Unknown::Unsupported)
        }
        Architecture::BeforeHopper => fields::read_by(gpu, wanted, output, |signal| {
            let id = match signal {
                Signal::NvlinkFlitErrors => NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
                Signal::NvlinkDataErrors => NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
                Signal::NvlinkReplays => NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
                Signal::NvlinkRecoveries => NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
                _ => return None,
            };
            Some(NvmlField::count(id, 0))
        }),
        Architecture::AfterHopper => fields::read_by(gpu, wanted, output, |signal| {
            let id = match signal {
                Signal::NvlinkRecoveries => NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
                Signal::NvlinkEffectiveErrors => NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS,
                _ => return None,
            };
            Some(NvmlField::count(id, ALL_LINKS))
        }),
    }
}

fn hopper_errors(gpu: &NvmlDevice, signal: Signal) -> Result<f64, Unknown> {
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
    gpu: &NvmlDevice,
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

/// Before Hopper the PCIe counters have 32 bits, and a busy link wraps them several times a second.
/// So they cannot tell how much has moved, but only that something has.
pub(super) fn pcie_activity(gpu: &mut NvmlDevice, _: SignalSet, output: &mut TickOutput) {
    let counts = read_pcie_counts(gpu);
    let before = gpu.pcie_counts;
    gpu.pcie_counts = counts.ok();
    let reading = match (counts, before) {
        (Err(cause), _) => Err(cause),
        (Ok(_), None) => return,
        (Ok(counts), Some(before)) => {
            let sent = counts.sent.wrapping_sub(before.sent);
            let received = counts.received.wrapping_sub(before.received);
            let seconds = (counts.read_at - before.read_at).as_secs_f64();
            let bytes_per_second = f64::from(sent.max(received)) / seconds;
            Ok((bytes_per_second > ACTIVE_PCIE_BYTES_PER_SECOND).into())
        }
    };
    output.readings.set(Signal::PcieActive, reading);
}

fn read_pcie_counts(gpu: &NvmlDevice) -> Result<PcieCounts, Unknown> {
    // Later GPUs have the true rates among their profiling counters.
    if gpu.architecture != Architecture::BeforeHopper {
        return Err(Unknown::Unsupported);
    }
    let ids = [NVML_FI_DEV_PCIE_COUNT_TX_BYTES, NVML_FI_DEV_PCIE_COUNT_RX_BYTES];
    let mut values = ids.map(|id| fields::request(id, 0));
    fields::fetch(gpu, &mut values)?;
    let sent = fields::number(&values[0])? as u64;
    let received = fields::number(&values[1])? as u64;
    Ok(PcieCounts { read_at: Instant::now(), sent: sent as u32, received: received as u32 })
}
