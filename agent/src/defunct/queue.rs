//! Slurm's queue and its past, as far as `defunct` needs them.

use std::collections::BTreeMap;

use gpuwarden_schedulers::slurm::{Format, each_line, run};

#[derive(Clone, Debug, Default)]
pub(crate) struct Job {
    /// As in `7` or `7_2`, which names a task and never its whole array.
    pub(crate) id: String,
    /// As the agent knows it. An array's waiting tasks share one.
    pub(super) raw_id: String,
    pub(crate) user: String,
    pub(crate) name: String,
    pub(super) state: String,
    /// In Unix seconds.
    pub(super) submitted_at: u64,
    pub(super) started_at: Option<u64>,
    pub(super) ended_at: Option<u64>,
    pub(super) reason: String,
    pub(super) dependency: String,
    /// It has several partitions or QOSes, and its reason is of only one.
    pub(super) has_choices: bool,
    pub(super) has_gpus: bool,
}

impl Job {
    fn of([id, raw_id, user, name, state, submit, start, end]: [&str; 8]) -> Self {
        let [id, raw_id, user, name] = [id.trim(), raw_id, user, name].map(String::from);
        let state = state.split(' ').next().unwrap_or_default().into();
        let [submitted_at, started_at, ended_at] = [submit, start, end].map(|own| own.parse().ok());
        Self {
            id,
            raw_id,
            user,
            name,
            state,
            submitted_at: submitted_at.unwrap_or(u64::MAX),
            started_at,
            ended_at,
            ..Self::default()
        }
    }

    pub(crate) fn is_held(&self) -> bool {
        self.reason.starts_with("JobHeld")
    }
}

/// It has finished jobs too, for `MinJobAge`.
pub(crate) async fn queue() -> anyhow::Result<Vec<Job>> {
    let format = Format::new();
    #[rustfmt::skip]
    let fields = format.argument_for(&[
        "JobArrayID", "JobID", "UserName", "Name", "State", "SubmitTime", "StartTime", "EndTime",
        "Reason", "Dependency", "Partition", "QOS", "tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task", "tres-alloc",
    ]);
    let job = |row: [&str; 17]| {
        let (&common, rest) = row.split_first_chunk().expect("eight fields");
        let [reason, dependency] = [rest[0], rest[1].trim_end_matches("(null)")].map(String::from);
        let has_choices = rest[2..4].iter().any(|own| own.contains(','));
        let has_gpus = rest[4..]
            .iter()
            .flat_map(|own| own.split([',', ':', '/', '=']))
            .any(|own| own == "gpu");
        Job { reason, dependency, has_choices, has_gpus, ..Job::of(common) }
    };
    let mut jobs = Vec::new();
    let arguments = ["--noheader", "--all", "--local", "--array", "--states=all", &fields];
    let listing = format.each_row("squeue", &arguments, |row| {
        jobs.push(job(row));
        Ok(())
    });
    listing.await?;

    let mut can_shrink = BTreeMap::new();
    // Backfill shortens a job to its `--time-min`, which squeue does not show.
    for job in jobs.iter_mut().filter(|job| super::TIME_LIMITS.contains(&&*job.reason)) {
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

/// One that was mended and has started meanwhile is left alone.
pub(crate) async fn cancel(ids: &[&str]) -> anyhow::Result<()> {
    let (tasks, jobs): (Vec<&str>, Vec<&str>) = ids.iter().partition(|id| id.contains('_'));
    if !jobs.is_empty() {
        run("scancel", &[&["--state=PENDING"], &jobs[..]].concat()).await?;
    }
    if !tasks.is_empty() {
        // Before 24.05, scancel with any filter takes a task's waiting siblings with it.
        let wanted = format!("--jobs={}", tasks.join(","));
        let pending = run(
            "squeue",
            &[
                "--noheader",
                "--all",
                "--local",
                "--array",
                "--states=PENDING",
                "--format=%i",
                &wanted,
            ],
        )
        .await?;
        let pending = Vec::from_iter(pending.split_whitespace().filter(|id| tasks.contains(id)));
        if !pending.is_empty() {
            run("scancel", &pending).await?;
        }
    }
    Ok(())
}

/// That user's jobs of the last week, from Slurm's accounting.
pub(crate) async fn past(user: &str) -> anyhow::Result<Vec<Job>> {
    let format = Format::new();
    let (delimiter, user) = (format!("--delimiter={}", format.0), format!("--user={user}"));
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
        jobs.push(Job::of(row));
        Ok(())
    });
    listing.await?;
    Ok(jobs)
}
