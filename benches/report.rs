//! The whole command, over 90 days and 100,000 jobs, in each format.

use std::process::ExitCode;
use std::time::Instant;

use gpuwarden_harness::{command, report_targets};
use gpuwarden_model::finding::Finding;
use gpuwarden_model::ledger::{Amounts, LedgerRow};
use gpuwarden_store::{SaveBatch, Writer};

const JOBS: u32 = 100_000;

/// Writes the database of a node whose 8 GPUs have run that many jobs, back to back, until now.
fn write_ledger(dir: &std::path::Path, days: u32, jobs: u32) {
    let now = gpuwarden_io::clock::unix_time().as_secs_f64();
    let span = f64::from(days) * 86_400.0;
    let (length, mut closed) = (span * 8.0 / f64::from(jobs), Vec::new());
    for job in 0..jobs {
        let (gpu, mut start) = (job % 8, now - span + f64::from(job / 8) * length);
        let (end, load) = (start + length, f64::from(job % 97) / 97.0);
        let finding = Finding {
            kind: "underused".into(),
            evidence: "e".repeat(70),
            fix: "f".repeat(70),
            gpu_hours: load,
            profile: None,
        };
        while start < end {
            let until = end.min((start / 3_600.0 + 1.0).floor() * 3_600.0);
            let seconds = until - start;
            let amounts = Amounts {
                active_seconds: seconds * 0.9,
                inactive_seconds: seconds * 0.1,
                busy_seconds: Some(seconds * load * 0.9),
                energy_joules: Some(seconds * 400.0),
                peak_memory_bytes: Some(load * 8e10),
                memory_byte_seconds: seconds * load * 7e10,
                memory_seconds: seconds,
                ..Amounts::default()
            };
            let startup = (start + length == end).then(|| ("startup".into(), seconds * 0.1));
            closed.push(LedgerRow {
                inactive_seconds_by_phase: startup.into_iter().collect(),
                id: format!("0123456789abcdef-{}", closed.len()),
                node: "gpu-17".into(),
                started_at: std::mem::replace(&mut start, until),
                ended_at: until,
                uuid: format!("GPU-00000000-0000-4000-8000-{gpu:012}"),
                gpu,
                model: Some("NVIDIA H100 80GB HBM3".into()),
                currency: "USD".into(),
                gpu_hour_price: Some(3.5),
                scheduler: Some("slurm".into()),
                job_id: Some((1_000_000 + job).to_string()),
                job_name: Some(format!("sweep-{}", job / 50)),
                user: Some(format!("user{}", job % 300)),
                team: Some(format!("team{}", job % 30)),
                findings: Vec::from_iter((load < 0.3).then(|| finding.clone())).into(),
                amounts,
                ..LedgerRow::default()
            });
        }
    }
    let save: SaveBatch<()> = SaveBatch { closed_rows: closed, ..SaveBatch::default() };
    let saved = Writer::open(dir).and_then(|mut writer| writer.save(&save, 0.0));
    saved.expect("a folder that can be written");
}

fn main() -> ExitCode {
    let folder = tempfile::tempdir().unwrap();
    write_ledger(folder.path(), 90, JOBS);
    let bytes = folder.path().join("gpuwarden.db").metadata().unwrap().len();
    println!("the database has {} MiB", bytes >> 20);
    let run = |flags: &str| {
        let (mut report, began) = (command(env!("CARGO_BIN_EXE_gpuwarden")), Instant::now());
        report.args(["report", "--since=91d", "--state-dir"]).arg(folder.path());
        let output = report.args(flags.split(' ')).output().unwrap();
        let (seconds, text) =
            (began.elapsed().as_secs_f64(), String::from_utf8(output.stdout).unwrap());
        let has_all = text.lines().count() > JOBS as usize || text.contains("17280.00");
        assert!(output.status.success() && has_all, "{flags}");
        seconds
    };
    let cases =
        ["--by=job", "--by=team", "--by=gpu", "--format=json", "--format=csv", "--format=html"];
    report_targets(&cases.map(|flags| {
        let mut seconds = [(); 5].map(|()| run(flags));
        seconds.sort_by(f64::total_cmp);
        (flags, seconds[2], 0.0..=1.0)
    }))
}
