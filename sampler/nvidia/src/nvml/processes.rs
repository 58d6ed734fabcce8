//! Process lists and their utilization. Each of these calls takes the driver-wide lock.

use std::ffi::c_uint;

use gpuwarden_sampler::{
    ListAnswer, ListKind, ListedProcess, ProcessList, ProcessSource, ProcessUtilization, Unknown,
};
use nvml_wrapper_sys::bindings as sys;

use super::handle::GpuHandle;
use super::library::{NOT_FOUND, call};
use super::state::{ComputeInstances, MigRole, NvmlDevice};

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

pub(super) struct NvmlProcesses {
    board: GpuHandle,
    /// `None` unless the board is in MIG mode.
    instances: Option<ComputeInstances>,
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

impl NvmlProcesses {
    pub(super) fn of(gpu: &NvmlDevice) -> Self {
        let is_long = gpu.version.is_some_and(|version| version.has_long_process_records());
        Self {
            board: gpu.handle.clone(),
            instances: match &gpu.mig {
                MigRole::Divided(instances) => Some(instances.clone()),
                MigRole::Whole | MigRole::Instance => None,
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
    fn fetch(&mut self, handle: &GpuHandle, kind: ListKind) -> Result<usize, Unknown> {
        let mut count = ProcessList::CAPACITY as c_uint;
        let buffer = self.records.as_mut_ptr().cast();
        macro_rules! newer_or_older {
            ($newer:ident, $older:ident) => {
                // SAFETY: the handle is live, and the buffer is aligned for, and holds, `count`
                // records of the longer layout.
                unsafe {
                    match call!(handle.library, $newer(handle.raw(), &mut count, buffer)) {
                        Err(Unknown::Unsupported) => {
                            call!(handle.library, $older(handle.raw(), &mut count, buffer))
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
        handle: &GpuHandle,
        instance: Option<u32>,
        kind: ListKind,
        processes: &mut Vec<ListedProcess>,
    ) -> Result<(), Unknown> {
        let count = self.fetch(handle, kind)?;
        if processes.len() + count > ProcessList::CAPACITY {
            return Err(Unknown::OutOfRange);
        }
        for record in self.records.chunks_exact(self.record_words).take(count) {
            let recorded_instance = Some(first_half(record[2])).filter(|&id| id != NO_INSTANCE);
            processes.push(ListedProcess {
                pid: first_half(record[0]),
                memory_bytes: Some(record[1]).filter(|&bytes| bytes != MEMORY_NOT_AVAILABLE),
                instance: instance.or(recorded_instance),
            });
        }
        Ok(())
    }
}

fn first_half(word: u64) -> u32 {
    let bytes = word.to_ne_bytes();
    u32::from_ne_bytes(*bytes.first_chunk().expect("four of eight bytes"))
}

impl ProcessSource for NvmlProcesses {
    fn is_divided(&self) -> bool {
        self.instances.is_some()
    }

    fn list(&mut self, kind: ListKind, processes: &mut Vec<ListedProcess>) -> ListAnswer {
        let board = self.board.clone();
        let Some(instances) = self.instances.clone() else {
            return ListAnswer { calls: 1, result: self.add_list(&board, None, kind, processes) };
        };

        let mut calls = 0;
        if self.board_lists_instances {
            calls += 1;
            let result = self.add_list(&board, None, kind, processes);
            let is_refused = result == Err(Unknown::Denied)
                || (result == Err(Unknown::Unsupported) && kind == ListKind::Compute);
            if !is_refused && processes.iter().all(|process| process.instance.is_some()) {
                return ListAnswer { calls, result };
            }
            self.board_lists_instances = false;
            processes.clear();
        }

        for part in &instances {
            calls += 1;
            let result = self.add_list(&part.handle, Some(part.gpu_instance_id), kind, processes);
            if result.is_err() {
                return ListAnswer { calls, result };
            }
        }
        ListAnswer { calls, result: Ok(()) }
    }

    fn utilization(&mut self, active: &mut Vec<ProcessUtilization>) -> Result<(), Unknown> {
        self.samples.resize(ProcessList::CAPACITY, NO_SAMPLE);
        self.samples[..self.used_samples].fill(NO_SAMPLE);
        self.used_samples = ProcessList::CAPACITY;

        let mut count = ProcessList::CAPACITY as c_uint;
        let buffer = self.samples.as_mut_ptr();
        let since = self.newest_sample_time;
        // SAFETY: the handle is live, and the buffer holds `count` samples.
        let answer = unsafe {
            call!(
                self.board.library,
                nvmlDeviceGetProcessUtilization(self.board.raw(), buffer, &mut count, since)
            )
        };
        match answer {
            // The driver has samples only of processes that have worked.
            Err(NOT_FOUND) => count = 0,
            other => other?,
        }

        self.used_samples = ProcessList::CAPACITY.min(count as usize);
        for sample in &self.samples[..self.used_samples] {
            self.newest_sample_time = self.newest_sample_time.max(sample.timeStamp);
            let engines = [sample.smUtil, sample.encUtil, sample.decUtil, sample.memUtil.min(1)];
            let percent = engines.into_iter().fold(0, u32::max).min(100);
            if percent > 0 {
                active.push(ProcessUtilization {
                    pid: sample.pid,
                    ratio: f64::from(percent) / 100.0,
                });
            }
        }
        Ok(())
    }
}
