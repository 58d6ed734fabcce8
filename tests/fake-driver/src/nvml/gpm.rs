//! GPU performance monitoring (GPM), whose metrics are means between two samples.

use std::ffi::c_uint;

use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlGpmMetricsGet_t, nvmlGpmSupport_t};

use super::call::{CallResult, FIRMWARE, KERNEL, call_gpu, export, initialized, require_driver};
use super::output::write_out;
use crate::clock::{MILLISECOND, now};
use crate::code::{self, NvmlCode};
use crate::gpu::{FakeGpu, MIB};
use crate::host::node;
use crate::instance::ProfilingCounters;
use crate::reading::FakeReading;

/// Two samples must be further apart than this.
const MIN_SAMPLE_DISTANCE: u64 = 100 * MILLISECOND;

/// The value of a metric that failed, which a client must not use.
const GARBAGE: f64 = 42.0;

// These are the values of `nvmlGpmMetricId_t`.
const GRAPHICS_UTIL: c_uint = 1;
const SM_UTIL: c_uint = 2;
const SM_OCCUPANCY: c_uint = 3;
const ANY_TENSOR_UTIL: c_uint = 5;
const DRAM_BW_UTIL: c_uint = 10;
const FP64_UTIL: c_uint = 11;
const FP32_UTIL: c_uint = 12;
const FP16_UTIL: c_uint = 13;
const PCIE_TX_PER_SEC: c_uint = 20;
const PCIE_RX_PER_SEC: c_uint = 21;
const NVLINK_TOTAL_RX_PER_SEC: c_uint = 60;
const NVLINK_TOTAL_TX_PER_SEC: c_uint = 61;

#[derive(Clone, Copy)]
struct GpmSample {
    taken_at: u64,
    engines: &'static ProfilingCounters,
    /// This is `None` in a sample of a GPU instance, which has no traffic counters.
    whole_gpu: Option<&'static FakeGpu>,
}

/// What the caller's `nvmlGpmSample_t` points to. It is empty until a sample is taken.
type SampleBuffer = Option<GpmSample>;

impl GpmSample {
    /// The metric's mean since `earlier`, in percent or in MiB a second.
    fn metric_since(&self, earlier: &Self, id: c_uint) -> Result<f64, NvmlCode> {
        let mean = |engine: &FakeReading| engine.mean(earlier.taken_at, self.taken_at);
        let rate = |bytes: &FakeReading| Ok(bytes.rate()? / MIB as f64);
        let gpu = self.whole_gpu.ok_or(code::NOT_SUPPORTED);
        match id {
            GRAPHICS_UTIL => mean(&self.engines.graphics),
            SM_UTIL => mean(&self.engines.sm),
            SM_OCCUPANCY => mean(&self.engines.occupancy),
            ANY_TENSOR_UTIL => mean(&self.engines.tensor),
            DRAM_BW_UTIL => mean(&self.engines.dram),
            FP64_UTIL => mean(&self.engines.fp64),
            FP32_UTIL => mean(&self.engines.fp32),
            FP16_UTIL => mean(&self.engines.fp16),
            PCIE_TX_PER_SEC => rate(&gpu?.pcie_tx_bytes),
            PCIE_RX_PER_SEC => rate(&gpu?.pcie_rx_bytes),
            NVLINK_TOTAL_RX_PER_SEC => rate(&gpu?.nvlink_rx_bytes),
            NVLINK_TOTAL_TX_PER_SEC => rate(&gpu?.nvlink_tx_bytes),
            _ => Ok(f64::NAN),
        }
    }
}

fn call_gpu_with_gpm(device: nvmlDevice_t) -> Result<&'static FakeGpu, NvmlCode> {
    let gpu = call_gpu(device, FIRMWARE)?;
    if gpu.profile().has_gpm() { Ok(gpu) } else { Err(code::NOT_SUPPORTED) }
}

/// The version of a GPM struct is a plain number, without the struct's size.
fn require_version_1(version: c_uint) -> CallResult {
    if version == 1 { Ok(()) } else { Err(code::ARGUMENT_VERSION_MISMATCH) }
}

export! {
    fn nvmlGpmQueryDeviceSupport(device: nvmlDevice_t, to: *mut nvmlGpmSupport_t) {
        require_driver(520)?;
        require_version_1((*to).version)?;
        let has_gpm = call_gpu(device, KERNEL)?.profile().has_gpm();
        write_out(&raw mut (*to).isSupportedDevice, has_gpm.into())
    }

    fn nvmlGpmSampleAlloc(to: *mut *mut SampleBuffer) {
        initialized()?.unfreed_objects.add(1);
        write_out(to, Box::into_raw(Box::new(None)))
    }

    fn nvmlGpmSampleFree(buffer: *mut SampleBuffer) {
        drop(Box::from_raw(buffer));
        node().unfreed_objects.subtract(1);
        Ok(())
    }

    fn nvmlGpmSampleGet(device: nvmlDevice_t, to: *mut SampleBuffer) {
        let gpu = call_gpu_with_gpm(device)?;
        if gpu.is_mig_enabled() {
            return Err(code::NOT_SUPPORTED);
        }
        let sample = GpmSample { taken_at: now(), engines: &gpu.engines, whole_gpu: Some(gpu) };
        write_out(to, Some(sample))
    }

    fn nvmlGpmMigSampleGet(device: nvmlDevice_t, id: c_uint, to: *mut SampleBuffer) {
        let (_, instance) = call_gpu_with_gpm(device)?
            .gpu_instances()
            .find(|(_, instance)| instance.id.get() == u64::from(id))
            .ok_or(code::INVALID_ARGUMENT)?;
        let sample = GpmSample { taken_at: now(), engines: &instance.engines, whole_gpu: None };
        write_out(to, Some(sample))
    }

    fn nvmlGpmMetricsGet(request: *mut nvmlGpmMetricsGet_t) {
        let request = &mut *request;
        require_version_1(request.version)?;
        let earlier = request.sample1.cast::<SampleBuffer>().read().ok_or(code::INVALID_ARGUMENT)?;
        let later = request.sample2.cast::<SampleBuffer>().read().ok_or(code::INVALID_ARGUMENT)?;
        if later.taken_at <= earlier.taken_at + MIN_SAMPLE_DISTANCE {
            return Err(code::UNKNOWN);
        }

        for metric in &mut request.metrics[..request.numMetrics as usize] {
            let result = later.metric_since(&earlier, metric.metricId);
            metric.nvmlReturn = result.err().unwrap_or(code::SUCCESS);
            metric.value = result.unwrap_or(GARBAGE);
        }
        Ok(())
    }
}
