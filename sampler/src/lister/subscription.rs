//! What a GPU's worker tells the lister after each tick.

use std::sync::atomic::AtomicBool;

/// A GPU's processes are listed for as long as its worker holds this.
#[derive(Default)]
pub(crate) struct Subscription {
    pub(super) is_alive: AtomicBool,
    pub(super) memory_has_changed: AtomicBool,
}
