//! A script for `sbatch`, or one that calls `salloc` or `srun` itself.

use std::path::Path;

use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::history::RunQuery;
use regex_lite::Regex;

use crate::commands::{names_a_session, takes_gpus};
use crate::options::{GivenOption, SlurmOption, SlurmOptions};
use crate::request::{ExclusiveNodes, JobRequest, LintContext, LintError, UnrequestedGpus};

/// These variables override a script's options.
const VARIABLES: [(&str, SlurmOption); 3] = [
    ("SBATCH_ACCOUNT", SlurmOption::Account),
    ("SBATCH_TIMELIMIT", SlurmOption::Time),
    ("SBATCH_JOB_NAME", SlurmOption::JobName),
];

/// The later parts of a heterogeneous job take these from its first.
const INHERITED_OPTIONS: [SlurmOption; 3] =
    [SlurmOption::Account, SlurmOption::Time, SlurmOption::JobName];

const SHELLS: [&str; 6] = ["bash", "zsh", "sh", "tcsh", "fish", "$SHELL"];

/// With its continued lines joined.
struct ShellCommand {
    line: usize,
    text: String,
}

/// A batch job, one part of a heterogeneous job, or one call of `salloc` or `srun`.
#[derive(Default)]
struct SlurmRequest {
    line: usize,
    options: SlurmOptions,
    /// The line that makes it interactive.
    session_line: Option<usize>,
}

/// What the `#SBATCH` lines say.
#[derive(Default)]
struct Directives {
    parts: Vec<SlurmRequest>,
    first_ignored_line: Option<usize>,
}

pub(crate) fn read(
    path: &Path,
    text: &str,
    context: &LintContext,
) -> Result<Vec<JobRequest>, LintError> {
    let commands = shell_commands(text);
    let directives = read_directives(text, &commands)?;
    let is_batch = !directives.parts.is_empty();
    // Inside a batch job, `salloc` and `srun` start steps and allocate nothing.
    let allocations = if is_batch {
        complete_batch_job(directives.parts, &commands, context)
    } else {
        commands.iter().filter_map(direct_allocation).collect()
    };

    let mut requests: Vec<_> =
        allocations.iter().map(|allocation| allocation.request(context)).collect();
    let mut whole_script =
        JobRequest { ignored_line: directives.first_ignored_line, ..JobRequest::default() };
    let first_with_gpus =
        allocations.iter().position(|allocation| allocation.options.gpus_per_node(None).is_some());
    if let Some(index) = first_with_gpus {
        let given_name = allocations[index].options.value(SlurmOption::JobName).map(String::from);
        let name = given_name.or(is_batch.then(|| default_job_name(path)));
        requests[index].run_query =
            name.map(|name| RunQuery::Named { user: context.user.clone(), name });
    } else if let Some(line) = line_that_takes_gpus(text) {
        whole_script.unrequested_gpus.push(UnrequestedGpus::ScriptLine(line));
    }
    requests.push(whole_script);
    Ok(requests)
}

fn shell_commands(text: &str) -> Vec<ShellCommand> {
    let mut commands = Vec::<ShellCommand>::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if let Some(continued) = commands.last_mut()
            && continued.text.ends_with('\\')
        {
            continued.text.pop();
            continued.text.push_str(line);
        } else if !line.is_empty() && !line.starts_with('#') {
            commands.push(ShellCommand { line: number, text: line.into() });
        }
    }
    commands
}

fn read_directives(text: &str, commands: &[ShellCommand]) -> Result<Directives, LintError> {
    let first_command_line = commands.first().map_or(usize::MAX, |command| command.line);
    // A directive below a here-document may belong to a script that this one writes.
    let here_document = commands.iter().find(|command| command.text.contains("<<"));
    let here_document_line = here_document.map_or(usize::MAX, |command| command.line);

    let mut directives = Directives::default();
    for (line, line_text) in (1..).zip(text.lines()) {
        let Some(arguments) = line_text.trim_start().strip_prefix("#SBATCH") else { continue };
        if !arguments.starts_with(char::is_whitespace) {
            continue;
        }
        if line > first_command_line || !line_text.starts_with('#') {
            if directives.first_ignored_line.is_none() && line <= here_document_line {
                directives.first_ignored_line = Some(line);
            }
            continue;
        }

        let words = shlex::split(arguments).ok_or(LintError::UnclosedQuote { line })?;
        let first_word = words.first().map(|word| word.to_lowercase());
        let starts_a_part = matches!(first_word.as_deref(), Some("hetjob" | "packjob"));
        let part = match directives.parts.last_mut() {
            Some(part) if !starts_a_part => part,
            _ => directives.parts.push_mut(SlurmRequest { line, ..SlurmRequest::default() }),
        };
        part.options.read(&words, line);
    }
    Ok(directives)
}

