//! One line of `doctor`'s output: what was looked at, what was found, and what to do about it.

use gpuwarden_schedulers::Diagnosis;

pub(crate) struct Check {
    pub(crate) subject: String,
    pub(crate) found: String,
    pub(crate) verdict: CheckOutcome,
}

pub(crate) enum CheckOutcome {
    Fine,
    /// Nothing is wrong, but this advice would let the agent do more.
    Note(String),
    /// Something is wrong, and this is the fix.
    Problem(String),
}

impl Check {
    /// A check that has passed, unless a fix or a note is added to it.
    pub(super) fn new(subject: impl Into<String>, found: impl Into<String>) -> Self {
        Self { subject: subject.into(), found: found.into(), verdict: CheckOutcome::Fine }
    }

    /// Makes the check a problem.
    pub(super) fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { verdict: CheckOutcome::Problem(fix.into()), ..self }
    }

    pub(super) fn with_note(self, advice: impl Into<String>) -> Self {
        Self { verdict: CheckOutcome::Note(advice.into()), ..self }
    }

    pub(super) fn from_diagnosis(subject: &str, diagnosis: Diagnosis) -> Self {
        match diagnosis {
            Diagnosis::Fine(found) => Self::new(subject, found),
            Diagnosis::Advice(advice) => Self::new(subject, advice.found).with_note(advice.fix),
            Diagnosis::Broken(problem) => Self::new(subject, problem.found).with_fix(problem.fix),
        }
    }

    /// The problem and its fix on one line, if there is a problem.
    pub(crate) fn problem(&self) -> Option<String> {
        let CheckOutcome::Problem(fix) = &self.verdict else { return None };
        Some(format!("{}: {}. {fix}", self.subject, self.found))
    }
}
