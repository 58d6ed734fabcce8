//! One job's way from idle to warned to ended. Every step but a withdrawal follows a fresh review.

use std::sync::Arc;
use std::time::Duration;

use gpuwarden_config::{Config, Mode};
use gpuwarden_model::allocation::JobDetails;
use gpuwarden_model::format::{span, time};
use gpuwarden_model::reaper::{
    JobEvidence, JobReview, ReaperObstacle, ReaperReply, ReaperRequest, ReaperTask,
};

use super::{Docket, terms};
use crate::JobSnapshot;

/// Between reviews of a job that is never ended from here, in turns of `patience`.
const RARELY: u32 = 12;

/// Between reviews of a job that is warned or that cannot be judged.
fn patience(config: &Config) -> Duration {
    (config.reaper.grace / 3).clamp(Duration::from_secs(1), Duration::from_mins(5))
}

fn wording(
    &Docket { config, time: now, .. }: &Docket,
    idle_for: Duration,
    extend_command: &str,
) -> String {
    let (grace, longest) = (config.reaper.grace, terms::longest(config));
    let advice = match humantime::format_duration(longest).to_string().replace(' ', "") {
        _ if idle_for >= longest => "No longer limit is allowed".into(),
        longest => format!("To allow it up to {longest}, run: {extend_command}{longest}"),
    };
    let (idle, deadline) = (span(idle_for.as_secs_f64()), time(now + grace.as_secs_f64()));
    format!(
        "gpuwarden: this job has done no GPU work for {idle}, and will be ended at {deadline} unless it does some. {advice}"
    )
}

#[derive(Clone, Copy)]
struct Warning {
    deadline: Duration,
    /// How long it will have been idle by then.
    idle_by_then: Duration,
}

enum Awaited {
    Review,
    Warning {
        text: String,
        idle_for: Duration,
    },
    /// The job has woken while its warning was on the way.
    VoidWarning,
    Ending(String, JobEvidence),
}

pub(super) struct Case {
    /// As last seen, with the details of the last review if those are newer.
    pub(super) job: JobSnapshot,
    /// The details that the node knew at that review.
    outdated: Option<Arc<JobDetails>>,
    mode: Mode,
    stretch: Duration,
    warning: Option<Warning>,
    awaited: Option<Awaited>,
    next_at: Duration,
    /// The time under which an ending of its own counts against the hour, unless that proves to have failed.
    slot: Option<f64>,
    /// The last record of this stretch, which is not repeated.
    said: Option<[&'static str; 2]>,
}

impl Case {
    pub(super) fn new(job: JobSnapshot, mode: Mode) -> Self {
        let (outdated, stretch, warning, awaited, next_at, slot, said) = Default::default();
        Self { job, outdated, mode, stretch, warning, awaited, next_at, slot, said }
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.awaited.is_some()
    }

    pub(super) fn is_ending(&self) -> bool {
        matches!(self.awaited, Some(Awaited::Ending(..)))
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.warning.map(|warning| warning.deadline)
    }

    fn limit(&self, config: &Config) -> Duration {
        terms::chosen_limit(&self.job.details, config).unwrap_or(config.idle.after)
    }

    fn evidence(&self, config: &Config) -> JobEvidence {
        let JobSnapshot { totals: bill, details, share, .. } = &self.job;
        JobEvidence {
            scheduler: bill.job.scheduler.as_str().into(),
            job_id: bill.job.id.to_string(),
            job_name: details.name.clone().or(details.pod_name.clone()),
            user: bill.user.clone(),
            team: bill.team.to_string(),
            gpus: share * f64::from(details.nodes.unwrap_or(1)),
            inactive_seconds: self.stretch.as_secs_f64(),
            limit_seconds: self.limit(config).as_secs_f64(),
            requested_limit: terms::asked(details).map(String::from),
            recovered_gpu_hours: None,
        }
    }

    fn record(&mut self, docket: &mut Docket, what: [&'static str; 2], detail: String) {
        if self.said.replace(what) != Some(what) {
            docket.record(what, self.mode, detail, self.evidence(docket.config));
        }
    }

    fn ask(&self, docket: &mut Docket, task: ReaperTask) {
        let (job, details) = (self.job.totals.job.clone(), self.job.details.clone());
        docket.desk.intents.push(ReaperRequest { job, details, task });
    }

    fn done(&self) -> &'static str {
        if self.mode == Mode::Enforce { "done" } else { "recorded" }
    }

