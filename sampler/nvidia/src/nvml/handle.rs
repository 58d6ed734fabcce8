//! NVML's handle for a GPU or a MIG device, tied to the library that gave it out.

use std::sync::Arc;

use gpuwarden_sampler::Unknown;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings as sys;

use super::library::{Library, call_wrapper, non_empty};

#[derive(Clone)]
pub(super) struct GpuHandle {
    pub(super) library: Arc<Library>,
    /// Valid for as long as the library lives. A MIG device's may go stale, which NVML checks.
    raw: sys::nvmlDevice_t,
}

// SAFETY: NVML is thread-safe, and only it looks behind the pointer.
unsafe impl Send for GpuHandle {}

impl GpuHandle {
    pub(super) fn by_index(library: &Arc<Library>, index: u32) -> Result<Self, Unknown> {
        let device =
            call_wrapper(&"nvmlDeviceGetHandleByIndex_v2", || library.nvml.device_by_index(index))?;
        Ok(Self::from_wrapper(library, &device))
    }

    /// The MIG device in one of this GPU's slots. An empty slot is "not found".
    pub(super) fn mig_device(&self, slot: u32) -> Result<Self, Unknown> {
        let device =
            self.ask(&"nvmlDeviceGetMigDeviceHandleByIndex", |gpu| gpu.mig_device_by_index(slot))?;
        Ok(Self::from_wrapper(&self.library, &device))
    }

    fn from_wrapper(library: &Arc<Library>, device: &nvml_wrapper::Device) -> Self {
        // SAFETY: the pointer is kept together with the library that it belongs to.
        Self { library: library.clone(), raw: unsafe { device.handle() } }
    }

    pub(super) fn raw(&self) -> sys::nvmlDevice_t {
        self.raw
    }

    /// Makes a call through the wrapper. `name` is the NVML function that the wrapper calls in turn.
    pub(super) fn ask<'a, T>(
        &'a self,
        name: &'static &'static str,
        call: impl FnOnce(nvml_wrapper::Device<'a>) -> Result<T, NvmlError>,
    ) -> Result<T, Unknown> {
        // SAFETY: this library gave out the handle.
        let device = unsafe { nvml_wrapper::Device::new(self.raw, &self.library.nvml) };
        call_wrapper(name, || call(device))
    }

    pub(super) fn uuid(&self) -> Result<String, Unknown> {
        self.ask(&"nvmlDeviceGetUUID", |gpu| gpu.uuid()).and_then(non_empty)
    }

    pub(super) fn name(&self) -> Result<String, Unknown> {
        self.ask(&"nvmlDeviceGetName", |gpu| gpu.name()).and_then(non_empty)
    }
}

/// Calls a raw function that takes the handle, perhaps some selectors, and a pointer to one integer.
macro_rules! read_integer {
    ($handle:expr, $function:ident($($selector:expr),*)) => {{
        let handle = &$handle;
        let mut value = 0;
        // SAFETY: the handle is live, and the pointer is to a local of the declared type.
        let result = unsafe {
            $crate::nvml::library::call!(handle.library, $function(handle.raw(), $($selector,)* &mut value))
        };
        result.map(|()| value)
    }};
}
pub(super) use read_integer;
