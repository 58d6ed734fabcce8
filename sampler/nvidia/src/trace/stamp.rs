//! Timestamps, as nvidia-smi prints them or a spreadsheet rewrites them.
//!
//! Only the time between two stamps matters, so the time zone is never needed, and whether the day
//! or the month comes first matters only when the date changes.

use jiff::civil::Date;

pub(super) const SECOND: i64 = 1_000_000;
const MINUTE: i64 = 60 * SECOND;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;

/// All times are in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// Read with the month first, and with the day first. They are equal if only one is possible.
    candidates: [i64; 2],
    /// The period after which a stamp without a date starts again.
    pub(super) wraps_after: Option<i64>,
    /// The smallest step that its digits can show.
    pub(super) resolution: i64,
}

impl Stamp {
    pub(super) fn parse(text: &str) -> Option<Self> {
        if !text.contains(':') {
            return Self::from_number(text);
        }
        match text.split_once([' ', 'T', '\u{a0}']).filter(|(date, _)| !date.contains(':')) {
            Some((date, time)) => {
                let (time, resolution) = time_of_day(time.trim())?;
                let candidates = days(date.trim_end_matches(','))?.map(|days| days * DAY + time);
                Some(Self { candidates, wraps_after: None, resolution })
            }
            // Excel shows a time with milliseconds as mm:ss.0, and saves what it shows.
            None if text.matches(':').count() == 1 && text.contains(['.', ',']) => {
                let (time, resolution) = time_of_day(&format!("0:{text}"))?;
                Some(Self { candidates: [time; 2], wraps_after: Some(HOUR), resolution })
            }
            None => {
                let (time, resolution) = time_of_day(text)?;
                Some(Self { candidates: [time; 2], wraps_after: Some(DAY), resolution })
            }
        }
    }

    /// A spreadsheet's count of days, or Unix time in seconds, milli-, micro- or nanoseconds.
    fn from_number(text: &str) -> Option<Self> {
        let (whole, _) = text.split_once(['.', ',']).unwrap_or((text, ""));
        let (time, resolution) = match whole.len() {
            5 => scaled(text, DAY)?,
            10 => scaled(text, SECOND)?,
            13 => scaled(text, 1_000)?,
            16 => scaled(text, 1)?,
            19 => scaled(text.get(..16)?, 1)?,
            _ => return None,
        };
        Some(Self { candidates: [time; 2], wraps_after: None, resolution })
    }

    /// The time from `earlier` to this stamp. `None` if it depends on how the dates are read.
    pub(super) fn since(&self, earlier: &Self) -> Option<i64> {
        let [a, b] = [0, 1].map(|order| self.candidates[order] - earlier.candidates[order]);
        match self.wraps_after {
            // A step back of more than a minute is taken for a turn of the hour or the day.
            Some(period) => Some((a + MINUTE).rem_euclid(period) - MINUTE),
            None if a == b => Some(a),
            None => [a, b].into_iter().find(|step| step.abs() < 2 * DAY),
        }
    }
}

fn integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}

/// A decimal number times `unit`, and the worth of its last digit.
fn scaled(text: &str, unit: i64) -> Option<(i64, i64)> {
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    let time = integer(whole)?.checked_mul(unit)?;
    if fraction.is_empty() {
        return Some((time, unit));
    }
    let fraction = fraction.get(..fraction.len().min(15))?;
    let digit = unit as f64 / 10f64.powi(fraction.len() as i32);
    Some((time.checked_add((integer(fraction)? as f64 * digit).round() as i64)?, digit as i64))
}

/// Days since 1970, with the month first and with the day first.
fn days(text: &str) -> Option<[i64; 2]> {
    let mut parts = text.split(['/', '-', '.']).map(integer);
    let (a, b, c) = (parts.next()??, parts.next()??, parts.next()??);
    let count = |year: i64, month: i64, day: i64| {
        let date = Date::new(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?);
        Some(date.ok()?.duration_since(Date::constant(1970, 1, 1)).as_hours() / 24)
    };
    if a > 31 {
        return count(a, b, c).map(|days| [days; 2]);
    }
    let year = if c < 100 { c + 2000 } else { c };
    let (month_first, day_first) = (count(year, a, b), count(year, b, a));
    Some([month_first.or(day_first)?, day_first.or(month_first)?])
}

/// `h:mm[:ss[.fff]]`, then perhaps AM, PM or a zone offset. Returns the time and its resolution.
fn time_of_day(text: &str) -> Option<(i64, i64)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c)).unwrap_or(text.len());
    let mut parts = text[..end].splitn(3, ':');
    let (hour, minute) = (integer(parts.next()?)?, integer(parts.next()?)?);
    let (seconds, resolution) = parts.next().map_or(Some((0, MINUTE)), |s| scaled(s, SECOND))?;
    if hour > 23 || minute > 59 || seconds >= 61 * SECOND {
        return None;
    }
    let start_of_hour = match text[end..].trim() {
        "" | "Z" | "UTC" => hour * HOUR,
        "AM" | "am" => hour % 12 * HOUR,
        "PM" | "pm" => (hour % 12 + 12) * HOUR,
        zone => {
            let offset = zone.replace(':', "").parse::<i16>().ok().filter(|_| zone.len() >= 5)?;
            (hour - i64::from(offset / 100)) * HOUR - i64::from(offset % 100) * MINUTE
        }
    };
    Some((start_of_hour + minute * MINUTE + seconds, resolution))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(from: &str, to: &str) -> Option<i64> {
        Stamp::parse(to).expect(to).since(&Stamp::parse(from).expect(from))
    }

    #[test]
    fn every_spelling_steps_across_midnight() {
        for (from, to) in [
            ("2026/07/31 23:59:59.750", "2026/08/01 00:00:00.250"),
            ("2026-07-31T23:59:59.75Z", "2026-08-01T02:00:00.25+02:00"),
            ("7/3/2026 11:59:59.75 PM", "7/4/2026 12:00:00.25 AM"),
            ("03.07.26 23:59:59,750", "04.07.26 00:00:00,250"),
            ("12/07/2026 23:59:59.75", "13/07/2026 00:00:00.25"),
            ("23:59:59.750", "0:00:00.250"),
            ("59:59.7", "00:00.2"),
            ("46234.99999710648", "46235.00000289352"),
            ("1785542399.75", "1785542400.25"),
            ("1785542399750", "1785542400250"),
        ] {
            assert_eq!(step(from, to), Some(SECOND / 2), "{from} to {to}");
        }
    }

    #[test]
    fn a_step_that_depends_on_the_order_of_day_and_month_is_not_guessed() {
        assert_eq!(step("01/02/2026 10:00:00", "01/06/2026 10:00:00"), None);
    }

    #[test]
    fn impossible_times_are_refused() {
        for text in ["2026/02/30 10:00:00", "2026/07/03 25:00:00", "1.69E+15", "2026/07/03", "soon"]
        {
            assert_eq!(Stamp::parse(text), None, "{text}");
        }
    }
}