    fn withdraw(&mut self, docket: &mut Docket, why: &str) {
        if self.warning.take().is_some() {
            self.record(docket, ["withdraw", self.done()], why.into());
            if self.mode == Mode::Enforce {
                self.ask(
                    docket,
                    ReaperTask::Withdraw(format!(
                        "gpuwarden: the warning is withdrawn, since {why}"
                    )),
                );
            }
        }
    }

    /// Takes the job in as it is now.
    pub(super) fn follow(&mut self, docket: &mut Docket, job: &JobSnapshot) {
        let mode = docket.config.reaper.mode;
        self.outdated.take_if(|old| *old != job.details);
        let details = if self.outdated.is_some() { &self.job.details } else { &job.details };
        self.job = JobSnapshot { details: details.clone(), ..job.clone() };
        let stretch = job.idleness.map_or(self.stretch, |own| own.inactive_for);
        // A warning of a dry run has reached nobody.
        if stretch < self.stretch || mode != self.mode {
            let why = if mode == self.mode {
                "it has used its GPUs, or may have"
            } else {
                "reaper.mode has changed"
            };
            self.withdraw(docket, why);
            if matches!(self.awaited, Some(Awaited::Warning { .. })) {
                self.awaited = Some(Awaited::VoidWarning);
            }
            (self.mode, self.next_at, self.said) = (mode, Duration::ZERO, None);
        }
        self.stretch = stretch;
    }

    pub(super) fn advance(&mut self, docket: &mut Docket) {
        let Docket { now, config, .. } = *docket;
        let is_known = self.job.idleness.is_some();
        if self.is_waiting() || self.mode == Mode::Off || !is_known {
            return;
        }
        if self.stretch < self.limit(config) {
            return self.withdraw(docket, "its limit is now longer");
        }
        if let Some(list) =
            terms::exemption(&self.job.totals, &self.job.details, &config.reaper.exempt)
        {
            return self.spare(docket, format!("it is in reaper.exempt.{list}"));
        }
        if now >= self.next_at {
            self.awaited = Some(Awaited::Review);
            self.ask(docket, ReaperTask::Review);
        }
    }

    fn spare(&mut self, docket: &mut Docket, why: String) {
        self.withdraw(docket, &why);
        self.record(docket, ["warn", "skipped"], why);
    }

    fn free_slot(&mut self, docket: &mut Docket) {
        let (slot, ended_at) = (self.slot.take(), &mut docket.desk.ended_at);
        if let Some(place) = ended_at.iter().position(|&at| Some(at) == slot) {
            ended_at.remove(place);
        }
    }

    /// What is held up.
    fn action(&self) -> &'static str {
        if self.warning.is_some() { "end" } else { "warn" }
    }

    pub(super) fn answered(&mut self, docket: &mut Docket, answer: ReaperReply) {
        let Some(awaited) = self.awaited.take() else { return };
        self.next_at = docket.now + patience(docket.config);
        match (awaited, answer) {
            (Awaited::Review, ReaperReply::Reviewed(review)) => self.decide(docket, *review),
            (Awaited::VoidWarning, ReaperReply::Done) => {
                self.ask(
                    docket,
                    ReaperTask::Withdraw("gpuwarden: the warning is withdrawn".into()),
                );
            }
            (Awaited::Warning { text, idle_for }, ReaperReply::Done) => {
                self.warned(docket, text, idle_for)
            }
            (Awaited::Ending(reason, evidence), ReaperReply::Done) => {
                self.ended(docket, reason, evidence)
            }
            (_, ReaperReply::Blocked(why)) => {
                self.free_slot(docket);
                self.record(docket, [self.action(), "blocked"], why);
            }
            (_, ReaperReply::Failed(why)) => self.record(docket, [self.action(), "failed"], why),
            (_, ReaperReply::Done | ReaperReply::Reviewed(_)) => {}
        }
    }

