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

/// For a request or a connection that has to wait.
const RETRY_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The client has yet to complete its request.
    Asking,
    /// The request waits for others of the same client.
    Queued,
    Making,
    Sending,
    /// The end of the answer is in our buffer.
    Flushing,
    Resting,
}

/// One connection's place among the others.
pub(super) struct Slot {
    pub(super) client: Client,
    slots: Rc<Slots>,
    stage: Cell<Stage>,
    stage_began: Cell<Instant>,
    /// Since when the client has taken none of what we have for it.
    blocked_since: Cell<Option<Instant>>,
    displaced: Notify,
}

pub(super) struct Slots {
    limits: ServerSettings,
    open: RefCell<Vec<Rc<Slot>>>,
}

impl Slots {
    pub(super) fn new(limits: ServerSettings) -> Rc<Self> {
        Rc::new(Self { limits, open: RefCell::default() })
    }

    /// Refusing a newcomer would let idle clients keep Prometheus out, so another makes room.
    pub(super) async fn admit(self: &Rc<Self>, client: Client) -> Rc<Slot> {
        while self.open.borrow().len() >= self.limits.max_connections {
            if !self.displace_one() {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        }
        let slot = Rc::new(Slot {
            client,
            slots: self.clone(),
            stage: Cell::new(Stage::Asking),
            stage_began: Cell::new(Instant::now()),
            blocked_since: Cell::new(None),
            displaced: Notify::new(),
        });
        self.open.borrow_mut().push(slot.clone());
        slot
    }

    /// Among the connections that are not being answered, closes the oldest of the client that has
    /// the most. Returns whether there was one.
    pub(super) fn displace_one(&self) -> bool {
        let mut spare = self.open.borrow().clone();
        spare.retain(|slot| !slot.has_turn() || slot.is_stalled());
        let mut counts = BTreeMap::<Client, usize>::new();
        for slot in &spare {
            *counts.entry(slot.client).or_default() += 1;
        }
        spare.retain(|slot| Some(&counts[&slot.client]) == counts.values().max());
        let Some(oldest) = spare.iter().min_by_key(|slot| slot.stage_began.get()) else {
            return false;
        };
        oldest.displace();
        true
    }

    /// A client may have a quarter of the connections answered at a time, and only one once half of
    /// them are.
    fn has_turn_for(&self, client: Client) -> bool {
        let open = self.open.borrow();
        let in_all = open.iter().filter(|slot| slot.has_turn()).count();
        let of_client = open.iter().filter(|slot| slot.has_turn() && slot.client == client).count();
        let max = self.limits.max_connections;
        of_client == 0 || (of_client < max / 4 && in_all < max / 2)
    }

    fn stalled_slot_of(&self, client: Client) -> Option<Rc<Slot>> {
        let open = self.open.borrow();
        open.iter()
            .find(|slot| slot.client == client && slot.has_turn() && slot.is_stalled())
            .cloned()
    }
}

impl Slot {
    pub(super) fn stage(&self) -> Stage {
        self.stage.get()
    }

    pub(super) fn enter(&self, stage: Stage) {
        self.stage.set(stage);
        self.stage_began.set(Instant::now());
    }

    /// Waits until this client may have another request answered.
    pub(super) async fn take_turn(&self) {
        self.enter(Stage::Queued);
        while !self.slots.has_turn_for(self.client) {
            match self.slots.stalled_slot_of(self.client) {
                Some(stalled) => stalled.displace(),
                None => tokio::time::sleep(RETRY_EVERY).await,
            }
        }
        self.enter(Stage::Making);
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

    /// There is none while the client is waiting for us.
    fn deadline(&self) -> Option<Instant> {
        let limits = &self.slots.limits;
        let timeout = match self.stage.get() {
            Stage::Asking => limits.header_timeout,
            Stage::Sending | Stage::Flushing | Stage::Resting => limits.idle_timeout,
            Stage::Queued | Stage::Making => return None,
        };
        Some(self.stage_began.get() + timeout)
    }

    /// Returns when the connection has to make room for another.
    pub(super) async fn displaced(&self) {
        self.displaced.notified().await;
    }

    pub(super) fn release(&self) {
        self.slots.open.borrow_mut().retain(|slot| !std::ptr::eq(&**slot, self));
    }

    fn displace(&self) {
        self.release();
        self.displaced.notify_one();
    }

    fn has_turn(&self) -> bool {
        match self.stage.get() {
            Stage::Making | Stage::Sending | Stage::Flushing => true,
            Stage::Asking | Stage::Queued | Stage::Resting => false,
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

    fn slots(max_connections: usize) -> Rc<Slots> {
        Slots::new(ServerSettings { max_connections, ..ServerSettings::default() })
    }

    fn admit(slots: &Rc<Slots>, uid: u32) -> Rc<Slot> {
        slots.admit(Client::User(uid)).now_or_never().expect("there is room")
    }

    fn gets_turn(slot: &Slot) -> bool {
        slot.take_turn().now_or_never().is_some()
    }

    fn is_displaced(slot: &Slot) -> bool {
        slot.displaced().now_or_never().is_some()
    }

    #[tokio::test]
    async fn a_flood_displaces_only_its_own_unanswered_connections() {
        let slots = slots(8);
        let resting = admit(&slots, 1);
        let answered = admit(&slots, 2);
        assert!(gets_turn(&answered));
        let flood: Vec<_> = (0..100).map(|_| admit(&slots, 2)).collect();
        assert!(!is_displaced(&resting) && !is_displaced(&answered));
        assert_eq!(flood.iter().filter(|slot| !is_displaced(slot)).count(), 6);
    }

    #[tokio::test]
    async fn clients_that_take_all_their_turns_leave_one_for_a_newcomer() {
        let slots = slots(16);
        let turns =
            [1, 2, 3, 4].map(|uid| (0..10).filter(|_| gets_turn(&admit(&slots, uid))).count());
        assert_eq!(turns, [4, 4, 1, 1]);
        assert!(gets_turn(&admit(&slots, 5)));
    }

    #[tokio::test]
    async fn a_reader_that_has_stopped_gives_its_turn_to_the_next_request() {
        let slots = slots(4);
        let reader = admit(&slots, 1);
        let next = admit(&slots, 1);
        assert!(gets_turn(&reader));
        reader.set_blocked(true);
        assert!(!gets_turn(&next));
        reader.blocked_since.set(Some(Instant::now() - STALLED_AFTER));
        assert!(gets_turn(&next) && is_displaced(&reader));
    }
}
