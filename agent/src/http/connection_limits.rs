//! Shares a listener's connections among its clients.
//!
//! A connection whose request is being answered is never closed to make room. To keep that from
//! locking others out, one client has only a share of the connections answered at a time, and its
//! further requests wait.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use gpuwarden_config::ServerSettings;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::client::Client;

/// A client that has taken nothing of its answer for this long has stopped reading.
const STALLED_AFTER: Duration = Duration::from_secs(2);

/// How often a request or a connection that has to wait tries again.
const RETRY_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestStage {
    /// The client has yet to complete its request.
    ReadingRequest,
    /// The request waits for others of the same client.
    Queued,
    Handling,
    Sending,
    /// The end of the answer is in our buffer.
    Flushing,
    /// The connection is open, and waits for the next request.
    KeptAlive,
}

/// What the limiter knows about one open connection.
pub(super) struct TrackedConnection {
    pub(super) client: Client,
    limiter: Rc<ConnectionLimiter>,
    stage: Cell<RequestStage>,
    stage_began: Cell<Instant>,
    /// Since when the client has taken none of what we have for it.
    blocked_since: Cell<Option<Instant>>,
    evicted: Notify,
}

pub(super) struct ConnectionLimiter {
    limits: ServerSettings,
    open: RefCell<Vec<Rc<TrackedConnection>>>,
}

impl ConnectionLimiter {
    pub(super) fn new(limits: ServerSettings) -> Rc<Self> {
        Rc::new(Self { limits, open: RefCell::default() })
    }

    /// Refusing a newcomer would let idle clients keep Prometheus out, so another makes room.
    pub(super) async fn admit(self: &Rc<Self>, client: Client) -> Rc<TrackedConnection> {
        while self.open.borrow().len() >= self.limits.max_connections {
            let has_made_room = self.evict_one();
            if !has_made_room {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        }
        let connection = Rc::new(TrackedConnection {
            client,
            limiter: self.clone(),
            stage: Cell::new(RequestStage::ReadingRequest),
            stage_began: Cell::new(Instant::now()),
            blocked_since: Cell::new(None),
            evicted: Notify::new(),
        });
        self.open.borrow_mut().push(connection.clone());
        connection
    }

    /// Among the connections that are not being answered, closes the oldest of the client that has
    /// the most. Returns whether there was one.
    pub(super) fn evict_one(&self) -> bool {
        let mut candidates = self.open.borrow().clone();
        candidates.retain(|connection| !connection.has_turn() || connection.is_stalled());
        let mut counts = BTreeMap::<Client, usize>::new();
        for connection in &candidates {
            *counts.entry(connection.client).or_default() += 1;
        }
        let highest_count = counts.values().max();
        candidates.retain(|connection| counts.get(&connection.client) == highest_count);

        let Some(oldest) = candidates.iter().min_by_key(|connection| connection.stage_began.get())
        else {
            return false;
        };
        oldest.evict();
        true
    }

    /// A client may have a quarter of the connections answered at a time, and only one once half of
    /// them are.
    fn has_turn_for(&self, client: Client) -> bool {
        let open = self.open.borrow();
        let active = open.iter().filter(|connection| connection.has_turn()).count();
        let active_of_client = open
            .iter()
            .filter(|connection| connection.has_turn() && connection.client == client)
            .count();
        let max = self.limits.max_connections;
        active_of_client == 0 || (active_of_client < max / 4 && active < max / 2)
    }

    fn stalled_connection_of(&self, client: Client) -> Option<Rc<TrackedConnection>> {
        let open = self.open.borrow();
        open.iter()
            .find(|connection| {
                connection.client == client && connection.has_turn() && connection.is_stalled()
            })
            .cloned()
    }
}

impl TrackedConnection {
    pub(super) fn stage(&self) -> RequestStage {
        self.stage.get()
    }

    pub(super) fn enter(&self, stage: RequestStage) {
        self.stage.set(stage);
        self.stage_began.set(Instant::now());
    }

    /// Waits until this client may have another request answered.
    pub(super) async fn take_turn(&self) {
        self.enter(RequestStage::Queued);
        while !self.limiter.has_turn_for(self.client) {
            match self.limiter.stalled_connection_of(self.client) {
                Some(stalled) => stalled.evict(),
                None => tokio::time::sleep(RETRY_EVERY).await,
            }
        }
        self.enter(RequestStage::Handling);
    }

