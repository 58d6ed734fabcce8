//! DCGM's C interface. The layouts are the same in versions 3.3 and 4.6.

use std::ffi::{CStr, c_char, c_int};

use gpuwarden_sampler::{FieldValue, Unknown, watch_call};

/// The engine's handle, or a group's id.
pub(super) type Handle = usize;

pub(super) const MAX_GPUS: usize = 32;
pub(super) const AUTOMATIC: c_int = 1;
pub(super) const EMPTY_GROUP: c_int = 1;
/// Read from the cache.
pub(super) const CACHED: u32 = 0;
/// Read from the driver, and not from the cache.
pub(super) const LIVE: u32 = 1;

pub(super) const GPU: u32 = 1;
pub(super) const GPU_INSTANCE: u32 = 4;
pub(super) const COMPUTE_INSTANCE: u32 = 5;

pub(super) const BAD_PARAMETER: Unknown = Unknown::Error(1);
pub(super) const NO_DATA: c_int = -14;
pub(super) const STALE_DATA: c_int = -15;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Entity {
    pub(super) kind: u32,
    pub(super) id: u32,
}

impl Entity {
    /// For the fields that are about the whole node.
    pub(super) const NONE: Self = Self { kind: 0, id: 0 };
}

#[repr(C)]
pub(super) struct ConnectParams {
    pub(super) version: u32,
    pub(super) persist: u32,
    pub(super) timeout_milliseconds: u32,
    pub(super) is_unix_socket: u32,
}

#[repr(C)]
#[derive(Clone)]
pub(super) struct RawValue {
    version: u32,
    entity: Entity,
    pub(super) field: u16,
    kind: u16,
    pub(super) status: c_int,
    unused: u32,
    pub(super) timestamp: i64,
    value: [u8; 4096],
}

#[repr(C)]
pub(super) struct MigEntry {
    pub(super) entity: Entity,
    pub(super) parent: Entity,
    gpu_uuid: [u8; 128],
    gpu_index: u32,
    pub(super) instance_id: u32,
    compute_instance_id: u32,
    profile_id: u32,
    pub(super) slices: u32,
}

#[repr(C)]
pub(super) struct Hierarchy {
    version: u32,
    count: u32,
    entries: [MigEntry; MAX_GPUS * 14],
}

/// The header's `MAKE_DCGM_VERSION`.
pub(super) const fn version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}

// As gcc computes them from DCGM's headers.
const _: () = {
    use std::mem::offset_of;
    assert!(version::<ConnectParams>(2) == 0x0200_0010);
    assert!(version::<RawValue>(2) == 0x0200_1020);
    assert!(offset_of!(RawValue, field) == 12 && offset_of!(RawValue, status) == 16);
    assert!(offset_of!(RawValue, timestamp) == 24 && offset_of!(RawValue, value) == 32);
    assert!(version::<Hierarchy>(2) == 0x0201_1f08);
    assert!(offset_of!(MigEntry, instance_id) == 148 && offset_of!(MigEntry, slices) == 160);
};

pub(super) fn status(code: c_int) -> Result<(), Unknown> {
    Err(match code {
        0 => return Ok(()),
        // Unsupported; an unknown version, field or function; no module; no profiling; too many passes.
        -6 | -12 | -13 | -20 | -22 | -33 | -36 | -38 => Unknown::Unsupported,
        -17 | -29 => Unknown::Denied,
        -18 => Unknown::Lost,
        -19 => Unknown::ResetRequired,
        // Not initialised, no connection, no NVML.
        -10 | -21 | -56 => Unknown::DriverGone,
        -34 => Unknown::InUse,
        other => Unknown::Error(other.unsigned_abs()),
    })
}

impl RawValue {
    pub(super) const EMPTY: Self = Self {
        version: version::<Self>(2),
        entity: Entity::NONE,
        field: 0,
        kind: 0,
        status: NO_DATA,
        unused: 0,
        timestamp: 0,
        value: [0; _],
    };

    fn first_word(&self) -> [u8; 8] {
        *self.value.first_chunk().expect("eight of 4096 bytes")
    }

    /// A blank is one of the values from a marker near the top of the type, and tells why.
    pub(super) fn number(&self) -> Result<f64, Unknown> {
        status(self.status)?;
        let integer = i64::from_ne_bytes(self.first_word());
        let double = f64::from_ne_bytes(self.first_word());
        let blank = match (self.kind as u8, integer) {
            (b'i', 0x7fff_fff0..=0x7fff_ffff | 0x7fff_ffff_ffff_fff0..) => integer & 0xf,
            (b'i', _) => return Ok(integer as f64),
            (b'd', _) if double >= 2f64.powi(47) => (double - 2f64.powi(47)) as i64,
            (b'd', _) => return Ok(double),
            _ => return Err(Unknown::OutOfRange),
        };
        Err(match blank {
            1 | 2 => Unknown::Unsupported,
            3 => Unknown::Denied,
            _ => Unknown::OutOfRange,
        })
    }

