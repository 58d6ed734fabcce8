//! Asks for ECC counts at the full rate when they rise sharply, whatever the budget says.
//!
//! A storm of errors slows the driver, and it takes three rises in a row to tell it from a burst.

use std::time::Duration;

const FOLLOW_UPS: u8 = 3;

#[derive(Default)]
pub(super) struct EccWatch {
    last: Option<(Duration, f64)>,
    errors_per_second: f64,
    follow_ups_left: u8,
}

impl EccWatch {
    pub(super) fn observe(&mut self, at: Duration, corrected_errors: f64) {
        let last = self.last;
        self.last = Some((at, corrected_errors));
        let Some((then, before)) = last else { return };

        let errors_per_second = (corrected_errors - before).max(0.0) / (at - then).as_secs_f64();
        if self.follow_ups_left > 0 {
            self.follow_ups_left -= 1;
        } else if errors_per_second > 2.0 * self.errors_per_second {
            self.follow_ups_left = FOLLOW_UPS;
        }
        self.errors_per_second = errors_per_second;
    }

    pub(super) fn wants_follow_up(&self) -> bool {
        self.follow_ups_left > 0
    }
}
