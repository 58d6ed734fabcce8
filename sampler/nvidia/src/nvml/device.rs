//! Offers a GPU or a MIG instance to the sampler.

use std::time::Duration;

use gpuwarden_sampler::{
    Device, FieldReading, OpenedInstance, ProcessSource, Query, SignalSet, TickOutput, Unknown,
};

use super::processes::NvmlProcesses;
use super::state::NvmlDevice;
use super::{dcgm_fields, mig, queries};

impl Device for NvmlDevice {
    fn queries(&self) -> Vec<Query> {
        queries::for_architecture(self.architecture)
    }

    fn read(&mut self, query: usize, wanted: SignalSet, output: &mut TickOutput) {
        (queries::QUERIES[query].read)(self, wanted, output);
    }

    fn fields(&mut self, ids: &[u16], _: Duration) -> Vec<(u16, FieldReading)> {
        ids.iter().filter_map(|&id| Some((id, dcgm_fields::read(self, id)?))).collect()
    }

    fn instances(&mut self) -> Result<Vec<OpenedInstance>, Unknown> {
        mig::open_instances(self)
    }

    fn process_source(&self) -> Option<Box<dyn ProcessSource>> {
        Some(Box::new(NvmlProcesses::of(self)))
    }
}
