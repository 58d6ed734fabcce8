//! A GPU that is open: ticks it and its MIG instances, and keeps them within the budget.

use std::sync::Arc;
use std::time::Duration;

use crate::budget::Pressure;
use crate::fields::FieldReader;
use crate::lister::Subscription;
use crate::session::Session;
use crate::{Allowed, Clock, Feed, Notice, OpenedInstance, Poller, Signal, TickOutcome, Unknown};

/// An instance has nothing that changes faster, and a GPU can have seven.
const INSTANCE_INTERVAL: Duration = Duration::from_secs(1);

/// How often the costs of the queries are held against the budget.
const FIT_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct SampledGpu {
    index: u32,
    uuid: String,
    board: SampledDevice,
    /// The MIG instances, each with its id.
    instances: Vec<(u32, SampledDevice)>,
    /// The fingerprint of the MIG layout for which `instances` were opened.
    layout: Option<u64>,
    /// `None` until the layout has been read, and for a source with no processes.
    subscription: Option<Arc<Subscription>>,
    needs_subscription: bool,
    was_shared: bool,
    fit_at: Duration,
    /// The share of the wall clock that its queries would take at their full rate.
    pub(crate) load: f64,
}

/// A board or a MIG instance.
struct SampledDevice {
    poller: Poller,
    feed: Feed,
    fields: FieldReader,
}

impl SampledGpu {
    pub(crate) fn new(index: u32, uuid: String, board: Poller, feed: Feed) -> Self {
        Self {
            index,
            uuid,
            board: SampledDevice { poller: board, feed, fields: FieldReader::default() },
            instances: Vec::new(),
            layout: None,
            subscription: None,
            needs_subscription: true,
            was_shared: false,
            fit_at: Duration::ZERO,
            load: 0.0,
        }
    }

    pub(crate) fn tick(
        &mut self,
        session: &Session,
        now: Duration,
        allowed: Allowed,
    ) -> Result<TickOutcome, Unknown> {
        let clock = || session.control.clock.now();
        let mut outcome = self.board.poller.tick(clock, allowed, &self.board.feed)?;
        if outcome.is_alive && allowed == Allowed::All {
            self.follow_layout(session);
            let fields = &session.control.options.fields;
            self.board.fields.read_if_due(fields, &mut *self.board.poller.device, &self.uuid, None);
            // A board in MIG mode may not tell its memory use, but its instances do.
            outcome.memory_has_changed &= self.instances.is_empty();
            for (id, instance) in &mut self.instances {
                let of_instance = instance.poller.tick(clock, allowed, &instance.feed)?;
                outcome.has_lost_a_signal |= of_instance.has_lost_a_signal;
                outcome.memory_has_changed |= of_instance.memory_has_changed;
                instance.fields.read_if_due(
                    fields,
                    &mut *instance.poller.device,
                    &self.uuid,
                    Some(*id),
                );
            }
        }

        // A stale MIG handle and a change of mode both first show as a reading that stops.
        if outcome.has_lost_a_signal {
            self.board.feed.recheck();
        }
        if let Some(subscription) = &self.subscription {
            session.lister.report(subscription, outcome);
        }

        if now >= self.fit_at {
            let is_shared = self.board.feed.is_shared();
            if is_shared && !self.was_shared {
                session.lister.replan();
            }
            self.was_shared = is_shared;
            self.fit_at = Clock::next_deadline(now, FIT_PERIOD);
            self.fit(session);
        }
        Ok(outcome)
    }

    /// Opens the MIG instances anew if they have changed, and tells the lister whose processes to list.
    fn follow_layout(&mut self, session: &Session) {
        if let Some(layout) = self.board.poller.take_layout()
            && self.layout != Some(layout)
        {
            self.instances.clear();
            let opened = self.open_instances(session);
            self.layout = opened.is_ok().then_some(layout);
            self.instances = opened.unwrap_or_default();
            self.needs_subscription = true;
        }
        if self.needs_subscription && self.board.poller.has_read(Signal::MigInstances) {
            self.needs_subscription = false;
            self.subscription = self.subscribe(session);
        }
    }

    fn subscribe(&self, session: &Session) -> Option<Arc<Subscription>> {
        let source = self.board.poller.device.process_source()?;
        let instances = self.instances.iter().map(|(id, device)| (*id, device.feed.clone()));
        Some(session.lister.subscribe(source, self.board.feed.clone(), instances.collect()))
    }

    fn open_instances(&mut self, session: &Session) -> Result<Vec<(u32, SampledDevice)>, Unknown> {
        let options = &session.control.options;
        let scope = session.driver.scope().of_instance();
        let interval = options.interval.max(INSTANCE_INTERVAL);
        let mut announced = Vec::new();
        let mut devices = Vec::new();
        for OpenedInstance { info, device } in self.board.poller.device.instances()? {
            let feed = Feed::new(interval);
            let poller = Poller::new(device, scope, interval, self.index);
            devices.push((
                info.id,
                SampledDevice { poller, feed: feed.clone(), fields: FieldReader::default() },
            ));
            announced.push((info, feed));
        }
        session.notify(Notice::MigLayout { uuid: self.uuid.clone(), instances: announced });
        Ok(devices)
    }

    /// The board and its instances share one budget.
    fn fit(&mut self, session: &Session) {
        let of_instances = self.instances.iter().flat_map(|(_, device)| device.poller.demands());
        let demands = self.board.poller.demands().chain(of_instances);
        self.load = demands.clone().map(|demand| demand.load).sum();
        let options = &session.control.options;
        let is_within_budget = self.load <= options.driver_budget;
        if !session.driver.has_budget() || (is_within_budget && !self.is_stretched()) {
            return;
        }
        let pressure = Pressure::to_fit(demands, options.driver_budget);
        self.board.poller.slow_down(pressure);
        for (_, instance) in &mut self.instances {
            instance.poller.slow_down(pressure);
        }
    }

    fn is_stretched(&self) -> bool {
        let mut instances = self.instances.iter();
        self.board.poller.is_stretched()
            || instances.any(|(_, device)| device.poller.is_stretched())
    }
}