    fn decide(&mut self, docket: &mut Docket, review: JobReview) {
        let Docket { now, config, .. } = *docket;
        let JobReview {
            details,
            running_for,
            time_left,
            other_nodes: elsewhere,
            obstacle,
            extend_command,
        } = review;
        let Some(running_for) = running_for else {
            return self.spare(docket, "it is not running".into());
        };
        self.free_slot(docket);
        let known = std::mem::replace(&mut self.job.details, details.into());
        self.outdated.get_or_insert(known);
        let (limit, idle_for) = (
            self.limit(config),
            self.stretch.min(running_for).min(elsewhere.map_or(Duration::MAX, |own| own.idle_for)),
        );
        // Up to when all its nodes are known to have been idle.
        let seen_at = now.saturating_sub(elsewhere.map_or(Duration::ZERO, |own| own.age));
        let is_exempt =
            terms::exemption(&self.job.totals, &self.job.details, &config.reaper.exempt).is_some();
        if self.mode == Mode::Off
            || self.job.idleness.is_none()
            || self.stretch < limit
            || is_exempt
        {
            return self.next_at = now;
        }
        match (obstacle, self.warning) {
            (Some(ReaperObstacle::NotFirst), _) => self.next_at = now + RARELY * patience(config),
            (Some(ReaperObstacle::Spared(why)), _) => {
                self.next_at = now + RARELY * patience(config);
                self.spare(docket, why);
            }
            (Some(ReaperObstacle::Unknown(why)), _) => {
                self.record(docket, [self.action(), "blocked"], why)
            }
            (None, _) if running_for < limit => {
                self.next_at = now + (limit - running_for);
                self.withdraw(docket, "it has been resumed or started anew");
            }
            (None, _) if idle_for < limit => {
                self.spare(docket, "it has worked on another of its nodes".into())
            }
            (None, None) => {
                let text = wording(docket, idle_for, &extend_command);
                if self.mode == Mode::DryRun {
                    return self.warned(docket, text, idle_for);
                }
                self.ask(docket, ReaperTask::Warn(text.clone()));
                self.awaited = Some(Awaited::Warning { text, idle_for });
            }
            // Unknown time stops the grace, as it does the clock.
            (None, Some(Warning { deadline, idle_by_then }))
                if seen_at < deadline || idle_for < idle_by_then =>
            {
                let left = deadline.saturating_sub(now).max(idle_by_then.saturating_sub(idle_for));
                self.next_at = self.next_at.min(now + left.max(patience(config) / 10));
            }
            (None, Some(_)) => self.end(docket, idle_for, time_left),
        }
    }

    fn warned(&mut self, docket: &mut Docket, text: String, idle_for: Duration) {
        let grace = docket.config.reaper.grace;
        self.warning =
            Some(Warning { deadline: docket.now + grace, idle_by_then: idle_for + grace });
        self.record(docket, ["warn", self.done()], text);
    }

    fn end(&mut self, docket: &mut Docket, idle_for: Duration, time_left: Option<Duration>) {
        let (config, ended_at) = (docket.config, &mut docket.desk.ended_at);
        ended_at.retain(|at| (docket.time - at).abs() < 3_600.0);
        if ended_at.len() >= config.reaper.max_per_hour {
            let why = format!(
                "{} endings here within the hour are all that reaper.max_per_hour allows",
                ended_at.len()
            );
            return self.record(docket, ["end", "blocked"], why);
        }
        ended_at.push(*self.slot.insert(docket.time));
        let mut evidence = self.evidence(config);
        // With no time limit to go by, it is taken to stay idle for as long again.
        evidence.recovered_gpu_hours =
            Some(evidence.gpus * time_left.unwrap_or(idle_for).as_secs_f64() / 3_600.0);
        let [idle, limit] = [idle_for, self.limit(config)].map(|own| span(own.as_secs_f64()));
        let reason =
            format!("gpuwarden: ended after {idle} without GPU work. Its limit was {limit}");
        if self.mode == Mode::DryRun {
            return self.ended(docket, reason, evidence);
        }
        self.ask(docket, ReaperTask::End { reason: reason.clone(), idle_for });
        self.awaited = Some(Awaited::Ending(reason, evidence));
    }

    fn ended(&mut self, docket: &mut Docket, reason: String, evidence: JobEvidence) {
        // One that lingers, or that a dry run has left, is left alone until it works again.
        (self.warning, self.slot, self.next_at) = (None, None, Duration::MAX);
        docket.record(["end", self.done()], self.mode, reason, evidence);
    }
}
