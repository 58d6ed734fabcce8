//! Tells a script from a manifest.

use std::path::Path;

use gpuwarden_io::decode;

use crate::request::{JobRequest, LintContext, LintError};
use crate::{manifest, sbatch};

/// What the file at `path`, which holds `bytes`, asks of its scheduler.
pub fn read_requests(
    path: &Path,
    bytes: &[u8],
    context: &LintContext,
) -> Result<Vec<JobRequest>, LintError> {
    let text = decode::lossy(bytes).replace("\r\n", "\n").replace('\r', "\n");
    if text.contains('\0') {
        return Err(LintError::NotText);
    }

    let is_script = match path.extension().and_then(|extension| extension.to_str()) {
        Some("yaml" | "yml" | "json") => false,
        Some("sh" | "sbatch" | "slurm") => true,
        _ => text.starts_with("#!") || text.lines().any(|line| line.starts_with("#SBATCH")),
    };
    if is_script { sbatch::read(path, &text, context) } else { manifest::read(&text, context) }
}
