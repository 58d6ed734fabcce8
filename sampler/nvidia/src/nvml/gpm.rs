//! Profiling counters from Hopper on: the difference between two samples that the library keeps.

use std::time::{Duration, Instant};

use gpuwarden_sampler::{Meters, Signal, SignalSet, TickOutput, Unknown};
use nvml_wrapper_sys::bindings as sys;

use super::handle::GpuHandle;
use super::library::{call, status};

/// The header demands more than 100 ms between two samples.
const MIN_SPAN: Duration = Duration::from_millis(120);

const MIB: f64 = 1024.0 * 1024.0;

/// Each profiling signal, and NVML's id for it.
const METRICS: &[(Signal, u32)] = &[
    (Signal::GraphicsActive, 1),
    (Signal::SmActive, 2),
    (Signal::SmOccupancy, 3),
    (Signal::TensorActive, 5),
    (Signal::DramActive, 10),
    (Signal::Fp64Active, 11),
    (Signal::Fp32Active, 12),
    (Signal::Fp16Active, 13),
    (Signal::PcieTx, 20),
    (Signal::PcieRx, 21),
    (Signal::NvlinkTx, 61),
    (Signal::NvlinkRx, 60),
];

/// `nvmlGpmMetricsGet_t`, whose array grows with each driver while its version stays 1.
#[repr(C)]
struct MetricsRequest {
    known: sys::nvmlGpmMetricsGet_t,
    room: [sys::nvmlGpmMetric_t; 512],
}

/// Reads the profiling counters of a board, or of one of its GPU instances.
pub(super) struct Profiler {
    board: GpuHandle,
    gpu_instance_id: Option<u32>,
    /// Whether the GPU has the counters, and both samples have been allocated.
    is_ready: bool,
    older: sys::nvmlGpmSample_t,
    newer: sys::nvmlGpmSample_t,
    older_taken_at: Option<Instant>,
}

// SAFETY: NVML is thread-safe, and only it looks behind the samples.
unsafe impl Send for Profiler {}

impl Profiler {
    pub(super) fn new(board: GpuHandle, gpu_instance_id: Option<u32>) -> Self {
        Self {
            board,
            gpu_instance_id,
            is_ready: false,
            older: std::ptr::null_mut(),
            newer: std::ptr::null_mut(),
            older_taken_at: None,
        }
    }

    pub(super) fn read(&mut self, wanted: SignalSet, meters: &mut Meters, output: &mut TickOutput) {
        if self.older_taken_at.is_some_and(|taken_at| taken_at.elapsed() < MIN_SPAN) {
            return;
        }
        if let Err(cause) = self.take_sample() {
            self.older_taken_at = None;
            output.readings.fail(wanted, cause);
            return;
        }

        let now = Instant::now();
        if let Some(taken_at) = self.older_taken_at {
            self.compare_samples(now - taken_at, wanted, meters, output);
        }
        std::mem::swap(&mut self.older, &mut self.newer);
        self.older_taken_at = Some(now);
    }

    fn prepare(&mut self) -> Result<(), Unknown> {
        let library = &self.board.library;
        let mut support = sys::nvmlGpmSupport_t { version: 1, isSupportedDevice: 0 };
        // SAFETY: the handle is live, and the pointer is to a local of the declared type.
        unsafe { call!(library, nvmlGpmQueryDeviceSupport(self.board.raw(), &mut support)) }?;
        if support.isSupportedDevice == 0 {
            return Err(Unknown::Unsupported);
        }

        for sample in [&mut self.older, &mut self.newer] {
            if sample.is_null() {
                // SAFETY: the pointer is to a field of the declared type.
                unsafe { call!(library, nvmlGpmSampleAlloc(sample)) }?;
            }
        }
        self.is_ready = true;
        Ok(())
    }

    fn take_sample(&mut self) -> Result<(), Unknown> {
        if !self.is_ready {
            self.prepare()?;
        }
        let library = &self.board.library;
        // SAFETY: the handle is live, and the library has allocated the sample.
        unsafe {
            match self.gpu_instance_id {
                Some(id) => call!(library, nvmlGpmMigSampleGet(self.board.raw(), id, self.newer)),
                None => call!(library, nvmlGpmSampleGet(self.board.raw(), self.newer)),
            }
        }
    }

    fn compare_samples(
        &self,
        span: Duration,
        wanted: SignalSet,
        meters: &mut Meters,
        output: &mut TickOutput,
    ) {
        let asked = METRICS.iter().filter(|(signal, _)| wanted.contains(*signal));
        // SAFETY: it holds only numbers and pointers.
        let mut request: MetricsRequest = unsafe { std::mem::zeroed() };
        request.known.version = 1;
        request.known.numMetrics = asked.clone().count() as u32;
        request.known.sample1 = self.older;
        request.known.sample2 = self.newer;
        for (&(_, id), metric) in asked.clone().zip(&mut request.known.metrics) {
            metric.metricId = id;
            metric.nvmlReturn = sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED;
        }

        // SAFETY: both samples have been filled, and the request begins as the header declares it.
        let result =
            unsafe { call!(self.board.library, nvmlGpmMetricsGet((&raw mut request).cast())) };
        for (&(signal, _), metric) in asked.zip(&request.known.metrics) {
            output.readings.set(signal, result.and_then(|()| decode(signal, metric, span, meters)));
        }
    }
}

fn decode(
    signal: Signal,
    metric: &sys::nvmlGpmMetric_t,
    span: Duration,
    meters: &mut Meters,
) -> Result<f64, Unknown> {
    status(metric.nvmlReturn)?;
    if metric.value.is_nan() {
        return Err(Unknown::Unsupported);
    }
    match meters.of(signal) {
        Some(meter) => meter.add_rate(metric.value * MIB, span),
        // A quotient of two counters that are not read at one instant can pass 100% a little.
        None if (100.0..101.0).contains(&metric.value) => Ok(1.0),
        None => Ok(metric.value / 100.0),
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        for sample in [self.older, self.newer] {
            if !sample.is_null() {
                // SAFETY: the library allocated it, and it is not used again.
                let _ = unsafe { call!(self.board.library, nvmlGpmSampleFree(sample)) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_profiling_signal_has_a_metric() {
        let signals: SignalSet = METRICS.iter().map(|&(signal, _)| signal).collect();
        assert_eq!(signals, SignalSet::PROFILING);
    }
}
