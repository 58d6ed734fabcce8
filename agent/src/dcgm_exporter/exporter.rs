//! The exporter's state, and the tasks that keep it up to date between scrapes.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use gpuwarden_sampler::Fields;
use gpuwarden_schedulers::kubernetes::containers::ContainerGpu;
use tracing::{info, warn};

use super::background::{self, SkippedCounterLog};
use super::counter_list::CounterList;
use super::events::EventCounts;
use super::options::ExporterOptions;
use super::render::Renderer;
use crate::http::{ExtraExporter, StaticPage};
use crate::published::{PublishedSnapshot, SharedSnapshot};
use crate::samplers::Samplers;

/// The engine publishes a snapshot this often.
const OBSERVE_EVERY: Duration = Duration::from_millis(500);
const RELOAD_LIST_EVERY: Duration = Duration::from_secs(2);

const INDEX_PAGE: &str = "<html><title>gpuwarden as dcgm-exporter</title><a href=\"./metrics\">Metrics</a> <a href=\"./health\">Health</a></html>\n";

pub(crate) struct DcgmExporter {
    options: ExporterOptions,
    fields: Fields,
    list: RefCell<CounterList>,
    events: RefCell<EventCounts>,
    holders: RefCell<Vec<ContainerGpu>>,
}

impl DcgmExporter {
    pub(super) fn new(options: ExporterOptions, list: CounterList) -> Rc<Self> {
        let exporter = Self {
            options,
            fields: Fields::default(),
            list: RefCell::new(list),
            events: RefCell::default(),
            holders: RefCell::default(),
        };
        exporter.request_fields();
        Rc::new(exporter)
    }

    pub(super) fn needs_profiling(&self) -> bool {
        self.list.borrow().needs_profiling()
    }

    /// Tells the samplers which further fields the list needs.
    fn request_fields(&self) {
        let period =
            self.options.collect_interval.clamp(Duration::from_secs(1), Duration::from_secs(10));
        let list = self.list.borrow();
        let ids: BTreeSet<_> =
            list.counters.iter().filter_map(|counter| counter.field.requested_id()).collect();
        self.fields.want(Vec::from_iter(ids), period);
    }

    async fn follow_snapshots(&self, shared_snapshot: &SharedSnapshot, samplers: &Samplers) {
        let mut log = SkippedCounterLog::default();
        loop {
            self.observe(&shared_snapshot.load(), samplers, &mut log);
            tokio::time::sleep(OBSERVE_EVERY).await;
        }
    }

    fn observe(
        &self,
        published: &PublishedSnapshot,
        samplers: &Samplers,
        log: &mut SkippedCounterLog,
    ) {
        let list = self.list.borrow();
        self.events.borrow_mut().observe(&published.snapshot, &self.options);
        log.warn_of_new(&list, published);
        // DCGM is most of dcgm-exporter's memory, so it is loaded only for what NVML lacks.
        if self.options.stands_alone && background::needs_dcgm(&list, &published.snapshot) {
            samplers.resume();
        }
    }

    async fn follow_list(&self) {
        loop {
            tokio::time::sleep(RELOAD_LIST_EVERY).await;
            match CounterList::reload(&self.list).await {
                Some(Ok(())) => {
                    self.request_fields();
                    info!("reloaded the list of counters");
                }
                Some(Err(cause)) => warn!("keeping the old list of counters: {cause}"),
                None => {}
            }
        }
    }

    async fn follow_pods(&self, shared_snapshot: &SharedSnapshot) {
        let Some(pod_options) = self.options.pods.clone() else { return };
        let node = shared_snapshot.load().build_info.node.clone();
        let mut updates = background::watch_pods(pod_options, node);
        while let Some(holders) = updates.recv().await {
            self.holders.replace(holders);
        }
    }
}

impl ExtraExporter for DcgmExporter {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn run(
        self: Rc<Self>,
        shared_snapshot: SharedSnapshot,
        samplers: Arc<Samplers>,
    ) -> LocalBoxFuture<'static, ()> {
        let tasks = async move {
            tokio::join!(
                self.follow_snapshots(&shared_snapshot, &samplers),
                self.follow_list(),
                self.follow_pods(&shared_snapshot)
            );
        };
        tasks.boxed_local()
    }

    fn metrics(&self, published: &PublishedSnapshot) -> String {
        let renderer = Renderer {
            options: &self.options,
            fields: &self.fields,
            list: &self.list.borrow(),
            events: &self.events.borrow(),
        };
        renderer.render(published, &self.holders.borrow())
    }

    fn stands_alone(&self) -> bool {
        self.options.stands_alone
    }

    fn static_page(&self, path: &str) -> Option<StaticPage> {
        match path {
            "/health" => Some(StaticPage { content_type: "text/plain; charset=utf-8", body: "OK" }),
            "/" if self.options.stands_alone => {
                Some(StaticPage { content_type: "text/html; charset=utf-8", body: INDEX_PAGE })
            }
            _ => None,
        }
    }
}
