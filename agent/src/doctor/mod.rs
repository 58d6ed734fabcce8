//! Finds out what works on this node, and what to do about the rest.

mod driver;
mod host;
mod survey;

pub(crate) use self::host::pid_namespace;
pub(crate) use self::survey::Device;
use self::survey::Survey;
use crate::actions;
use crate::config::{Config, Mode, SourceName};
use crate::live::PauseRecord;
use crate::owners::{self, Finding};

pub(crate) struct Check {
    pub(crate) subject: String,
    pub(crate) found: String,
    pub(crate) verdict: Verdict,
}

pub(crate) enum Verdict {
    Fine,
    /// Nothing is wrong, but more could be had this way.
    Note(String),
    /// With its fix.
    Problem(String),
}

impl Check {
    fn fine(subject: impl Into<String>, found: impl Into<String>) -> Self {
        Self { subject: subject.into(), found: found.into(), verdict: Verdict::Fine }
    }

    fn fix(self, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Problem(fix.into()), ..self }
    }

    fn note(self, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Note(advice.into()), ..self }
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let Verdict::Problem(fix) = &self.verdict else { return None };
        Some(format!("{}: {}. {fix}", self.subject, self.found))
    }
}

/// Reads the GPUs for a few seconds as the agent would, but leaves a paused node's driver alone.
pub(crate) fn examine(config: &Config) -> std::io::Result<(Vec<Device>, Vec<Check>)> {
    let (devices, mut checks) = if PauseRecord::load(&config.state_dir()).is_some() {
        let paused = Check::fine("driver", "not looked at, since the agent is paused");
        (Vec::new(), vec![paused.note("Run `gpuwarden resume` when the work on it is done")])
    } else {
        let survey = Survey::take(config)?;
        let checks = driver::check(&survey, config);
        (survey.devices, checks)
    };
    checks.extend([
        pid_namespace(config),
        host::kernel_log(config),
        host::state_dir(config),
        host::database(config),
    ]);
    let (subject, findings) = owners::examine(config)?;
    let cordon = (config.cordon.mode == Mode::Enforce && config.sampling.source != SourceName::Sim)
        .then(|| actions::examine(config))
        .transpose()?;
    let findings =
        findings.into_iter().map(|own| (subject, own)).chain(cordon.map(|own| ("cordon", own)));
    checks.extend(findings.map(|(subject, finding)| match finding {
        Finding::Fine(found) => Check::fine(subject, found),
        Finding::Advice(own) => Check::fine(subject, own.found).note(own.fix),
        Finding::Broken(own) => Check::fine(subject, own.found).fix(own.fix),
    }));
    Ok((devices, checks))
}
