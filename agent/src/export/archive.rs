//! The routes that read the ledger.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use gpuwarden_config::Config;
use gpuwarden_model::ledger::{LedgerFilter, LedgerRow};
use gpuwarden_reports::report::{Grouping, ReportBuilder};
use gpuwarden_schedulers::user_name;
use gpuwarden_store as store;
use gpuwarden_store::Reader;
use hyper::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::client::Client;
use super::privacy::Scope;
use super::workers::Workers;

pub(super) const LEDGER_ROUTE: &str = "/api/v1/ledger";
pub(crate) const SAVE_ROUTE: &str = "/control/save";

/// So that no user can make the agent hold much memory.
const PAGE_ROWS: usize = 200;
const READERS: usize = 2;
const SAVE_PATIENCE: Duration = Duration::from_secs(3);

type Answer = Result<Vec<u8>, (StatusCode, String)>;

/// Some of a user's rows.
#[derive(Serialize, Deserialize)]
pub(crate) struct LedgerPage {
    pub(crate) rows: Vec<LedgerRow>,
    /// The `after` of the next request.
    pub(crate) next: Option<i64>,
}

impl LedgerPage {
    pub(crate) fn route(
        LedgerFilter { since, until, job, .. }: &LedgerFilter,
        after: i64,
    ) -> String {
        let job =
            job.as_ref().map(|id| format!("&job={}", utf8_percent_encode(id, NON_ALPHANUMERIC)));
        let parts =
            [since.map(|at| format!("&since={at}")), until.map(|at| format!("&until={at}")), job];
        format!("{LEDGER_ROUTE}?after={after}{}", parts.into_iter().flatten().collect::<String>())
    }
}

pub(super) fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn parse(query: &str) -> Option<(LedgerFilter, i64)> {
    let (mut selection, mut after) = (LedgerFilter::default(), 0);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=')? {
            ("after", text) => after = text.parse().ok()?,
            ("since", text) => selection.since = Some(text.parse().ok()?),
            ("until", text) => selection.until = Some(text.parse().ok()?),
            ("job", text) => selection.job = Some(decode(text)),
            _ => return None,
        }
    }
    Some((selection, after))
}

pub(crate) struct LedgerApi {
    dir: PathBuf,
    low_utilization: Cell<f64>,
    save: Box<dyn Fn(oneshot::Sender<()>)>,
    readers: Workers,
}

impl LedgerApi {
    /// `save` has the ledger saved, and then drops the sender.
    pub(crate) fn new(config: &Config, save: impl Fn(oneshot::Sender<()>) + 'static) -> Self {
        let (dir, low_utilization) = (config.records_dir(), config.findings.low_utilization.into());
        Self { dir, low_utilization, save: Box::new(save), readers: Workers::new(READERS) }
    }

    pub(crate) fn reload(&self, config: &Config) {
        self.low_utilization.set(config.findings.low_utilization);
    }

    pub(super) async fn save(&self) {
        let (sender, saved) = oneshot::channel();
        (self.save)(sender);
        let _ = tokio::time::timeout(SAVE_PATIENCE, saved).await;
    }

    async fn read<T: Send + 'static>(
        &self,
        client: Client,
        read: impl FnOnce(&Reader) -> Result<T, store::StoreError> + Send + 'static,
    ) -> Result<T, (StatusCode, String)> {
        let dir = self.dir.clone();
        let work = move || {
            read(
                &Reader::open(&dir)?
                    .ok_or(store::StoreError::Unusable("nothing has been stored".into()))?,
            )
        };
        let cause = match self.readers.run(client, work).await {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(error)) => error.to_string(),
            Err(timed_out) => timed_out.to_string(),
        };
        Err((StatusCode::SERVICE_UNAVAILABLE, format!("cannot read the ledger: {cause}\n")))
    }

    /// As last saved.
    pub(super) async fn job(&self, id: String, scope: Scope, client: Client) -> Answer {
        let (job, uid, low_utilization) = (Some(id), scope.uid(), self.low_utilization.get());
        let read = move |reader: &Reader| {
            let selection =
                LedgerFilter { job, user: uid.map(user_name), uid, ..LedgerFilter::default() };
            let mut tally = ReportBuilder::new(selection.clone());
            reader.ledger(&selection, (0, usize::MAX), |entry| {
                if scope.shows(&entry) {
                    tally.add(entry);
                }
            })?;
            Ok(tally.finish(Grouping::Job, low_utilization).latest_as_json())
        };
        let missing = "this node's ledger has no such job that you may see\n";
        self.read(client, read).await?.ok_or((StatusCode::NOT_FOUND, missing.into()))
    }

    pub(super) async fn sheet(&self, query: &str, scope: Scope, client: Client) -> Answer {
        let bad = "expected after=, job=, and since= and until= in Unix seconds\n";
        let (mut selection, after) = parse(query).ok_or((StatusCode::BAD_REQUEST, bad.into()))?;
        if let Some(job) = scope.job() {
            selection.job.get_or_insert_with(|| job.id.to_string());
        }
        if after == 0 {
            self.save().await;
        }
        let uid = scope.uid();
        let read = move |reader: &Reader| {
            let (selection, mut rows) =
                (LedgerFilter { user: uid.map(user_name), uid, ..selection }, Vec::new());
            let next = reader.ledger(&selection, (after, PAGE_ROWS), |entry| rows.push(entry))?;
            rows.retain(|entry| scope.shows(entry));
            Ok(serde_json::to_vec(&LedgerPage { rows, next }).expect("every key is a string"))
        };
        self.read(client, read).await
    }
}
