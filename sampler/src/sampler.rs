//! Starts, pauses and stops the threads that call the driver.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::control::{SamplerControl, Wanted};
use crate::discovery::Discovery;
use crate::{Clock, Notice, Options, StuckCall};

/// The threads that call the driver. Nothing else does, so nothing else can hang with it.
#[derive(Debug)]
pub struct Sampler {
    control: Arc<SamplerControl>,
    discovery: thread::Thread,
}

impl Sampler {
    /// `notify` is called on the sampler's threads and from `pause` and `resume`, one call at a
    /// time. It must not block, or call the sampler.
    pub fn start(
        options: Options,
        clock: Clock,
        notify: impl Fn(Notice) + Send + 'static,
    ) -> std::io::Result<Self> {
        if options.paused {
            notify(Notice::Paused);
        }
        let control = Arc::new(SamplerControl::new(options, clock, Box::new(notify)));
        let discovery = Discovery::new(control.clone());
        let thread = thread::Builder::new().name("discovery".into()).spawn(|| discovery.run())?;
        Ok(Self { control, discovery: thread.thread().clone() })
    }

    /// Begins to shut the driver's library down and unload it. See [`Self::holds_driver`].
    pub fn pause(&self) {
        self.want(Wanted::Paused);
    }

    /// Finds the driver and its GPUs anew.
    pub fn resume(&self) {
        self.want(Wanted::Running);
    }

    /// False once a pause has taken effect, and until it ends.
    pub fn holds_driver(&self) -> bool {
        self.control.holds_driver()
    }

    /// The calls that were made at least that long ago, and have not returned.
    ///
    /// Ask at least once a second. A longer gap is taken for time in which the whole program was
    /// stopped, and is not counted against any call.
    pub fn stuck_calls(&self, after: Duration) -> Vec<StuckCall> {
        self.control.watchdog.stuck(after, self.control.clock.now())
    }

    /// Ends the threads and lets go of the driver. False if a call is still stuck after `timeout`.
    pub fn stop(&self, timeout: Duration) -> bool {
        self.want(Wanted::Stopped);
        let began = Instant::now();
        while self.holds_driver() && began.elapsed() < timeout {
            thread::sleep(Duration::from_millis(5));
        }
        !self.holds_driver()
    }

    fn want(&self, wanted: Wanted) {
        let has_changed = self.control.want(wanted);
        if has_changed {
            self.discovery.unpark();
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.want(Wanted::Stopped);
    }
}