    /// Call it after each attempt to write.
    pub(super) fn set_blocked(&self, is_blocked: bool) {
        let since = self.blocked_since.get().unwrap_or_else(Instant::now);
        self.blocked_since.set(is_blocked.then_some(since));
    }

    /// Runs `serving` until it ends, or until the client has taken too long over a stage.
    pub(super) async fn limit_time(&self, serving: impl Future<Output = ()>) {
        let mut serving = pin!(serving);
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        poll_fn(|context| {
            if serving.as_mut().poll(context).is_ready() {
                return Poll::Ready(());
            }
            let Some(deadline) = self.deadline() else { return Poll::Pending };
            timer.as_mut().reset(deadline);
            timer.as_mut().poll(context)
        })
        .await;
    }

    /// There is no deadline while the client is waiting for us.
    fn deadline(&self) -> Option<Instant> {
        let limits = &self.limiter.limits;
        let timeout = match self.stage.get() {
            RequestStage::ReadingRequest => limits.header_timeout,
            RequestStage::Sending | RequestStage::Flushing | RequestStage::KeptAlive => {
                limits.idle_timeout
            }
            RequestStage::Queued | RequestStage::Handling => return None,
        };
        Some(self.stage_began.get() + timeout)
    }

    /// Returns when the connection has to make room for another.
    pub(super) async fn evicted(&self) {
        self.evicted.notified().await;
    }

    pub(super) fn release(&self) {
        self.limiter.open.borrow_mut().retain(|connection| !std::ptr::eq(&**connection, self));
    }

    fn evict(&self) {
        self.release();
        self.evicted.notify_one();
    }

    fn has_turn(&self) -> bool {
        match self.stage.get() {
            RequestStage::Handling | RequestStage::Sending | RequestStage::Flushing => true,
            RequestStage::ReadingRequest | RequestStage::Queued | RequestStage::KeptAlive => false,
        }
    }

    fn is_stalled(&self) -> bool {
        self.blocked_since.get().is_some_and(|since| since.elapsed() >= STALLED_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn limiter(max_connections: usize) -> Rc<ConnectionLimiter> {
        ConnectionLimiter::new(ServerSettings { max_connections, ..ServerSettings::default() })
    }

    fn admit(limiter: &Rc<ConnectionLimiter>, uid: u32) -> Rc<TrackedConnection> {
        limiter.admit(Client::User(uid)).now_or_never().expect("there is room")
    }

    fn gets_turn(connection: &TrackedConnection) -> bool {
        connection.take_turn().now_or_never().is_some()
    }

    fn is_evicted(connection: &TrackedConnection) -> bool {
        connection.evicted().now_or_never().is_some()
    }

    #[tokio::test]
    async fn a_flood_evicts_only_its_own_unanswered_connections() {
        let limiter = limiter(8);
        let kept_alive = admit(&limiter, 1);
        let answered = admit(&limiter, 2);
        assert!(gets_turn(&answered));
        let flood: Vec<_> = (0..100).map(|_| admit(&limiter, 2)).collect();
        assert!(!is_evicted(&kept_alive) && !is_evicted(&answered));
        assert_eq!(flood.iter().filter(|connection| !is_evicted(connection)).count(), 6);
    }

    #[tokio::test]
    async fn clients_that_take_all_their_turns_leave_one_for_a_newcomer() {
        let limiter = limiter(16);
        let turns =
            [1, 2, 3, 4].map(|uid| (0..10).filter(|_| gets_turn(&admit(&limiter, uid))).count());
        assert_eq!(turns, [4, 4, 1, 1]);
        assert!(gets_turn(&admit(&limiter, 5)));
    }

    #[tokio::test]
    async fn a_reader_that_has_stopped_gives_its_turn_to_the_next_request() {
        let limiter = limiter(4);
        let reader = admit(&limiter, 1);
        let next = admit(&limiter, 1);
        assert!(gets_turn(&reader));
        reader.set_blocked(true);
        assert!(!gets_turn(&next));
        reader.blocked_since.set(Some(Instant::now() - STALLED_AFTER));
        assert!(gets_turn(&next) && is_evicted(&reader));
    }
}
