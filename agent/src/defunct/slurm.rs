//! The Slurm commands with which `defunct` reads the queue and its past, and cancels or holds jobs.

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_schedulers::slurm::{RowFormat, each_line, run};

use super::job::QueuedJob;

#[rustfmt::skip]
const SQUEUE_FIELDS: [&str; 17] = [
    "JobArrayID", "JobID", "UserName", "Name", "State", "SubmitTime", "StartTime", "EndTime",
    "Reason", "Dependency", "Partition", "QOS",
    "tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task", "tres-alloc",
];

/// Reads the fields that `sacct` gives, with which a row of `squeue` also starts.
fn accounted_job([id, raw_id, user, name, state, submit, start, end]: [&str; 8]) -> QueuedJob {
    QueuedJob {
        id: id.trim().into(),
        raw_id: raw_id.into(),
        user: user.into(),
        name: name.into(),
        // sacct writes `CANCELLED by 1000`.
        state: state.split(' ').next().unwrap_or_default().into(),
        submitted_at: submit.parse().unwrap_or(u64::MAX),
        started_at: start.parse().ok(),
        ended_at: end.parse().ok(),
        ..QueuedJob::default()
    }
}

fn queued_job(row: [&str; 17]) -> QueuedJob {
    let [id, raw_id, user, name, state, submit, start, end, rest @ ..] = row;
    let [reason, dependency, partition, qos, resources @ ..] = rest;
    let mut resource_words = resources.iter().flat_map(|list| list.split([',', ':', '/', '=']));
    QueuedJob {
        reason: reason.into(),
        dependency: dependency.trim_end_matches("(null)").into(),
        has_choices: partition.contains(',') || qos.contains(','),
        has_gpus: resource_words.any(|word| word == "gpu"),
        ..accounted_job([id, raw_id, user, name, state, submit, start, end])
    }
}

/// The queue also has the jobs that finished within Slurm's `MinJobAge`.
pub(crate) async fn read_queue() -> anyhow::Result<Vec<QueuedJob>> {
    let format = RowFormat::new();
    let fields = format.argument_for(&SQUEUE_FIELDS);
    let arguments = ["--noheader", "--all", "--local", "--array", "--states=all", &fields];
    let mut jobs = Vec::new();
    let listing = format.each_row("squeue", &arguments, |row| {
        jobs.push(queued_job(row));
        Ok(())
    });
    listing.await?;

    // Backfill shortens a job to its `--time-min`, which squeue does not show.
    let mut can_shrink = BTreeMap::new();
    for job in jobs.iter_mut().filter(|job| job.breaks_time_limit()) {
        if !can_shrink.contains_key(&job.raw_id) {
            can_shrink.insert(job.raw_id.clone(), may_have_minimum_time(&job.raw_id).await);
        }
        if can_shrink[&job.raw_id] {
            job.reason.clear();
        }
    }
    Ok(jobs)
}

/// An array's id shows all its tasks. A job that cannot be shown may have one.
async fn may_have_minimum_time(id: &str) -> bool {
    let mut shown = 0;
    let mut unset = 0;
    let count = |line: &str| {
        shown += line.matches("TimeMin=").count();
        unset += line.matches("TimeMin=N/A").count();
        Ok(())
    };
    let outcome = each_line("scontrol", &["--all", "show", "job", id], count).await;
    outcome.is_err() || shown == 0 || shown != unset
}

/// A job that was repaired and has started meanwhile is left alone.
pub(crate) async fn cancel(ids: &[&str]) -> anyhow::Result<()> {
    let (tasks, jobs): (Vec<&str>, Vec<&str>) = ids.iter().partition(|id| id.contains('_'));
    if !jobs.is_empty() {
        run("scancel", &[&["--state=PENDING"], &jobs[..]].concat()).await?;
    }
    if !tasks.is_empty() {
        // Before 24.05, scancel with any filter takes a task's waiting siblings with it.
        let wanted = format!("--jobs={}", tasks.join(","));
        let arguments = [
            "--noheader",
            "--all",
            "--local",
            "--array",
            "--states=PENDING",
            "--format=%i",
            &wanted,
        ];
        let listing = run("squeue", &arguments).await?;
        let pending: Vec<_> = listing.split_whitespace().filter(|id| tasks.contains(id)).collect();
        if !pending.is_empty() {
            run("scancel", &pending).await?;
        }
    }
    Ok(())
}

/// It is the kind of hold that a job's owner may release.
pub(crate) async fn hold(ids: &[&str]) -> anyhow::Result<()> {
    run("scontrol", &["uhold", &ids.join(",")]).await?;
    Ok(())
}

/// The last week's jobs of each user who has a pending GPU job, from Slurm's accounting.
pub(crate) async fn read_past_jobs(queue: &[QueuedJob]) -> anyhow::Result<Vec<QueuedJob>> {
    let users: BTreeSet<_> =
        queue.iter().filter(|job| job.is_candidate()).map(|job| &job.user).collect();
    let mut jobs = Vec::new();
    for user in users {
        jobs.extend(past_jobs_of(user).await?);
    }
    Ok(jobs)
}

async fn past_jobs_of(user: &str) -> anyhow::Result<Vec<QueuedJob>> {
    let format = RowFormat::new();
    let delimiter = format!("--delimiter={}", format.0);
    let user = format!("--user={user}");
    let fields = "--format=JobID,JobIDRaw,User,JobName,State,Submit,Start,End";
    let arguments = [
        "--noheader",
        "--allocations",
        "--local",
        "--parsable",
        "--starttime=now-7days",
        &delimiter,
        &user,
        fields,
    ];
    let mut jobs = Vec::new();
    let listing = format.each_row("sacct", &arguments, |row| {
        jobs.push(accounted_job(row));
        Ok(())
    });
    listing.await?;
    Ok(jobs)
}
