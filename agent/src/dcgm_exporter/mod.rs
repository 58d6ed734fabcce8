//! dcgm-exporter's flags, counter lists, names and labels. The rest of the agent sees an `Annex`.

mod entities;
mod events;
mod flags;
mod list;
mod render;
mod table;
mod upkeep;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use gpuwarden_config::dcgm_exporter::{DcgmExporterSettings, HostLabel};
use gpuwarden_config::{Config, ConfigError, SourceName};
use gpuwarden_model::allocation::AllocationSource;
use gpuwarden_sampler::Fields;
use gpuwarden_schedulers::detect_scheduler;
use gpuwarden_schedulers::kubernetes::containers::{Holder, Wanted};
use regex_lite::Regex;

use self::entities::Devices;
use self::events::Events;
pub(crate) use self::flags::{Flags, Request};
use self::list::{List, Origin};
use crate::export::{ExtraExporter, PublishedSnapshot, SharedSnapshot};
use crate::samplers::Samplers;

/// What its flags choose.
#[derive(Clone, Debug)]
struct Style {
    stands_alone: bool,
    devices: Devices,
    interval: Duration,
    xid_window: Duration,
    clock_window: Duration,
    host_label: Option<HostLabel>,
    has_no_hostname: bool,
    has_old_labels: bool,
    replaces_blanks: bool,
    pods: Option<Pods>,
}

#[derive(Clone, Debug, Default)]
struct Pods {
    socket: PathBuf,
    wanted: Wanted,
    with_uid: bool,
    /// Of those that are shown. With no pattern, all are.
    with_labels: Option<Vec<Regex>>,
    are_virtual: bool,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            stands_alone: false,
            devices: Devices::default(),
            interval: Duration::from_secs(30),
            xid_window: Duration::from_mins(5),
            clock_window: Duration::from_mins(5),
            host_label: None,
            has_no_hostname: false,
            has_old_labels: false,
            replaces_blanks: false,
            pods: None,
        }
    }
}

pub(crate) struct Exporter {
    style: Style,
    fields: Fields,
    list: RefCell<List>,
    events: RefCell<Events>,
    holders: RefCell<Vec<Holder>>,
}

impl Exporter {
    fn new(style: Style, list: List) -> Rc<Self> {
        let (fields, events, holders) = Default::default();
        let exporter = Self { style, fields, list: list.into(), events, holders };
        exporter.want_fields();
        exporter.into()
    }

    fn want_fields(&self) {
        let period = self.style.interval.clamp(Duration::from_secs(1), Duration::from_secs(10));
        let ids: BTreeSet<_> =
            self.list.borrow().rows.iter().filter_map(|row| row.field.asked()).collect();
        self.fields.want(Vec::from_iter(ids), period);
    }
}

fn list_of(
    DcgmExporterSettings { names, counters, .. }: &DcgmExporterSettings,
) -> Result<Option<List>, ConfigError> {
    counters.clone().map(Origin::File).or(names.map(Origin::BuiltIn)).map(List::load).transpose()
}

/// For `config check`.
pub(crate) fn check(config: &Config) -> Result<(), ConfigError> {
    list_of(&config.dcgm_exporter).map(drop)
}

/// Its series beside ours, if the settings ask for them.
pub(crate) fn beside(config: &Config) -> anyhow::Result<Option<Rc<dyn ExtraExporter>>> {
    let has_pods = config.sampling.source != SourceName::Sim
        && detect_scheduler(config) == Some(AllocationSource::Kubernetes);
    let pods = has_pods.then(|| Pods {
        socket: config.host.kubelet_socket.clone(),
        wanted: Wanted { claims: true, ..Wanted::default() },
        ..Pods::default()
    });
    let style = Style { host_label: config.dcgm_exporter.hostname_label, pods, ..Style::default() };
    Ok(list_of(&config.dcgm_exporter)?
        .map(|list| Exporter::new(style, list) as Rc<dyn ExtraExporter>))
}

impl ExtraExporter for Exporter {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn attend(
        self: Rc<Self>,
        board: SharedSnapshot,
        samplers: Arc<Samplers>,
    ) -> LocalBoxFuture<'static, ()> {
        let following = async move {
            let node = self.follow_node(&board, &samplers);
            tokio::join!(node, self.follow_list(), self.follow_pods(&board));
        };
        following.boxed_local()
    }

    fn metrics(&self, page: &PublishedSnapshot) -> String {
        self.render(page)
    }

    fn stands_alone(&self) -> bool {
        self.style.stands_alone
    }

    fn fixed(&self, path: &str) -> Option<(&'static str, &'static str)> {
        let page = "<html><title>gpuwarden as dcgm-exporter</title><a href=\"./metrics\">Metrics</a> <a href=\"./health\">Health</a></html>\n";
        match path {
            "/health" => Some(("text/plain; charset=utf-8", "OK")),
            "/" if self.style.stands_alone => Some(("text/html; charset=utf-8", page)),
            _ => None,
        }
    }
}
