//! Why the state folder or its database cannot be used.

use std::path::PathBuf;

use rusqlite::ErrorCode;

use crate::schema::{FIRST_VERSION, VERSION};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "it has version {version} of the schema, and this gpuwarden knows only versions {FIRST_VERSION} to {VERSION}. Run the gpuwarden that wrote it, or move the file away"
    )]
    UnknownSchema { version: u32 },
    #[error(transparent)]
    InUse(InUse),
    /// With SQLite's description of the damage.
    #[error("it is corrupt: {0}")]
    Corrupt(String),
    #[error("{0}")]
    Unusable(Box<dyn std::error::Error + Send + Sync>),
}

#[derive(Debug, thiserror::Error)]
#[error("another gpuwarden is using {}: stop it, or choose another folder with --state-dir", .0.display())]
pub struct InUse(pub(crate) PathBuf);

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // `Unknown` is SQLite's code for a missing table.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Corrupt(error.to_string())
            }
            _ => Self::Unusable(error.into()),
        }
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Unusable(error.into())
    }
}
