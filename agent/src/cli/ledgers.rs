//! Where the commands that look back find the past: this node's ledger, nodes' logs, or Prometheus.

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use gpuwarden_config::{Config, ConfigError, FleetSettings, HttpUrl, is_selector};
use gpuwarden_model::history::{HISTORY_DAYS, PastRun, RunQuery};
use gpuwarden_model::ledger::{LedgerFilter, LedgerRow};
use gpuwarden_reports::fleet::Prometheus;
use gpuwarden_reports::report::{self, FutureRows, Grouping, ReportBuilder};
use gpuwarden_store as store;
use gpuwarden_store::state_dir::CONTROL_SOCKET;

use super::{Home, Usage, client};
use crate::http::{LedgerPage, SAVE_ROUTE};

const DAY: f64 = 86_400.0;

pub(super) fn now() -> f64 {
    gpuwarden_io::clock::unix_time().as_secs_f64()
}

fn moment(text: &str) -> Result<f64, &'static str> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse()?);
    let time = text.parse::<jiff::Timestamp>().or_else(|_| in_utc());
    (humantime::parse_duration(text).ok().map(|ago| now() - ago.as_secs_f64()))
        .or(time.ok().map(|own| own.as_duration().as_secs_f64()))
        .ok_or("expected a time ago like 7d, a date like 2026-03-01, or a time like 2026-03-01T12:00:00+01:00")
}

#[derive(Args)]
pub(super) struct Period {
    /// A time ago, as in 7d, or a date or time, as in 2026-03-01 [default: 7d; for a ledger with --job, --from or --until, its start]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<f64>,
    /// The same, for the end. Dates and times with no offset are in UTC [default: now; for a ledger, its end]
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<f64>,
}

impl Period {
    pub(super) fn select(
        &self,
        ledgers: &Ledgers,
        job: Option<String>,
    ) -> anyhow::Result<LedgerFilter> {
        let is_plain = job.is_none() && ledgers.from.is_empty() && self.until.is_none();
        let since = self.since.or(is_plain.then(|| now() - 7.0 * DAY));
        ensure!(
            since.zip(self.until).is_none_or(|(since, until)| since < until),
            Usage("--since must be before --until".into())
        );
        Ok(LedgerFilter { since, until: self.until, job, ..LedgerFilter::default() })
    }
}

/// Prometheus needs both ends of a period.
pub(super) fn bounds(selection: &LedgerFilter) -> (f64, f64) {
    let until = selection.until.unwrap_or(f64::MAX).min(now());
    (selection.since.unwrap_or(until - 7.0 * DAY).min(until - 1.0), until)
}

#[derive(Args)]
pub(super) struct Credentials {
    /// A file with a bearer token for that server
    #[arg(long, value_name = "FILE")]
    bearer_token_file: Option<PathBuf>,
    /// The authority that signed its certificate, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

impl Credentials {
    pub(super) fn apply(&self, fleet: &mut FleetSettings) {
        fleet.bearer_token_file = self.bearer_token_file.clone().or(fleet.bearer_token_file.take());
        fleet.ca_file = self.ca_file.clone().or(fleet.ca_file.take());
    }
}

fn selector(text: &str) -> Result<String, &'static str> {
    is_selector(text).then(|| text.into()).ok_or(r#"expected matchers like cluster="east""#)
}

#[derive(Args)]
pub(super) struct Ledgers {
    #[command(flatten)]
    pub(super) home: Home,
    /// Merge these logs of nodes' ledgers in place of the database. They may be gzipped, and - is stdin
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub(super) from: Vec<PathBuf>,
    /// Ask this Prometheus, Thanos or Mimir about the whole fleet. With no URL, it is fleet.prometheus
    #[arg(long, value_name = "URL", value_parser = HttpUrl::parse, conflicts_with = "from")]
    prometheus: Option<Option<HttpUrl>>,
    /// Matchers for its every query, in place of fleet.selector
    #[arg(long, value_name = "MATCHERS", value_parser = selector)]
    selector: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
}

impl Ledgers {
    pub(super) fn load(&self) -> Result<Config, ConfigError> {
        let mut config = self.home.load()?;
        let fleet = &mut config.fleet;
        if let Some(address) = self
            .prometheus
            .clone()
            .flatten()
            .filter(|own| fleet.prometheus.as_ref().is_some_and(|known| known != own))
        {
            // The settings' token is for the settings' server.
            *fleet = FleetSettings { prometheus: Some(address), ..FleetSettings::default() };
        }
        fleet.prometheus = fleet.prometheus.take().or(self.prometheus.clone().flatten());
        fleet.selector = self.selector.clone().unwrap_or(fleet.selector.clone());
        self.credentials.apply(fleet);
        Ok(config)
    }

