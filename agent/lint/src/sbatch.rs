//! A script for `sbatch`, or one that calls `salloc` or `srun` itself.

use std::path::Path;

use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::history::RunQuery;
use gpuwarden_model::job::UNTAGGED;
use regex_lite::Regex;

use super::options::Options;
use super::{JobRequest, LintContext, SESSIONS, takes_gpus};

/// These variables override a script's options.
const VARIABLES: [(&str, &str); 3] =
    [("SBATCH_ACCOUNT", "account"), ("SBATCH_TIMELIMIT", "time"), ("SBATCH_JOB_NAME", "job-name")];

/// One allocation.
#[derive(Default)]
struct Request {
    line: usize,
    options: Options,
    /// The line that makes it interactive.
    session: Option<usize>,
}

/// Each with its number, and with continued lines joined.
fn commands(text: &str) -> Vec<(usize, String)> {
    let mut commands = Vec::<(usize, String)>::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        match commands.last_mut().filter(|own| own.1.ends_with('\\')) {
            Some((_, open)) => open.replace_range(open.len() - 1.., line),
            None if line.is_empty() || line.starts_with('#') => {}
            None => commands.push((number, line.into())),
        }
    }
    commands
}

pub(super) fn check(
    path: &Path,
    text: &str,
    site: &LintContext,
) -> Result<Vec<JobRequest>, String> {
    let (commands, mut script, mut requests) =
        (commands(text), JobRequest::default(), Vec::<Request>::new());
    let first_command = commands.first().map_or(usize::MAX, |own| own.0);
    for (line, whole) in (1..).zip(text.lines()) {
        let Some(rest) = whole
            .trim_start()
            .strip_prefix("#SBATCH")
            .filter(|own| own.starts_with(char::is_whitespace))
        else {
            continue;
        };
        // One further down may be in a script that this one writes.
        let is_quoted = || commands.iter().any(|own| own.0 < line && own.1.contains("<<"));
        if line > first_command || !whole.starts_with('#') {
            if script.remarks.is_empty() && !is_quoted() {
                script.find(
                    line,
                    "ignored_option",
                    "sbatch does not read this line",
                    "start it in the first column, above the first command",
                );
            }
            continue;
        }
        let words =
            shlex::split(rest).ok_or(format!("line {line} has a quote that is not closed"))?;
        if requests.is_empty()
            || words
                .first()
                .is_some_and(|own| ["hetjob", "packjob"].contains(&&*own.to_lowercase()))
        {
            requests.push(Request { line, ..Request::default() });
        }
        requests.last_mut().and_then(|own| own.options.read(&words, line));
    }
    let sessions = Regex::new(SESSIONS).expect("a valid pattern");
    let is_session = |command: &str| {
        let mut words = command.split_whitespace();
        let only_names =
            words.clone().next().is_some_and(|own| ["echo", "printf", "which"].contains(&own));
        !only_names && !words.any(|own| own == "install") && sessions.is_match(command)
    };
    let waits = commands.last().is_some_and(|own| {
        ["wait", "sleep"].contains(&own.1.split(' ').next().unwrap_or_default())
    });
    let session = commands
        .iter()
        .find(|own| (waits || !own.1.ends_with('&')) && is_session(&own.1))
        .map(|own| own.0);
    // A heterogeneous job's later parts take these from its first.
    let inherited: Vec<_> = requests
        .iter()
        .take(1)
        .flat_map(|own| own.options.0.clone())
        .filter(|own| VARIABLES.iter().any(|pair| pair.1 == own.0))
        .collect();
    for Request { line, options, session: own } in &mut requests {
        options.0.splice(..0, inherited.clone());
        options.0.extend(
            VARIABLES
                .iter()
                .filter_map(|&(variable, name)| Some((name, (site.variable)(variable)?, *line))),
        );
        *own = session;
    }
    // Inside a batch job these start steps, and allocate nothing.
    let is_batch = !requests.is_empty();
    for (line, command) in commands.iter().filter(|_| !is_batch) {
        let words = shlex::split(command).unwrap_or_default();
        let Some(place) = words.iter().take(2).position(|own| ["salloc", "srun"].contains(&&**own))
        else {
            continue;
        };
        let mut options = Options::default();
        let program = options.read(&words[place + 1..], *line);
        let is_shell = program.is_none_or(|own| {
            ["bash", "zsh", "sh", "tcsh", "fish", "$SHELL"]
                .contains(&own.rsplit('/').next().unwrap_or(own))
                && Some(own) == words.last().map(String::as_str)
        });
        let is_session = (words[place] == "salloc" && is_shell)
            || words.iter().any(|own| own == "--pty")
            || is_session(command);
        requests.push(Request { line: *line, options, session: is_session.then_some(*line) });
    }

    let mut jobs: Vec<_> = requests.iter().map(|own| own.check(site)).collect();
    let first_with_gpus = requests.iter().position(|own| own.options.gpus_per_node(None).is_some());
    if let Some(place) = first_with_gpus {
        let file = path
            .file_name()
            .filter(|&own| own != "-")
            .map_or("sbatch".into(), |own| own.to_string_lossy());
        let name = requests[place].options.text("job-name").or(is_batch.then_some(&file));
        jobs[place].history =
            name.map(|name| RunQuery::Named { user: site.user.clone(), name: name.into() });
    }
    let visible =
        Regex::new(r#"\bNVIDIA_VISIBLE_DEVICES=["']?([^\s"';]*)"#).expect("a valid pattern");
    let takes = |line: &str| {
        (!line.trim_start().starts_with('#') || line.starts_with("#SBATCH"))
            && visible.captures(line).is_some_and(|own| takes_gpus(&own[1]))
    };
    if let Some(place) = text.lines().position(takes).filter(|_| first_with_gpus.is_none()) {
        script.find(
            place + 1,
            "unrequested_gpu",
            "it takes GPUs through NVIDIA_VISIBLE_DEVICES, and asks Slurm for none",
            "ask for them with --gres=gpu:N",
        );
    }
    jobs.push(script);
    Ok(jobs)
}

impl Request {
    fn check(&self, site: &LintContext) -> JobRequest {
        let Self { line, options, session } = self;
        let mut job = JobRequest {
            place: line.to_string(),
            asks_for: options.gpu_types(),
            ..JobRequest::default()
        };
        let Some(gpus) = options.gpus_per_node(site.gpus_per_node) else { return job };
        // With a value, it only keeps other users or groups off the node.
        if let Some((_, line)) =
            options.find("exclusive").filter(|own| ["", "topo"].contains(&own.0))
        {
            match site.gpus_per_node {
                Some(size) if gpus < size.into() => {
                    let text = format!("--exclusive holds all {size} GPUs of each node, and it asks for {}", (gpus * 10.0).round() / 10.0);
                    job.find(line, "exclusive", text, format!("drop --exclusive, or use all {size}"));
                }
                Some(_) => {}
                None => job.note(line, "--exclusive holds every GPU of each node. Give --gpus-per-node to have that judged".into()),
            }
        }
        let is_endless = |time: &str| {
            time.chars().all(|own| "0:-".contains(own))
                || ["unlimited", "infinite", "-1"].contains(&&*time.to_lowercase())
        };
        if let Some(line) = session.filter(|_| options.text("time").is_none_or(is_endless)) {
            job.find(
                line,
                "no_time_limit",
                "an interactive session holds GPUs with no time limit of its own",
                "add one, as in --time=4:00:00",
            );
        }
        let details = JobDetails {
            account: options.text("account").filter(|own| !own.is_empty()).map(Into::into),
            ..JobDetails::default()
        };
        if site.owners.teams.of(Some(&site.user), &details) == UNTAGGED {
            job.find(
                line,
                "no_team",
                "it names no account, so its GPU time may be charged to the wrong team or to none",
                "add --account=NAME",
            );
        }
        job
    }
}
