//! NVML: loading the library, and opening its GPUs.
//!
//! The raw bindings are used throughout. The safe wrapper allocates for field values and process
//! lists, has no fallback to older entry points, and drops newer return codes and throttle bits.

/// Calls an NVML function. A symbol that the library lacks is unsupported.
macro_rules! call {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {
        match &$nvml.library.$function {
            Ok(function) => $crate::source::nvml::status(
                $crate::watchdog::during(&stringify!($function), || function($($argument),*)),
            ),
            Err(_) => Err($crate::Unknown::Unsupported),
        }
    };
}

mod by_id;
mod events;
mod fields;
mod gpm;
mod health;
mod identity;
mod links;
mod mig;
mod processes;
mod queries;
mod version;

use std::ffi::{CStr, c_char, c_uint};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nvml_wrapper_sys::bindings as sys;

pub(crate) use self::by_id::is_in_nvml;
use self::identity::Architecture;
use self::version::Version;
use super::{Driver, Gpu, Harvest, Instance, Opened, ProcessSource, Query};
use crate::fields::FieldReading;
use crate::meter::Meters;
use crate::signal::SignalSet;
use crate::{Notice, Options, Unknown};

/// The unversioned name exists only where the development package is installed.
const LIBRARY: &str = "libnvidia-ml.so.1";

pub(crate) struct Nvml {
    library: Box<sys::NvmlLib>,
    version: Option<String>,
    /// Whether DCGM is the main source.
    is_supplement: bool,
    events: Option<events::EventSet>,
    unrepairable: Option<health::UnrepairableCall>,
}

/// The header's `NVML_STRUCT_VERSION`.
const fn struct_version<T>(version: u32) -> u32 {
    size_of::<T>() as u32 | version << 24
}

fn status(code: sys::nvmlReturn_t) -> Result<(), Unknown> {
    Err(match code {
        sys::nvmlReturn_enum_NVML_SUCCESS => return Ok(()),
        // An older driver calls a field, a sensor or a struct version that it does not know invalid.
        sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED
        | sys::nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT
        | sys::nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND
        | sys::nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH
        | sys::nvmlReturn_enum_NVML_ERROR_VGPU_ECC_NOT_SUPPORTED
        | sys::nvmlReturn_enum_NVML_ERROR_DEPRECATED => Unknown::Unsupported,
        // The second is a device cgroup's refusal.
        sys::nvmlReturn_enum_NVML_ERROR_NO_PERMISSION
        | sys::nvmlReturn_enum_NVML_ERROR_OPERATING_SYSTEM => Unknown::Denied,
        sys::nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST => Unknown::Lost,
        sys::nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED => Unknown::ResetRequired,
        sys::nvmlReturn_enum_NVML_ERROR_UNINITIALIZED
        | sys::nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED => Unknown::DriverGone,
        other => Unknown::Error(other),
    })
}

fn load(path: Option<&Path>, options: &Options) -> Result<sys::NvmlLib, String> {
    // SAFETY: loading runs the library's initialisers. It is NVIDIA's, found where the
    // administrator's loader settings put it, and the bindings match its header.
    let open = |path: &Path| unsafe { sys::NvmlLib::new(path) };
    path.map_or_else(|| super::library::load(&[LIBRARY], &options.driver_roots, open), open).map_err(|error| {
        format!(
            "cannot load NVML: {error}. Install the NVIDIA driver, or add the folder that holds \
             {LIBRARY} to LD_LIBRARY_PATH"
        )
    })
}

fn explain_failed_init(cause: Unknown) -> String {
    let advice = match cause {
        Unknown::DriverGone => {
            "the NVIDIA kernel driver is not loaded. Load it with `modprobe nvidia`"
        }
        Unknown::Denied => "permission denied. Give the agent access to /dev/nvidia*",
        Unknown::Error(sys::nvmlReturn_enum_NVML_ERROR_LIB_RM_VERSION_MISMATCH) => {
            "the library and the kernel module differ in version. Reload the module, or reboot"
        }
        other => return format!("cannot start NVML: {other}. See whether nvidia-smi works"),
    };
    format!("cannot start NVML: {advice}")
}

/// Runs a call that writes a C string into a buffer of the given length.
fn text(read: impl FnOnce(*mut c_char, c_uint) -> Result<(), Unknown>) -> Result<String, Unknown> {
    let mut buffer = [0; sys::NVML_DEVICE_UUID_V2_BUFFER_SIZE as usize];
    read(buffer.as_mut_ptr(), buffer.len() as c_uint)?;
    string(&buffer)
}

