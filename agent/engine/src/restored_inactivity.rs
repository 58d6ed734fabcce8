//! For how long GPUs and jobs had been inactive before a restart, until each is seen again.

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Default)]
pub(crate) struct RestoredInactivity {
    pub(crate) by_name: BTreeMap<String, Duration>,
    /// The restart is unknown time, so these hold only for what is left of `MAX_UNKNOWN`.
    pub(crate) until: Duration,
}

impl RestoredInactivity {
    /// Gives out the time that was saved under that name, once.
    pub(crate) fn take(
        &mut self,
        name: impl FnOnce() -> String,
        now: Duration,
    ) -> Option<Duration> {
        if now > self.until {
            self.by_name.clear();
        }
        if self.by_name.is_empty() {
            return None;
        }
        self.by_name.remove(&name())
    }
}
