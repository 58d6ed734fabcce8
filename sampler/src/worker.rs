//! One GPU's thread: opens the GPU, ticks on the shared deadlines, and retries when it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::discovery::{Notice, Notify};
use crate::poller::Poller;
use crate::source::Driver;
use crate::{Clock, Feed, GpuInfo, Unknown};

/// How often an absent driver or a failed GPU is tried again.
pub(crate) const RETRY: Duration = Duration::from_secs(2);

/// One connection to the driver. It is shut down when the last thread lets go of it.
pub(crate) struct Session {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) gpus: u32,
    interval: Duration,
    clock: Clock,
    notify: Notify,
    closed: AtomicBool,
}

impl Session {
    pub(crate) fn new(
        driver: Arc<dyn Driver>,
        interval: Duration,
        clock: Clock,
        notify: Notify,
    ) -> Result<Self, String> {
        let gpus = count(&*driver)?;
        Ok(Self { driver, gpus, interval, clock, notify, closed: AtomicBool::new(false) })
    }

    /// Fails when the handles of this session can no longer be trusted.
    pub(crate) fn check(&self) -> Result<(), String> {
        match count(&*self.driver)? {
            _ if self.closed.load(Relaxed) => Err("the driver was unloaded".into()),
            gpus if gpus == self.gpus => Ok(()),
            gpus => Err(format!("the driver listed {} GPUs and now lists {gpus}", self.gpus)),
        }
    }

    pub(crate) fn close(&self) {
        self.closed.store(true, Relaxed);
    }

    /// A thread that returns from a long call must not speak for a session that has been replaced.
    fn tell(&self, notice: Notice) {
        if !self.closed.load(Relaxed) {
            (self.notify)(notice);
        }
    }

    /// Sleeps until the next multiple of `period`. False if the session has closed.
    fn sleep(&self, period: Duration) -> bool {
        let mut now = self.clock.now();
        let deadline = Clock::next_deadline(now, period);
        while now < deadline && !self.closed.load(Relaxed) {
            thread::park_timeout(deadline - now);
            now = self.clock.now();
        }
        !self.closed.load(Relaxed)
    }
}

fn count(driver: &dyn Driver) -> Result<u32, String> {
    driver.gpu_count().map_err(|cause| format!("cannot count the GPUs: {cause}"))
}

pub(crate) fn spawn(session: Arc<Session>, index: u32) -> std::io::Result<JoinHandle<()>> {
    let worker = Worker { session, index, announced: None, last_failure: None };
    thread::Builder::new().name(format!("gpu-{index}")).spawn(move || worker.run())
}

struct Worker {
    session: Arc<Session>,
    index: u32,
    announced: Option<(GpuInfo, Feed)>,
    last_failure: Option<Unknown>,
}

impl Worker {
    fn run(mut self) {
        while let Err(cause) = self.sample() {
            if self.last_failure.replace(cause) != Some(cause) {
                let uuid = self.announced.as_ref().map(|(info, _)| info.uuid.clone());
                self.session.tell(Notice::GpuFailed { index: self.index, uuid, cause });
            }
            if cause == Unknown::DriverGone {
                self.session.close();
            }
            if !self.session.sleep(RETRY) {
                break;
            }
        }
    }

    /// Samples until the session closes or the GPU fails.
    fn sample(&mut self) -> Result<(), Unknown> {
        // Opening can hang too, which is why it happens here and not on the discovery thread.
        let (info, gpu) = self.session.driver.clone().open(self.index)?;
        let feed = self.announce(info);
        let mut poller = Poller::new(gpu, self.session.interval);
        loop {
            poller.tick(|| self.session.clock.now(), &feed)?;
            self.last_failure = None;
            if !self.session.sleep(self.session.interval) {
                return Ok(());
            }
        }
    }

    fn announce(&mut self, info: GpuInfo) -> Feed {
        if let Some((known, feed)) = &self.announced
            && *known == info
        {
            return feed.clone();
        }
        let feed = Feed::new(self.session.interval);
        self.session.tell(Notice::GpuFound { info: info.clone(), feed: feed.clone() });
        self.announced = Some((info, feed.clone()));
        feed
    }
}
