//! The timers of the node's rules that turn critical with time.

use std::time::Duration;

use super::anomaly::Component;
use super::rules::AnomalyKind;
use super::timer::Timer;

struct FaultTimer {
    component: Component,
    kind: AnomalyKind,
    timer: Timer,
}

/// A timer that is neither advanced nor reset keeps its time.
#[derive(Default)]
pub(crate) struct Timers(Vec<FaultTimer>);

impl Timers {
    /// Returns for how long the fault has lasted.
    pub(crate) fn advance(
        &mut self,
        now: Duration,
        component: &Component,
        kind: AnomalyKind,
    ) -> Duration {
        for fault in &mut self.0 {
            if fault.kind == kind && fault.component == *component {
                return fault.timer.advance(now);
            }
        }
        let mut timer = Timer::default();
        let lasted = timer.advance(now);
        self.0.push(FaultTimer { component: component.clone(), kind, timer });
        lasted
    }

    pub(crate) fn reset(&mut self, component: &Component, kind: AnomalyKind) {
        self.0.retain(|fault| fault.kind != kind || fault.component != *component);
    }

    pub(crate) fn forget(&mut self, component: &Component) {
        self.0.retain(|fault| fault.component != *component);
    }

    /// Takes in a fault that had lasted long enough before a restart.
    pub(crate) fn restore_expired(&mut self, component: Component, kind: AnomalyKind) {
        self.0.push(FaultTimer { component, kind, timer: Timer::EXPIRED });
    }
}
