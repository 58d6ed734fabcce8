//! Shows how much of an input has been read: as a bar on a terminal, and otherwise in the log.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use gpuwarden_model::format::percent;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tracing::info;

const FIRST_LOG_AFTER: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Dropping it takes the bar off the screen.
pub(super) struct ProgressReader {
    source: Box<dyn Read>,
    bar: ProgressBar,
    next_log_at: Instant,
}

impl ProgressReader {
    pub(super) fn new(source: Box<dyn Read>, total_bytes: Option<u64>) -> Self {
        let style = |template| ProgressStyle::with_template(template).expect("a valid template");
        let bar = match total_bytes {
            Some(total_bytes) => ProgressBar::new(total_bytes)
                .with_style(style("{wide_bar} {bytes} of {total_bytes}, {eta} left")),
            None => ProgressBar::no_length().with_style(style("{spinner} {bytes}")),
        };
        Self { source, bar, next_log_at: Instant::now() + FIRST_LOG_AFTER }
    }

    fn log_progress(&self) {
        let bytes_read = self.bar.position();
        match self.bar.length() {
            Some(total_bytes) => {
                let share = percent(bytes_read as f64 / total_bytes as f64);
                info!("read {} ({share})", HumanBytes(bytes_read));
            }
            None => info!("read {}", HumanBytes(bytes_read)),
        }
    }
}

impl Read for ProgressReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.bar.inc(length as u64);
        if self.bar.is_hidden() && Instant::now() >= self.next_log_at {
            self.next_log_at = Instant::now() + LOG_INTERVAL;
            self.log_progress();
        }
        Ok(length)
    }
}
