//! The file that keeps a pause. It holds for one boot, since a reboot ends what a pause is for.

use std::io;
use std::path::Path;
use std::time::Duration;

use gpuwarden_io::clock::{self, uptime};
use gpuwarden_io::{files, input};
use serde::{Deserialize, Serialize};

const FILE: &str = "paused";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PauseRecord {
    version: u32,
    boot_id: String,
    /// Seconds since boot, which no change of the wall clock moves.
    until_uptime_seconds: Option<f64>,
}

fn boot_id() -> String {
    clock::boot_id(Path::new("/proc")).unwrap_or_default()
}

impl PauseRecord {
    pub fn new(span: Option<Duration>) -> Self {
        let until_uptime_seconds = span.map(|span| uptime() + span.as_secs_f64());
        Self { version: VERSION, boot_id: boot_id(), until_uptime_seconds }
    }

    /// The pause that holds now. A file that makes no sense is one with no end, since someone
    /// may be working on the driver.
    pub fn load(dir: &Path) -> Option<Self> {
        let path = dir.join(FILE);
        let bytes = input::read(&path).ok()?;
        let record = match serde_json::from_slice::<Self>(&bytes) {
            Ok(record) if record.version == VERSION => record,
            _ => {
                tracing::warn!("{} cannot be understood, and counts as a pause", path.display());
                Self::new(None)
            }
        };
        let is_over = record.boot_id != boot_id() || record.left() == Some(Duration::ZERO);
        (!is_over).then_some(record)
    }

    /// `None` if it has no end.
    pub fn left(&self) -> Option<Duration> {
        Duration::try_from_secs_f64((self.until_uptime_seconds? - uptime()).max(0.0)).ok()
    }

    pub fn save(&self, dir: &Path) -> io::Result<()> {
        files::replace(dir, FILE, &serde_json::to_vec(self)?)
    }

    pub fn remove(dir: &Path) -> io::Result<()> {
        files::remove_if_present(&dir.join(FILE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_text(text: &str) -> Option<PauseRecord> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE), text).unwrap();
        PauseRecord::load(dir.path())
    }

    fn load_version_1(boot_id: &str, until: &str) -> Option<PauseRecord> {
        load_text(&format!(
            r#"{{"version":1,"boot_id":"{boot_id}","until_uptime_seconds":{until}}}"#
        ))
    }

    #[test]
    fn a_pause_without_an_end_holds() {
        assert_eq!(load_version_1(&boot_id(), "null").unwrap().left(), None);
    }

    #[test]
    fn a_pause_holds_until_its_end() {
        assert!(load_version_1(&boot_id(), "1e10").unwrap().left().is_some());
        assert_eq!(load_version_1(&boot_id(), "0.5"), None);
    }

    #[test]
    fn a_reboot_ends_a_pause() {
        assert_eq!(load_version_1("another boot", "null"), None);
    }

    #[test]
    fn a_garbled_file_is_a_pause_without_an_end() {
        assert_eq!(load_text("{").unwrap().left(), None);
    }
}
