//! The driver versions at which NVML changed the meaning of something without renaming it.

/// The first two parts of a driver's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(u32, u32);

impl Version {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('.').map(str::parse);
        Some(Self(parts.next()?.ok()?, parts.next()?.ok()?))
    }

    /// The first of three field ids: software thermal, hardware thermal and power brake time.
    ///
    /// They arrived as 251 in CUDA 12.9's header (driver 575) and moved to 269 in 13.0 update 1.
    /// Before and after that span, 251 to 253 are power smoothing settings.
    pub(super) fn first_slowdown_field(self) -> Option<u32> {
        if self >= Self(580, 82) {
            Some(269)
        } else if self >= Self(575, 0) {
            Some(251)
        } else {
            None
        }
    }

    /// Drivers 535.43 to 535.86 write process records of 32 bytes in place of 24.
    pub(super) fn has_long_process_records(self) -> bool {
        (Self(535, 0)..Self(535, 98)).contains(&self)
    }
}
