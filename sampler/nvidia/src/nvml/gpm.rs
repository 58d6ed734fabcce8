//! Profiling counters from Hopper on: the difference between two samples that the library keeps.

use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings as sys;

use super::mig::Role;
use super::{Device, Nvml, status};
use crate::Unknown;
use crate::signal::{Signal, SignalSet};
use crate::source::Harvest;

/// The header demands more than 100 ms between two samples.
const MIN_SPAN: Duration = Duration::from_millis(120);

const MIB: f64 = 1024.0 * 1024.0;

#[derive(Default)]
pub(super) struct Samples {
    supported: bool,
    /// The older, and the one to fill next.
    buffers: [sys::nvmlGpmSample_t; 2],
    /// When the older was taken.
    taken_at: Option<Instant>,
}

/// `nvmlGpmMetricsGet_t`, whose array grows with each driver while its version stays 1.
#[repr(C)]
struct Request {
    known: sys::nvmlGpmMetricsGet_t,
    room: [sys::nvmlGpmMetric_t; 512],
}

fn metric_id(signal: Signal) -> u32 {
    match signal {
        Signal::GraphicsActive => 1,
        Signal::SmActive => 2,
        Signal::SmOccupancy => 3,
        Signal::TensorActive => 5,
        Signal::DramActive => 10,
        Signal::Fp64Active => 11,
        Signal::Fp32Active => 12,
        Signal::Fp16Active => 13,
        Signal::PcieTx => 20,
        Signal::PcieRx => 21,
        Signal::NvlinkRx => 60,
        Signal::NvlinkTx => 61,
        other => unreachable!("{other:?} is not a profiling signal"),
    }
}

impl Samples {
    pub(super) fn free(&mut self, nvml: &Nvml) {
        for buffer in std::mem::take(&mut self.buffers).into_iter().filter(|own| !own.is_null()) {
            // SAFETY: the library allocated it, and it is not used again.
            let _ = unsafe { call!(nvml, nvmlGpmSampleFree(buffer)) };
        }
    }
}

pub(super) fn read(gpu: &mut Device, wanted: SignalSet, into: &mut Harvest) {
    if gpu.gpm.taken_at.is_some_and(|at| at.elapsed() < MIN_SPAN) {
        return;
    }
    let taken = take_sample(gpu);
    let (before, now) = (gpu.gpm.taken_at, Instant::now());
    gpu.gpm.taken_at = taken.is_ok().then_some(now);
    let done =
        taken.and_then(|()| before.map_or(Ok(()), |at| compare(gpu, now - at, wanted, into)));
    gpu.gpm.buffers.swap(0, 1);
    if let Err(cause) = done {
        into.readings.fail(wanted, cause);
    }
}

fn take_sample(gpu: &mut Device) -> Result<(), Unknown> {
    let (nvml, gpm) = (&gpu.nvml, &mut gpu.gpm);
    let board = if let Role::Instance { board, .. } = gpu.mig { board } else { gpu.handle };
    // SAFETY: the handle is live, each pointer is to a value of the declared type, and a buffer
    // is filled only after the library has allocated it.
    unsafe {
        if !gpm.supported {
            let mut support = sys::nvmlGpmSupport_t { version: 1, isSupportedDevice: 0 };
            call!(nvml, nvmlGpmQueryDeviceSupport(board, &mut support))?;
            if support.isSupportedDevice == 0 {
                return Err(Unknown::Unsupported);
            }
            for buffer in gpm.buffers.iter_mut().filter(|buffer| buffer.is_null()) {
                call!(nvml, nvmlGpmSampleAlloc(buffer))?;
            }
            gpm.supported = true;
        }
        match gpu.mig {
            Role::Instance { id, .. } => {
                call!(nvml, nvmlGpmMigSampleGet(board, id, gpm.buffers[1]))
            }
            _ => call!(nvml, nvmlGpmSampleGet(board, gpm.buffers[1])),
        }
    }
}

fn compare(
    gpu: &mut Device,
    span: Duration,
    wanted: SignalSet,
    into: &mut Harvest,
) -> Result<(), Unknown> {
    // SAFETY: it holds only numbers and pointers.
    let mut request: Request = unsafe { std::mem::zeroed() };
    let known = &mut request.known;
    (known.version, known.numMetrics) = (1, wanted.iter().count() as u32);
    [known.sample1, known.sample2] = gpu.gpm.buffers;
    for (signal, metric) in wanted.iter().zip(&mut known.metrics) {
        metric.metricId = metric_id(signal);
        metric.nvmlReturn = sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
    }
    // SAFETY: both samples have been filled, and the request begins as the header declares it.
    unsafe { call!(gpu.nvml, nvmlGpmMetricsGet((&raw mut request).cast())) }?;

    for (signal, metric) in wanted.iter().zip(&request.known.metrics) {
        let reading = status(metric.nvmlReturn).and_then(|()| match gpu.meters.of(signal) {
            _ if metric.value.is_nan() => Err(Unknown::Unsupported),
            Some(meter) => meter.add_rate(metric.value * MIB, span),
            // A quotient of two counters that are not read at one instant can pass 100% a little.
            None if (100.0..101.0).contains(&metric.value) => Ok(1.0),
            None => Ok(metric.value / 100.0),
        });
        into.readings.set(signal, reading);
    }
    Ok(())
}