    pub(super) fn field_value(&self) -> Result<FieldValue, Unknown> {
        match self.kind as u8 {
            b's' => self.text().map(FieldValue::Text),
            b'd' => self.number().map(FieldValue::Double),
            _ => self.number().map(FieldValue::Integer),
        }
    }

    /// The bits of an integer, which a double could not all hold.
    pub(super) fn mask(&self) -> Result<u64, Unknown> {
        self.number().map(|_| u64::from_ne_bytes(self.first_word()))
    }

    pub(super) fn text(&self) -> Result<String, Unknown> {
        status(self.status)?;
        if self.kind != u16::from(b's') {
            return Err(Unknown::OutOfRange);
        }
        let text = CStr::from_bytes_until_nul(&self.value).map_err(|_| Unknown::OutOfRange)?;
        match &*text.to_string_lossy() {
            "<<<NOT_PERM>>>" => Err(Unknown::Denied),
            blank if blank.is_empty() || blank.starts_with("<<<") => Err(Unknown::Unsupported),
            text => Ok(text.into()),
        }
    }
}

impl Hierarchy {
    pub(super) fn new() -> Box<Self> {
        // SAFETY: it holds only numbers.
        unsafe { Box::new_zeroed().assume_init() }
    }

    /// The engine's answer zeroes the version, so each call needs it anew.
    pub(super) fn emptied(&mut self) -> &mut Self {
        self.version = version::<Self>(2);
        self.count = 0;
        self
    }

    pub(super) fn children(&self, parent: Entity, kind: u32) -> impl Iterator<Item = &MigEntry> {
        let entries = self.entries.iter().take(self.count as usize);
        entries.filter(move |entry| entry.parent == parent && entry.entity.kind == kind)
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
            _library: libloading::Library,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            pub(super) fn open(path: &std::path::Path) -> Result<Self, libloading::Error> {
                // SAFETY: loading runs the library's initialisers. It is NVIDIA's, found where
                // the administrator's loader settings put it, and these types are its header's.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    Ok(Self {
                        $($name: library.get(stringify!($name).as_bytes()).ok().map(|found| *found),)*
                        _library: library,
                    })
                }
            }

            $(
                /// # Safety
                /// Each pointer is valid as `dcgm_agent.h` describes it.
                pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Unknown> {
                    let function = self.$name.ok_or(Unknown::Unsupported)?;
                    // SAFETY: by this function's contract, and the library is still loaded.
                    status(watch_call(&stringify!($name), || unsafe { function($($argument),*) }))
                }
            )*
        }
    };
}

functions! {
    dcgmInit();
    dcgmShutdown();
    dcgmStartEmbedded(mode: c_int, engine: *mut Handle);
    dcgmStopEmbedded(engine: Handle);
    dcgmConnect_v2(address: *const c_char, params: *mut ConnectParams, engine: *mut Handle);
    dcgmDisconnect(engine: Handle);
    dcgmGetAllSupportedDevices(engine: Handle, ids: *mut u32, count: *mut c_int);
    dcgmGetGpuInstanceHierarchy(engine: Handle, hierarchy: *mut Hierarchy);
    dcgmGroupCreate(engine: Handle, kind: c_int, name: *const c_char, group: *mut Handle);
    dcgmGroupAddEntity(engine: Handle, group: Handle, kind: u32, id: u32);
    dcgmGroupDestroy(engine: Handle, group: Handle);
    dcgmFieldGroupCreate(engine: Handle, count: c_int, ids: *const u16, name: *const c_char, fields: *mut Handle);
    dcgmFieldGroupDestroy(engine: Handle, fields: Handle);
    dcgmWatchFields(engine: Handle, group: Handle, fields: Handle, microseconds: i64, keep_seconds: f64, keep: c_int);
    dcgmUnwatchFields(engine: Handle, group: Handle, fields: Handle);
    dcgmUpdateAllFields(engine: Handle, wait: c_int);
    dcgmEntitiesGetLatestValues(
        engine: Handle, entities: *const Entity, entity_count: u32,
        ids: *const u16, id_count: u32, flags: u32, values: *mut RawValue
    );
}

#[cfg(test)]
#[test]
fn a_blank_of_either_width_is_no_number() {
    let read = |integer: i64| {
        let mut value = RawValue { kind: b'i'.into(), status: 0, ..RawValue::EMPTY };
        value.value[..8].copy_from_slice(&integer.to_ne_bytes());
        value.number().ok()
    };
    for below in 0..16 {
        assert_eq!(read(i64::from(i32::MAX) - below), None);
        assert_eq!(read(i64::MAX - below), None);
    }
    assert_eq!(read(1 << 31), Some(2f64.powi(31)));
}
