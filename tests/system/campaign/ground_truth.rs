//! What really happened, as the test saw it, and whether the ledger says the same.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use serde_json::Value;

/// A job holds its GPU a little before its script starts and after it ends. The agent learns of
/// either a moment later, and so does the test.
const JOB_SLACK: Duration = Duration::from_secs(8);

/// This covers the first start's search for GPUs, and the last stop.
const GPU_SLACK: Duration = Duration::from_secs(3);

/// Each second of a GPU is in exactly one of these fields of its report.
const GPU_TIME_FIELDS: [&str; 4] =
    ["held_seconds", "unallocated_seconds", "unhealthy_seconds", "unaccounted_seconds"];

pub struct ObservedJob {
    pub gpu: usize,
    pub pid: u32,
    pub started_at: SystemTime,
    pub ended_at: Option<SystemTime>,
}

pub struct GroundTruth {
    /// By the scheduler's id.
    pub jobs: BTreeMap<String, ObservedJob>,
    /// When nobody could have told who holds a GPU: the agent was down or lost what it had not
    /// saved, or the scheduler or the driver did not answer.
    pub gaps: Vec<Range<SystemTime>>,
    /// When the agent first had all its GPUs in the ledger.
    began_at: SystemTime,
    /// What each GPU had counted by then.
    initial_gpu_seconds: f64,
}

pub fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().expect(field)
}

/// The result is negative if `end` comes first.
fn seconds_between(start: SystemTime, end: SystemTime) -> f64 {
    match end.duration_since(start) {
        Ok(length) => length.as_secs_f64(),
        Err(backwards) => -backwards.duration().as_secs_f64(),
    }
}

impl GroundTruth {
    pub fn begin(initial_gpu_seconds: f64) -> Self {
        Self {
            jobs: BTreeMap::new(),
            gaps: Vec::new(),
            began_at: SystemTime::now(),
            initial_gpu_seconds,
        }
    }

    /// Checks that each GPU has every second once, however often the agent was stopped or killed.
    /// Returns the largest error in seconds.
    pub fn check_gpus(&self, rows: &[Value], stopped_at: SystemTime) -> f64 {
        let expected = self.initial_gpu_seconds + seconds_between(self.began_at, stopped_at);
        let mut worst_error: f64 = 0.0;
        for row in rows {
            let total: f64 = GPU_TIME_FIELDS.iter().map(|field| number(row, field)).sum();
            let error = (total - expected).abs();
            assert!(error < GPU_SLACK.as_secs_f64(), "{total} s in place of {expected}: {row}");
            worst_error = worst_error.max(error);
        }
        worst_error
    }

    /// The length of the gaps around a job's start and its end. A gap in between must cost nothing.
    fn uncertain_seconds(&self, started_at: SystemTime, ended_at: SystemTime) -> f64 {
        let mut seconds = 0.0;
        for gap in &self.gaps {
            let near_gap = gap.start - JOB_SLACK..gap.end + JOB_SLACK;
            if near_gap.contains(&started_at) || near_gap.contains(&ended_at) {
                seconds += seconds_between(gap.start, gap.end);
            }
        }
        seconds
    }

    /// Checks that each job is billed for the time that it ran. Returns the share of all the jobs'
    /// time that is billed.
    pub fn check_jobs(&self, rows: &[Value], stopped_at: SystemTime) -> f64 {
        let mut total_billed = 0.0;
        let mut total_ran = 0.0;
        for (id, job) in &self.jobs {
            let ended_at = job.ended_at.unwrap_or(stopped_at).min(stopped_at);
            let ran = seconds_between(job.started_at, ended_at);
            let job_rows = rows.iter().filter(|row| row["job_id"] == id.as_str());
            let billed: f64 = job_rows.map(|row| number(row, "held_seconds")).sum();
            println!("job {id} on GPU {}: ran {ran:.1} s, billed {billed:.1} s", job.gpu);

            let allowed =
                JOB_SLACK.as_secs_f64() + self.uncertain_seconds(job.started_at, ended_at);
            assert!((billed - ran).abs() <= allowed, "job {id} is off by more than {allowed} s");
            total_billed += billed;
            total_ran += ran;
        }
        total_billed / total_ran
    }
}
