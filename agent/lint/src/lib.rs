//! Checks a job before it is submitted. The rules here are those that both schedulers share.

mod manifest;
mod options;
mod sbatch;
#[cfg(test)]
mod tests;

use std::path::Path;

use gpuwarden_config::OwnersSettings;
use gpuwarden_model::finding::LIKELY_OOM;
use gpuwarden_model::format::gibibytes;
use gpuwarden_model::history::{PastRun, RunQuery};

/// Older ones may be of other code.
const RECENT_RUNS: usize = 5;

/// Commands that wait for a person.
const SESSIONS: &str = r"\b(jupyter[ -](lab|notebook|server)|jupyterhub-singleuser|start-notebook|code-server|code tunnel|rserver|sshd|sleep inf(inity)?|tail -f /dev/null)\b";

pub struct LintContext<'a> {
    pub owners: &'a OwnersSettings,
    pub gpus_per_node: Option<u32>,
    pub user: String,
    pub variable: fn(&str) -> Option<String>,
}

pub struct Remark {
    /// A line's number, or an object's kind and name.
    pub place: String,
    pub kind: &'static str,
    pub text: String,
    /// With none it is only a note, and no finding.
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct JobRequest {
    place: String,
    /// The types of GPU or the resources that it asks for.
    asks_for: Vec<String>,
    pub history: Option<RunQuery>,
    pub remarks: Vec<Remark>,
}

/// Whether that value of `NVIDIA_VISIBLE_DEVICES` has the runtime hand over GPUs.
fn takes_gpus(value: &str) -> bool {
    !["", "void", "none"].contains(&value.trim()) && !value.contains('$')
}

pub fn check(path: &Path, bytes: &[u8], site: &LintContext) -> Result<Vec<JobRequest>, String> {
    if bytes.contains(&0) {
        return Err("it is not plain text: save it as UTF-8".into());
    }
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n").replace('\r', "\n");
    let text = text.trim_start_matches('\u{feff}');
    let is_script = text.starts_with("#!") || text.lines().any(|line| line.starts_with("#SBATCH"));
    match path.extension().and_then(|own| own.to_str()) {
        Some("yaml" | "yml" | "json") => manifest::check(text, site),
        Some("sh" | "sbatch" | "slurm") => sbatch::check(path, text, site),
        _ if is_script => sbatch::check(path, text, site),
        _ => manifest::check(text, site),
    }
}

impl JobRequest {
    fn find(
        &mut self,
        place: impl ToString,
        kind: &'static str,
        text: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.remarks.push(Remark {
            place: place.to_string(),
            kind,
            text: text.into(),
            fix: Some(fix.into()),
        });
    }

    fn note(&mut self, place: impl ToString, text: String) {
        self.remarks.push(Remark { place: place.to_string(), kind: "note", text, fix: None });
    }

    /// Adds what its earlier runs tell. The oldest comes first.
    pub fn recall(&mut self, runs: &[PastRun]) {
        let (runs, place) = (&runs[runs.len().saturating_sub(RECENT_RUNS)..], self.place.clone());
        let found = |run: &PastRun, kind| {
            run.findings.iter().find(|own| own.0 == kind).map(|own| own.1.clone())
        };
        let peak = runs.iter().filter_map(|run| run.amounts.peak_memory_bytes).reduce(f64::max);
        let last =
            if runs.len() == 1 { "last run".into() } else { format!("last {} runs", runs.len()) };
        if let Some(peak) = peak {
            self.note(
                &place,
                format!("its {last} peaked at {} of memory on one GPU", gibibytes(peak)),
            );
        }
        let lost: Vec<_> = runs
            .iter()
            .filter(|run| found(run, LIKELY_OOM).is_some())
            .map(|run| &*run.id)
            .collect();
        if !lost.is_empty() {
            let text = format!("of its {last}, {} may have run out of GPU memory", lost.join(", "));
            // One that has got through since then has been mended.
            return match runs.last().and_then(|run| found(run, LIKELY_OOM)) {
                Some(_) => self.find(
                    place,
                    LIKELY_OOM,
                    text,
                    "use smaller batches, activation checkpointing or a larger GPU",
                ),
                None => self.note(place, text),
            };
        }
        // Only if each was oversized, and then for the largest of them.
        let Some(profiles) =
            runs.iter().map(|run| found(run, "oversized")).collect::<Option<Vec<_>>>()
        else {
            return;
        };
        let size = |profile: &&String| {
            Vec::from_iter(
                profile
                    .split('.')
                    .rev()
                    .map(|own| own.trim_end_matches(['g', 'b']).parse::<u32>().ok()),
            )
        };
        let fix = match (profiles.iter().flatten().max_by_key(size), peak, &self.history) {
            (Some(profile), ..) if self.asks_for.iter().any(|own| own.ends_with(profile)) => return,
            (Some(profile), _, Some(RunQuery::Pods { .. })) => {
                format!("it fits a MIG instance: ask for nvidia.com/mig-{profile}")
            }
            (Some(profile), ..) => {
                format!("it fits a MIG instance: ask for --gres=gpu:{profile}:1 for each GPU")
            }
            (None, Some(peak), _) => {
                format!("ask for a smaller or a shared GPU that has over {}", gibibytes(peak))
            }
            (None, None, _) => return,
        };
        self.find(
            place,
            "oversized",
            format!("its {last} used little of the GPU's time and memory"),
            fix,
        );
    }
}