/// Adds what the parts of a batch job get from the first part, the environment and the commands.
fn complete_batch_job(
    mut parts: Vec<SlurmRequest>,
    commands: &[ShellCommand],
    context: &LintContext,
) -> Vec<SlurmRequest> {
    let inherited = INHERITED_OPTIONS.map(|option| parts[0].options.get(option).cloned());
    let session_line = batch_session_line(commands);
    for part in &mut parts {
        for given in inherited.iter().flatten() {
            if part.options.get(given.option).is_none() {
                part.options.set(given.clone());
            }
        }
        for (variable, option) in VARIABLES {
            if let Some(value) = (context.variable)(variable) {
                part.options.set(GivenOption { option, value, line: part.line });
            }
        }
        part.session_line = session_line;
    }
    parts
}

fn starts_a_session(command: &str) -> bool {
    let words: Vec<_> = command.split_whitespace().collect();
    let only_mentions_it =
        matches!(words.first(), Some(&("echo" | "printf" | "which"))) || words.contains(&"install");
    !only_mentions_it && names_a_session(command)
}

/// A session in the background keeps the job alive only if the script waits at its end.
fn batch_session_line(commands: &[ShellCommand]) -> Option<usize> {
    let last_program = commands.last()?.text.split(' ').next();
    let waits_at_end = matches!(last_program, Some("wait" | "sleep"));
    let session = commands.iter().find(|command| {
        let is_in_background = command.text.ends_with('&');
        (waits_at_end || !is_in_background) && starts_a_session(&command.text)
    })?;
    Some(session.line)
}

/// The allocation that a command makes, if it calls `salloc` or `srun`.
fn direct_allocation(command: &ShellCommand) -> Option<SlurmRequest> {
    let words = shlex::split(&command.text)?;
    // One word may come first, such as `exec`.
    let index = words.iter().take(2).position(|word| word == "salloc" || word == "srun")?;
    let mut options = SlurmOptions::default();
    let program = options.read(&words[index + 1..], command.line);

    let runs_only_a_shell = program.is_none_or(|program| {
        let name = program.rsplit('/').next().unwrap_or(program);
        SHELLS.contains(&name) && words.last().is_some_and(|last| last == program)
    });
    let is_session = (words[index] == "salloc" && runs_only_a_shell)
        || words.iter().any(|word| word == "--pty")
        || starts_a_session(&command.text);
    Some(SlurmRequest {
        line: command.line,
        options,
        session_line: is_session.then_some(command.line),
    })
}

/// Slurm names a job after its script, or `sbatch` if the script came from stdin.
fn default_job_name(path: &Path) -> String {
    match path.file_name() {
        Some(name) if name != "-" => name.to_string_lossy().into_owned(),
        _ => "sbatch".into(),
    }
}

fn line_that_takes_gpus(text: &str) -> Option<usize> {
    let assignment =
        Regex::new(r#"\bNVIDIA_VISIBLE_DEVICES=["']?([^\s"';]*)"#).expect("a valid pattern");
    let index = text.lines().position(|line| {
        let is_comment = line.trim_start().starts_with('#') && !line.starts_with("#SBATCH");
        !is_comment && assignment.captures(line).is_some_and(|captures| takes_gpus(&captures[1]))
    })?;
    Some(index + 1)
}

fn is_unlimited(time: &str) -> bool {
    let is_zero = time.chars().all(|character| "0:-".contains(character));
    is_zero || ["unlimited", "infinite", "-1"].contains(&time.to_lowercase().as_str())
}

impl SlurmRequest {
    fn request(&self, context: &LintContext) -> JobRequest {
        let options = &self.options;
        let Some(requested_gpus) = options.gpus_per_node(context.gpus_per_node) else {
            return JobRequest { place: self.line.to_string(), ..JobRequest::default() };
        };

        // With any other value, `--exclusive` only keeps other users or groups off the node.
        let exclusive = options
            .get(SlurmOption::Exclusive)
            .filter(|given| ["", "topo"].contains(&given.value.as_str()));
        let account = options.value(SlurmOption::Account).filter(|account| !account.is_empty());
        let details = JobDetails { account: account.map(Into::into), ..JobDetails::default() };
        JobRequest {
            place: self.line.to_string(),
            gpu_types: options.gpu_types(),
            exclusive: exclusive.map(|given| ExclusiveNodes {
                line: given.line,
                requested_gpus,
                installed_gpus: context.gpus_per_node,
            }),
            session_place: self.session_line.map(|line| line.to_string()),
            has_time_limit: options
                .value(SlurmOption::Time)
                .is_some_and(|time| !is_unlimited(time)),
            team: Some(context.owners.teams.of(Some(&context.user), &details).to_owned()),
            ..JobRequest::default()
        }
    }
}
