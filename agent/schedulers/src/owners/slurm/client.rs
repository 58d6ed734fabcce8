//! What the agent asks Slurm's controller.

use gpuwarden_io::input::Budget;
use gpuwarden_model::allocation::Problem;

use super::Format;
use super::record::{Grant, Record};
use super::settings::Settings;
use super::tool::run;

/// Enough for some 10,000 jobs on one node.
const MAX_KEPT_BYTES: usize = 16 << 20;

const CLOCK_SLACK_SECONDS: u64 = 300;

const NAME: &str = "Set host.node_name to its NodeName";

/// A job that the controller has forgotten is an answer, and not a failure.
fn or_nothing<T: Default>(outcome: Result<T, Problem>) -> Result<T, Problem> {
    outcome.or_else(|problem| {
        if problem.found.contains("Invalid job id") { Ok(T::default()) } else { Err(problem) }
    })
}

async fn squeue(
    filter: &[&str],
    is_wanted: impl Fn(&Record) -> bool,
) -> Result<Vec<Record>, Problem> {
    let format = Format::new();
    let argument = format.argument();
    let arguments = [&["--noheader", "--all", "--local", &argument], filter].concat();
    let mut records = Vec::new();
    let mut budget = Budget::new("the memory for its jobs", MAX_KEPT_BYTES);
    let listing = format.each_row("squeue", &arguments, |row| {
        let record = Record::of(&row).ok_or_else(Format::mismatch)?;
        if is_wanted(&record) {
            // A record has some of its fields twice, and a list that grows has room to spare.
            let text_bytes: usize = row.iter().map(|field| field.len()).sum();
            budget.spend(2 * (size_of::<Record>() + text_bytes))?;
            records.push(record);
        }
        Ok(())
    });
    or_nothing(listing.await)?;
    Ok(records)
}

/// `name` is a job id or a SLUID.
pub(super) async fn job(name: &str) -> Result<Option<Record>, Problem> {
    // The id of an array brings all its tasks.
    let is_wanted = |record: &Record| name.starts_with('s') || record.id == name;
    let mut records = squeue(&["--states=all", &format!("--jobs={name}")], is_wanted).await?;
    let is_ambiguous = name.starts_with('s') && records.len() > 1;
    Ok((!records.is_empty() && !is_ambiguous).then(|| records.swap_remove(0)))
}

/// The job, if it is running, and the Unix time at which it started or was last resumed.
pub async fn running(id: &str) -> Result<Option<(Record, u64)>, Problem> {
    let Some(record) = job(id).await?.filter(|own| own.is_running) else { return Ok(None) };
    let shown = run("scontrol", &["--all", "show", "job", &record.exact_id]).await?;
    let now = gpuwarden_io::clock::unix_time().as_secs();
    let since = record.running_since(&shown).filter(|&since| since <= now + CLOCK_SLACK_SECONDS);
    let since = since.ok_or_else(|| {
        Problem::new(
            format!("Slurm does not tell since when job {id} has run"),
            "See `scontrol show job`, and this node's clock",
        )
    })?;
    Ok(Some((record, since)))
}

pub(super) async fn jobs_on(node: &str) -> Result<Vec<Record>, Problem> {
    squeue(&[&format!("--nodelist={node}")], |_| true).await
}

pub(super) async fn gpus(record: &Record, node: &str) -> Result<Option<Grant>, Problem> {
    let shown = or_nothing(
        run("scontrol", &["--details", "--all", "show", "job", &record.exact_id]).await,
    )?;
    Ok(record.gpus(&shown, node))
}

pub(super) async fn settings() -> Result<Settings, Problem> {
    Ok(Settings::parse(&run("scontrol", &["show", "config"]).await?))
}

/// Slurm's name for this host, which need not be the host's own.
pub(super) async fn node_name(host: &str) -> Result<String, Problem> {
    let short = host.split('.').next().unwrap_or(host);
    let aliases = run("scontrol", &["show", "aliases", short]).await?;
    Ok(aliases.split_whitespace().next().unwrap_or(short).into())
}

pub(super) async fn node_gres(node: &str) -> Result<String, Problem> {
    let shown = run("scontrol", &["--all", "show", "node", node]).await;
    let shown = shown.or_else(|problem| {
        if problem.found.ends_with("not found") { Ok(String::new()) } else { Err(problem) }
    })?;
    let gres = shown.lines().find_map(|line| line.trim().strip_prefix("Gres="));
    gres.map(String::from).ok_or_else(|| Problem::new(format!("Slurm has no node {node}"), NAME))
}
