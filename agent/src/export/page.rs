//! A published snapshot, with each of its encodings made at most once, when first asked for.

use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use gpuwarden_config::SourceName;
use gpuwarden_engine::Snapshot;

use super::exposition::{self, ExpositionFormat};
use super::privacy::{self, Audience};
use super::process::ProcessStats;
use super::status::{Status, Withheld};

/// Where the engine's thread puts the newest page, and the server finds it.
pub(crate) type SharedSnapshot = Arc<ArcSwap<PublishedSnapshot>>;

/// What does not change while the agent runs.
#[derive(Debug, Default)]
pub struct BuildInfo {
    /// Random, and part of the id of each row of the ledger.
    pub(crate) run_id: String,
    pub(crate) node: String,
    pub(crate) source: SourceName,
    pub(crate) supplement: Option<SourceName>,
}

#[derive(Debug)]
pub struct PublishedSnapshot {
    pub(crate) about: Arc<BuildInfo>,
    pub(crate) snapshot: Snapshot,
    pub(crate) ready: bool,
    pub(super) published_at: Instant,
    /// What was taken out of the snapshot, if this is the copy for anonymous callers.
    pub(super) withheld: Option<Withheld>,
    anonymous: OnceLock<Arc<PublishedSnapshot>>,
    process: OnceLock<Option<ProcessStats>>,
    /// By format, then plain and gzipped.
    metrics: [[OnceLock<Bytes>; 2]; 2],
    status: OnceLock<Bytes>,
}

impl PublishedSnapshot {
    /// The engine publishes twice a second whatever the driver does. A page this old means that
    /// the agent itself is stuck, and frozen values must not pass for fresh ones.
    pub(crate) fn is_stale(&self) -> bool {
        self.age() > Duration::from_secs(15)
    }

    pub(crate) fn age(&self) -> Duration {
        self.published_at.elapsed()
    }

    pub fn new(about: Arc<BuildInfo>, snapshot: Snapshot, ready: bool) -> Self {
        Self {
            about,
            snapshot,
            ready,
            published_at: Instant::now(),
            withheld: None,
            anonymous: OnceLock::new(),
            process: OnceLock::new(),
            metrics: Default::default(),
            status: OnceLock::new(),
        }
    }

    pub(super) fn seen_by(self: Arc<Self>, audience: Audience) -> Arc<Self> {
        let redact = || {
            let (snapshot, withheld) = privacy::for_anonymous(&self.snapshot);
            let page = Self::new(self.about.clone(), snapshot, self.ready);
            Arc::new(Self { published_at: self.published_at, withheld: Some(withheld), ..page })
        };
        match audience {
            Audience::Trusted => self,
            Audience::Anonymous => self.anonymous.get_or_init(redact).clone(),
        }
    }

    pub(super) fn process(&self) -> Option<&ProcessStats> {
        self.process.get_or_init(|| ProcessStats::read().ok()).as_ref()
    }

    pub fn metrics(self: &Arc<Self>, format: ExpositionFormat, gzip: bool) -> Bytes {
        let [plain, gzipped] = &self.metrics[format as usize];
        let text = plain.get_or_init(|| exposition::encode(self.clone(), format).into());
        if gzip { gzipped.get_or_init(|| compress(text).into()) } else { text }.clone()
    }

    pub(super) fn status(&self) -> Bytes {
        let encode =
            || serde_json::to_vec(&Status::of(self)).expect("every key is a string").into();
        self.status.get_or_init(encode).clone()
    }
}

pub(super) fn compress(text: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text).and_then(|()| encoder.finish()).expect("writing to memory")
}
