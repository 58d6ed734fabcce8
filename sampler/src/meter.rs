//! Turns a link's byte counter or its rate into one total that starts at zero and never falls.

use std::time::Duration;

use crate::{Signal, Unknown};

/// Ten times the fastest link.
const MAX_BYTES_PER_SECOND: f64 = 1e13;

/// What that would carry in the longest time between two readings.
const MAX_RISE: f64 = MAX_BYTES_PER_SECOND * 600.0;

/// The bytes that one link has carried in one direction.
#[derive(Default)]
pub struct Meter {
    total: f64,
    last_count: Option<u64>,
}

/// A meter for each of [`Signal::TRAFFIC`].
#[derive(Default)]
pub struct Meters([Meter; Signal::TRAFFIC.len()]);

impl Meters {
    /// The signal's meter, or `None` if the signal does not count traffic.
    pub fn of(&mut self, signal: Signal) -> Option<&mut Meter> {
        let position = Signal::TRAFFIC.iter().position(|&traffic| traffic == signal)?;
        Some(&mut self.0[position])
    }
}

impl Meter {
    /// Adds what a rate in bytes per second carries in `span`, and returns the total.
    pub fn add_rate(&mut self, per_second: f64, span: Duration) -> Result<f64, Unknown> {
        if !(0.0..=MAX_BYTES_PER_SECOND).contains(&per_second) {
            return Err(Unknown::OutOfRange);
        }
        self.last_count = None;
        self.total += (per_second * span.as_secs_f64()).round();
        Ok(self.total)
    }

    /// Adds the rise of a counter that counts in `unit` bytes, and returns the total. A counter
    /// that falls has been reset.
    pub fn add_count(&mut self, count: u64, unit: f64) -> Result<f64, Unknown> {
        let rise = self.last_count.map_or(0, |last| count.saturating_sub(last));
        self.last_count = Some(count);
        let bytes = rise as f64 * unit;
        if bytes > MAX_RISE || count >= i64::MAX as u64 {
            return Err(Unknown::OutOfRange);
        }
        self.total += bytes;
        Ok(self.total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_is_rebased_and_a_blank_discarded() {
        let mut meter = Meter::default();
        let totals = [900, 901, 3, 5, u64::MAX, 6, 7].map(|count| meter.add_count(count, 10.0));
        let blank = Err(Unknown::OutOfRange);
        assert_eq!(totals, [Ok(0.0), Ok(10.0), Ok(10.0), Ok(30.0), blank, Ok(30.0), Ok(40.0)]);
        assert_eq!(meter.add_rate(2f64.powi(47), Duration::from_secs(1)), blank);
    }
}