    /// If it was asked for.
    pub(super) fn prometheus<'a>(
        &self,
        Config { fleet: settings, .. }: &'a Config,
    ) -> Result<Option<Prometheus<'a>>, Usage> {
        let server = || {
            settings
                .prometheus
                .as_ref()
                .ok_or(Usage("--prometheus needs a URL, since fleet.prometheus is not set".into()))
        };
        self.prometheus
            .as_ref()
            .map(|_| Ok(Prometheus { address: server()?, settings }))
            .transpose()
    }

    /// Returns what is to be said of the data.
    pub(super) fn read(
        &self,
        config: &Config,
        selection: &LedgerFilter,
        mut visit: impl FnMut(LedgerRow),
    ) -> anyhow::Result<Vec<String>> {
        if let Some(prometheus) = self.prometheus(config)? {
            let (since, until) = bounds(selection);
            return gpuwarden_net::runtime()?.block_on(prometheus.ledger(since, until, visit));
        }
        let mut future = FutureRows::default();
        let visit = |entry: LedgerRow| {
            future.note(&entry);
            visit(entry);
        };
        let mut remarks = Vec::new();
        match &*self.from {
            [] => remarks.extend(self.read_here(config, selection, visit)?),
            paths => report::merge(paths, visit)?,
        }
        remarks.extend(future.remark());
        Ok(remarks)
    }

    /// From the database, or for a user who cannot read that, their own rows from the agent.
    /// Returns why the database is behind the agent, if it is.
    fn read_here(
        &self,
        config: &Config,
        selection: &LedgerFilter,
        mut visit: impl FnMut(LedgerRow),
    ) -> anyhow::Result<Option<String>> {
        let is_readable = std::fs::File::open(config.records_dir().join(store::FILE)).is_ok();
        let Some(socket) = config.server.job_socket.as_ref().filter(|_| !is_readable) else {
            // A running agent has up to ten seconds that it has yet to save.
            let saved = client::get_from(&config.state_dir().join(CONTROL_SOCKET), SAVE_ROUTE);
            // Later rows are read too, to find any that are dated in the future.
            let selection = LedgerFilter { until: None, ..selection.clone() };
            self.home.read(|store| store.ledger(&selection, (0, usize::MAX), visit))?;
            let problem = saved.ok().filter(|answer| answer != "ok\n");
            return Ok(problem.map(|answer| String::from_utf8_lossy(&answer).into_owned()));
        };
        let mut place = Some(0);
        while let Some(after) = place {
            let json = client::get_rows(socket, &LedgerPage::route(selection, after))?;
            let LedgerPage { rows, next } = serde_json::from_slice(&json)?;
            rows.into_iter().for_each(&mut visit);
            place = next;
        }
        Ok(None)
    }

    /// The runs of each. A login node has no ledger, so `fleet.prometheus` serves unasked.
    pub(super) fn runs(
        &self,
        config: &Config,
        wanted: &[RunQuery],
    ) -> anyhow::Result<Vec<Vec<PastRun>>> {
        self.prometheus(config)?;
        if let Some(address) = config.fleet.prometheus.as_ref().filter(|_| self.from.is_empty()) {
            let (prometheus, runtime) =
                (Prometheus { address, settings: &config.fleet }, gpuwarden_net::runtime()?);
            return wanted.iter().map(|own| runtime.block_on(prometheus.runs(own))).collect();
        }
        let since = self.from.is_empty().then(|| now() - f64::from(HISTORY_DAYS) * DAY);
        let selection = LedgerFilter { since, ..LedgerFilter::default() };
        let mut tally = ReportBuilder::new(selection.clone());
        let read = self.read(config, &selection, |entry| tally.add(entry));
        match read {
            Err(_) if self.from.is_empty() => {
                anyhow::bail!("no ledger can be read here, so give --prometheus or --from")
            }
            read => read?,
        };
        let report = tally.finish(Grouping::Job, config.findings.low_utilization);
        Ok(wanted.iter().map(|own| report.runs(own)).collect())
    }
}
