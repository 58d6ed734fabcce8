//! Changes to files that must survive a crash or be safe to repeat.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use tempfile::NamedTempFile;

/// After a crash the file has either its old content or all of the new. Only its owner can read it.
pub fn replace(dir: &Path, name: &str, content: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(dir.join(name))?;
    Ok(())
}

/// Turns the error "not found" into `None`.
pub fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    unless_missing(std::fs::remove_file(path))?;
    Ok(())
}