fn string(chars: &[c_char]) -> Result<String, Unknown> {
    let bytes: Vec<u8> = chars.iter().map(|char| char.to_ne_bytes()[0]).collect();
    let text = CStr::from_bytes_until_nul(&bytes).ok().filter(|text| !text.is_empty());
    Ok(text.ok_or(Unknown::OutOfRange)?.to_string_lossy().into_owned())
}

impl Nvml {
    pub(crate) fn connect(path: Option<&Path>, options: &Options) -> Result<Self, String> {
        struct Uninitialized {
            library: Box<sys::NvmlLib>,
        }
        let loaded = Uninitialized { library: Box::new(load(path, options)?) };
        // SAFETY: takes no arguments.
        unsafe { call!(loaded, nvmlInit_v2()) }.map_err(explain_failed_init)?;
        // SAFETY: `text` passes a buffer and its length.
        let version = text(|to, n| unsafe { call!(loaded, nvmlSystemGetDriverVersion(to, n)) });
        let unrepairable = health::UnrepairableCall::find(&loaded.library);
        let mut nvml = Self {
            unrepairable,
            library: loaded.library,
            version: version.ok(),
            is_supplement: options.supplement,
            events: None,
        };
        nvml.events = events::create(&nvml);
        Ok(nvml)
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        events::free(self);
        // SAFETY: pairs with the `nvmlInit_v2` in `connect`. Every `Device` holds a reference to
        // `self`, so no call is in flight.
        let _ = unsafe { call!(self, nvmlShutdown()) };
    }
}

impl Driver for Nvml {
    fn version(&self) -> Option<String> {
        self.version.clone()
    }

    fn gpu_count(&self) -> Result<u32, Unknown> {
        let mut count = 0;
        // SAFETY: the pointer is to a local of the declared type.
        unsafe { call!(self, nvmlDeviceGetCount_v2(&mut count)) }.map(|()| count)
    }

    fn open(self: Arc<Self>, index: u32) -> Result<Opened, Unknown> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a local of the declared type.
        unsafe { call!(self, nvmlDeviceGetHandleByIndex_v2(index, &mut handle)) }?;
        let info = identity::identify(&self, index, handle)?;
        let architecture = identity::architecture(&self, handle)?;
        events::register(&self, handle, &info.uuid);
        Ok((info, Box::new(Device::new(self, handle, architecture))))
    }

    fn has_processes(&self) -> bool {
        true
    }

    fn has_events(&self) -> bool {
        self.events.is_some()
    }

    fn next_event(&self, patience: Duration) -> Option<Notice> {
        events::next(self, patience)
    }
}

/// A GPU, or one of its MIG instances.
struct Device {
    nvml: Arc<Nvml>,
    /// Valid for as long as `nvml` lives. A MIG device's may go stale, which the library checks.
    handle: sys::nvmlDevice_t,
    version: Option<Version>,
    mig: mig::Role,
    architecture: Architecture,
    pcie_counts: Option<links::PcieCounts>,
    gpm: gpm::Samples,
    meters: Meters,
    nvlinks: u32,
    by_id: by_id::Memory,
}

// SAFETY: NVML is thread-safe, and only it looks behind the handles and the profiling samples.
unsafe impl Send for Device {}

impl Device {
    fn new(nvml: Arc<Nvml>, handle: sys::nvmlDevice_t, architecture: Architecture) -> Self {
        Self {
            version: nvml.version.as_deref().and_then(Version::parse),
            nvml,
            handle,
            mig: mig::Role::Whole,
            architecture,
            pcie_counts: None,
            gpm: gpm::Samples::default(),
            meters: Meters::default(),
            nvlinks: 0,
            by_id: by_id::Memory::default(),
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.gpm.free(&self.nvml);
    }
}

impl Gpu for Device {
    fn queries(&self) -> Vec<Query> {
        queries::of(self.architecture)
    }

    fn read(&mut self, query: usize, wanted: SignalSet, into: &mut Harvest) {
        (queries::QUERIES[query].1)(self, wanted, into);
    }

    fn fields(&mut self, ids: &[u16], _: Duration) -> Vec<(u16, FieldReading)> {
        ids.iter().filter_map(|&id| Some((id, by_id::read(self, id)?))).collect()
    }

    fn instances(&mut self) -> Result<Vec<Instance>, Unknown> {
        mig::instances(self)
    }

    fn process_source(&self) -> Option<Box<dyn ProcessSource>> {
        Some(Box::new(processes::Processes::of(self)))
    }
}
