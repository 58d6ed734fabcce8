//! Xids, the driver's reports of faults. The sampler defines them, so that a vendor's crate can
//! classify them.

pub use gpuwarden_sampler::{XidClass, XidOrigin, XidReport};
