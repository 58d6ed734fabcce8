//! Finds out what works on this node, and what to do about the rest.

mod driver;
mod faults;
mod host;
mod prices;
mod privacy;
mod survey;

use gpuwarden_config::{Config, Mode, SourceName};
use gpuwarden_reports::fleet;
use gpuwarden_schedulers::Diagnosis;
use gpuwarden_schedulers::{allocations, cordon, reaper};
use gpuwarden_store::state_dir::PauseRecord;

pub(crate) use self::host::pid_namespace;
pub(crate) use self::survey::Device;
use self::survey::Survey;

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
    let (devices, models, mut checks) = if PauseRecord::load(&config.state_dir()).is_some() {
        let paused = Check::fine("driver", "not looked at, since the agent is paused");
        (
            Vec::new(),
            Vec::new(),
            vec![paused.note("Run `gpuwarden resume` when the work on it is done")],
        )
    } else {
        let survey = Survey::take(config)?;
        let mut checks = driver::check(&survey, config);
        checks.extend(faults::check(&survey, config));
        (survey.devices, survey.models, checks)
    };
    checks.extend([
        pid_namespace(config),
        host::kernel_log(config),
        host::state_dir(config),
        host::database(config),
        privacy::check(config)?,
    ]);
    let (subject, findings) = allocations::examine(config)?;
    let mut findings: Vec<_> = findings.into_iter().map(|own| (subject, own)).collect();
    let enforces = |mode| mode == Mode::Enforce && config.sampling.source != SourceName::Sim;
    if enforces(config.cordon.mode) {
        findings.push(("cordon", cordon::examine(config)?));
    }
    if enforces(config.reaper.mode) {
        findings.push(("reaper", reaper::examine(config)?));
    }
    if let Some(address) = &config.fleet.prometheus {
        let outcome = gpuwarden_net::runtime()?.block_on(fleet::examine(address, &config.fleet));
        findings.push(("fleet", Diagnosis::of(outcome)));
    }
    if !config.cost.gpu_hour.is_empty() && !models.is_empty() {
        findings.push(("cost", prices::examine(config, &models)?));
    }
    checks.extend(findings.into_iter().map(|(subject, finding)| match finding {
        Diagnosis::Fine(found) => Check::fine(subject, found),
        Diagnosis::Advice(own) => Check::fine(subject, own.found).note(own.fix),
        Diagnosis::Broken(own) => Check::fine(subject, own.found).fix(own.fix),
    }));
    Ok((devices, checks))
}
