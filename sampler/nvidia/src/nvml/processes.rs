//! Process lists and their utilization. Each of these calls takes the driver-wide lock.

use std::ffi::c_uint;
use std::sync::Arc;

use nvml_wrapper_sys::bindings as sys;

use super::mig::{Handles, Role};
use super::{Device, Nvml};
use crate::source::{ListKind, Listed, ProcessSource};
use crate::{ProcessList, Unknown};

const RECORD_WORDS: usize = size_of::<sys::nvmlProcessInfo_t>() / size_of::<u64>();
const LONG_RECORD_WORDS: usize = RECORD_WORDS + 1;
const MEMORY_NOT_AVAILABLE: u64 = u64::MAX;
const NO_INSTANCE: u32 = u32::MAX;

const NO_SAMPLE: sys::nvmlProcessUtilizationSample_t = sys::nvmlProcessUtilizationSample_t {
    pid: 0,
    timeStamp: 0,
    smUtil: 0,
    memUtil: 0,
    encUtil: 0,
    decUtil: 0,
};

pub(super) struct Processes {
    nvml: Arc<Nvml>,
    board: sys::nvmlDevice_t,
    /// For a board in MIG mode, each compute instance's handle and GPU instance id.
    instances: Option<Handles<(sys::nvmlDevice_t, u32)>>,
    /// The board lists all of its instances' processes in one call, but only for root.
    board_lists_instances: bool,
    /// Room for either of NVML's record layouts. In both, the first word starts with the pid, the
    /// second is the memory, and the third starts with the GPU instance's id.
    records: Vec<u64>,
    record_words: usize,
    samples: Vec<sys::nvmlProcessUtilizationSample_t>,
    /// The driver has not written beyond these.
    used_samples: usize,
    newest_sample_time: u64,
}

// SAFETY: NVML is thread-safe, and only it looks behind the handles.
unsafe impl Send for Processes {}

impl Processes {
    pub(super) fn of(gpu: &Device) -> Self {
        let is_long = gpu.version.is_some_and(|version| version.has_long_process_records());
        Self {
            nvml: gpu.nvml.clone(),
            board: gpu.handle,
            instances: match &gpu.mig {
                Role::Divided(instances) => Some(instances.clone()),
                Role::Whole | Role::Instance { .. } => None,
            },
            board_lists_instances: true,
            records: vec![0; ProcessList::CAPACITY * LONG_RECORD_WORDS],
            record_words: if is_long { LONG_RECORD_WORDS } else { RECORD_WORDS },
            samples: Vec::with_capacity(ProcessList::CAPACITY),
            used_samples: 0,
            newest_sample_time: 0,
        }
    }

    /// Fills `records`, and returns how many there are.
    fn fetch(&mut self, handle: sys::nvmlDevice_t, kind: ListKind) -> Result<usize, Unknown> {
        let mut count = ProcessList::CAPACITY as c_uint;
        let to = self.records.as_mut_ptr().cast();
        macro_rules! newer_or_older {
            ($newer:ident, $older:ident) => {
                // SAFETY: the handle is live, and the buffer is aligned for, and holds, `count`
                // records of the longer layout.
                unsafe {
                    match call!(self.nvml, $newer(handle, &mut count, to)) {
                        Err(Unknown::Unsupported) => {
                            call!(self.nvml, $older(handle, &mut count, to))
                        }
                        answer => answer,
                    }
                }
            };
        }
        match kind {
            ListKind::Compute => newer_or_older!(
                nvmlDeviceGetComputeRunningProcesses_v3,
                nvmlDeviceGetComputeRunningProcesses_v2
            ),
            ListKind::Graphics => newer_or_older!(
                nvmlDeviceGetGraphicsRunningProcesses_v3,
                nvmlDeviceGetGraphicsRunningProcesses_v2
            ),
            ListKind::Mps => newer_or_older!(
                nvmlDeviceGetMPSComputeRunningProcesses_v3,
                nvmlDeviceGetMPSComputeRunningProcesses_v2
            ),
        }?;
        Ok(count as usize)
    }

    /// `instance` is the id of the GPU instance that `handle` belongs to.
    fn add_list(
        &mut self,
        handle: sys::nvmlDevice_t,
        instance: Option<u32>,
        kind: ListKind,
        into: &mut Vec<Listed>,
    ) -> Result<(), Unknown> {
        let count = self.fetch(handle, kind)?;
        if into.len() + count > ProcessList::CAPACITY {
            return Err(Unknown::OutOfRange);
        }
        for record in self.records.chunks_exact(self.record_words).take(count) {
            let recorded_instance = Some(first_half(record[2])).filter(|&id| id != NO_INSTANCE);
            into.push(Listed {
                pid: first_half(record[0]),
                memory_bytes: Some(record[1]).filter(|&bytes| bytes != MEMORY_NOT_AVAILABLE),
                instance: instance.or(recorded_instance),
            });
        }
        Ok(())
    }
}

fn first_half(word: u64) -> u32 {
    let [a, b, c, d, ..] = word.to_ne_bytes();
    u32::from_ne_bytes([a, b, c, d])
}

impl ProcessSource for Processes {
    fn is_divided(&self) -> bool {
        self.instances.is_some()
    }

    fn list(&mut self, kind: ListKind, into: &mut Vec<Listed>) -> (u32, Result<(), Unknown>) {
        let Some(instances) = self.instances.clone() else {
            return (1, self.add_list(self.board, None, kind, into));
        };
        let mut calls = 0;
        if self.board_lists_instances {
            calls += 1;
            let answer = self.add_list(self.board, None, kind, into);
            let is_refused = answer == Err(Unknown::Denied)
                || (answer == Err(Unknown::Unsupported) && kind == ListKind::Compute);
            if !is_refused && into.iter().all(|process| process.instance.is_some()) {
                return (calls, answer);
            }
            self.board_lists_instances = false;
            into.clear();
        }
        for (handle, id) in instances {
            calls += 1;
            if let Err(cause) = self.add_list(handle, Some(id), kind, into) {
                return (calls, Err(cause));
            }
        }
        (calls, Ok(()))
    }

    fn utilization(&mut self, into: &mut Vec<(u32, f64)>) -> Result<(), Unknown> {
        self.samples.resize(ProcessList::CAPACITY, NO_SAMPLE);
        self.samples[..self.used_samples].fill(NO_SAMPLE);
        self.used_samples = ProcessList::CAPACITY;
        let mut count = ProcessList::CAPACITY as c_uint;
        let to = self.samples.as_mut_ptr();
        let since = self.newest_sample_time;
        // SAFETY: the handle is live, and the buffer holds `count` samples.
        let answer = unsafe {
            call!(self.nvml, nvmlDeviceGetProcessUtilization(self.board, to, &mut count, since))
        };
        match answer {
            // The driver has samples only of processes that have worked.
            Err(Unknown::Error(sys::nvmlReturn_enum_NVML_ERROR_NOT_FOUND)) => count = 0,
            other => other?,
        }
        self.used_samples = ProcessList::CAPACITY.min(count as usize);
        for sample in &self.samples[..self.used_samples] {
            self.newest_sample_time = self.newest_sample_time.max(sample.timeStamp);
            let engines = [sample.smUtil, sample.encUtil, sample.decUtil, sample.memUtil.min(1)];
            let percent = engines.into_iter().fold(0, u32::max).min(100);
            if percent > 0 {
                into.push((sample.pid, f64::from(percent) / 100.0));
            }
        }
        Ok(())
    }
}
