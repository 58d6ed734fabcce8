//! One GPU: opens it, ticks it, and tries again when it fails.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::sampled_gpu::SampledGpu;
use crate::session::{RETRY, Session};
use crate::{Allowed, Clock, Feed, GpuInfo, Notice, OpenedGpu, Poller, TickOutcome, Unknown};

pub(crate) struct GpuWorker {
    index: u32,
    open: Option<SampledGpu>,
    announced: Option<(GpuInfo, Feed)>,
    failure: Option<Failure>,
}

struct Failure {
    cause: Unknown,
    retry_at: Duration,
    /// The session's count of good ticks when it happened.
    good_ticks: u64,
}

impl GpuWorker {
    pub(crate) fn new(index: u32) -> Self {
        Self { index, open: None, announced: None, failure: None }
    }

    /// Does whatever is due for this GPU. Any call in here may hang.
    pub(crate) fn take_turn(&mut self, session: &Session, now: Duration, allowed: Allowed) {
        if self.open.is_none() {
            if allowed != Allowed::All
                || self.failure.as_ref().is_some_and(|failure| now < failure.retry_at)
            {
                return;
            }
            if self.has_driver_gone(session) {
                session.close();
            }
            if self.failure.is_some() && !session.is_open() {
                return;
            }
        }

        match self.sample(session, now, allowed) {
            Ok(TickOutcome { is_alive: true, .. }) => {
                self.failure = None;
                session.good_ticks.fetch_add(1, Relaxed);
            }
            Ok(TickOutcome { failure: Some((cause, since)), .. })
                if cause == Unknown::Denied
                    || now >= since + session.control.options.give_up_after =>
            {
                self.fail(session, cause);
            }
            Ok(_) => {}
            Err(cause) => self.fail(session, cause),
        }
    }

    /// The share of the wall clock that its queries would take at their full rate.
    pub(crate) fn load(&self) -> f64 {
        self.open.as_ref().map_or(0.0, |open| open.load)
    }

    /// Whether it has failed in this session without ever telling what it is.
    pub(crate) fn has_never_opened(&self) -> bool {
        self.failure.is_some() && self.announced.is_none()
    }

    /// The driver has not gone while it answers for another GPU.
    fn has_driver_gone(&self, session: &Session) -> bool {
        let Some(failure) = &self.failure else { return false };
        let no_gpu_answers = session.good_ticks.load(Relaxed) == failure.good_ticks;
        failure.cause == Unknown::DriverGone && no_gpu_answers
    }

    fn sample(
        &mut self,
        session: &Session,
        now: Duration,
        allowed: Allowed,
    ) -> Result<TickOutcome, Unknown> {
        let open = match &mut self.open {
            Some(open) => open,
            None => {
                let OpenedGpu { info, device } = session.driver.open(self.index)?;
                if self.announced.as_ref().is_some_and(|(known, _)| known.uuid != info.uuid) {
                    // Another worker may have this GPU already, so all must begin again.
                    session.is_renumbered.store(true, Relaxed);
                    return Ok(TickOutcome::default());
                }
                let interval = session.control.options.interval;
                let board = Poller::new(device, session.driver.scope(), interval, self.index);
                let uuid = info.uuid.clone();
                let feed = self.announce(session, info);
                self.open.insert(SampledGpu::new(self.index, uuid, board, feed))
            }
        };
        open.tick(session, now, allowed)
    }

    fn announce(&mut self, session: &Session, info: GpuInfo) -> Feed {
        if let Some((known, feed)) = &self.announced
            && *known == info
        {
            return feed.clone();
        }
        let feed = Feed::new(session.control.options.interval);
        session.notify(Notice::GpuFound { info: info.clone(), feed: feed.clone() });
        self.announced = Some((info, feed.clone()));
        feed
    }

    fn fail(&mut self, session: &Session, cause: Unknown) {
        if self.failure.as_ref().is_none_or(|failure| failure.cause != cause) {
            let uuid = self.announced.as_ref().map(|(info, _)| info.uuid.clone());
            session.notify(Notice::GpuFailed { index: self.index, uuid, cause });
        }
        self.open = None;
        // Half a period at least, so that the other GPUs have had their turns in between.
        let earliest = session.control.clock.now() + RETRY / 2;
        self.failure = Some(Failure {
            cause,
            retry_at: Clock::next_deadline(earliest, RETRY),
            good_ticks: session.good_ticks.load(Relaxed),
        });
    }
}
