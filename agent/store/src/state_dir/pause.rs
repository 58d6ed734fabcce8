//! The file that keeps a pause. It holds for one boot, since a reboot ends what a pause is for.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use gpuwarden_io::clock::uptime;
use serde::{Deserialize, Serialize};

const FILE: &str = "paused";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    boot_id: String,
    /// Seconds since boot, which no change of the wall clock moves.
    until_uptime_seconds: Option<f64>,
}

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

impl Record {
    pub fn new(span: Option<Duration>) -> Self {
        let until_uptime_seconds = span.map(|span| uptime() + span.as_secs_f64());
        Self { version: VERSION, boot_id: boot_id(), until_uptime_seconds }
    }

    /// The pause that holds now. A file that makes no sense is one with no end, since someone
    /// may be working on the driver.
    pub fn load(dir: &Path) -> Option<Self> {
        let path = dir.join(FILE);
        let bytes = gpuwarden_io::input::read(&path).ok()?;
        let record =
            serde_json::from_slice(&bytes).ok().filter(|own: &Self| own.version == VERSION);
        let record = record.unwrap_or_else(|| {
            tracing::warn!("{} cannot be understood, and counts as a pause", path.display());
            Self::new(None)
        });
        (record.boot_id == boot_id() && record.left() != Some(Duration::ZERO)).then_some(record)
    }

    /// `None` if it has no end.
    pub fn left(&self) -> Option<Duration> {
        Duration::try_from_secs_f64((self.until_uptime_seconds? - uptime()).max(0.0)).ok()
    }

    pub fn save(&self, dir: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        // So that a crash leaves the old boot's id, and not an empty file.
        file.as_file().sync_all()?;
        file.persist(dir.join(FILE)).map(drop).map_err(|failed| failed.error)
    }

    pub fn remove(dir: &Path) -> io::Result<()> {
        std::fs::remove_file(dir.join(FILE))
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_version_1_holds_until_its_end_or_a_reboot_and_a_garbled_one_holds() {
        let dir = tempfile::tempdir().unwrap();
        let holds = |text: &str| {
            std::fs::write(dir.path().join(FILE), text).unwrap();
            Record::load(dir.path()).map(|record| record.left().is_some())
        };
        let file = |boot: &str, until| {
            format!(r#"{{"version":1,"boot_id":"{boot}","until_uptime_seconds":{until}}}"#)
        };
        assert_eq!(holds(&file(&boot_id(), "null")), Some(false));
        assert_eq!(holds(&file(&boot_id(), "1e10")), Some(true));
        assert_eq!(holds(&file(&boot_id(), "0.5")), None);
        assert_eq!(holds(&file("another", "null")), None);
        assert_eq!(holds("{"), Some(false));
    }
}
