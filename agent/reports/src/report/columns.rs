//! The fields of a report's rows, as JSON and as CSV.

use std::borrow::Cow;
use std::io::{self, Write};
use std::sync::mpsc;

use gpuwarden_model::finding::Finding;
use gpuwarden_model::text::spreadsheet_text;

use super::Grouping::{self, Gpu, Job, Team, User};
use super::{Phases, Report, ReportRow};

const BATCH_ROWS: usize = 100;

#[derive(serde::Serialize)]
#[serde(untagged)]
enum Cell<'a> {
    Text(Option<&'a str>),
    Number(Option<f64>),
    Count(Option<u64>),
    Names(Vec<&'a str>),
    Findings(&'a [Finding]),
    Phases(&'a Phases),
}

impl Cell<'_> {
    /// As a field of CSV. `None` for a figure.
    fn text(&self) -> Option<String> {
        let text: Cow<str> = match self {
            Self::Number(_) | Self::Count(_) => return None,
            Self::Text(text) => text.unwrap_or_default().into(),
            Self::Names(names) => names.join(" ").into(),
            Self::Findings(all) => {
                Vec::from_iter(all.iter().map(|own| &*own.kind)).join(" ").into()
            }
            Self::Phases(all) => {
                Vec::from_iter(all.iter().map(|(name, own)| format!("{name}={own:.1}")))
                    .join(" ")
                    .into()
            }
        };
        Some(spreadsheet_text(&text))
    }
}

#[derive(Clone, Copy)]
struct View<'a> {
    report: &'a Report,
    row: &'a ReportRow,
}

impl<'a> View<'a> {
    fn job(self) -> &'a super::ReportJob {
        &self.report.jobs[self.row.jobs[0]]
    }

    fn gpu(self) -> Option<&'a super::Gpu> {
        self.report.gpus.get(self.row.gpu?)
    }

    fn key(self) -> Cell<'a> {
        Cell::Text(self.row.key.as_deref())
    }

    fn cells(self) -> impl Iterator<Item = (&'static str, Cell<'a>)> {
        columns(self.report.by).map(move |(name, _, read)| (*name, read(self)))
    }

    /// The names are most of the text, and need no escaping.
    fn json(self, text: &mut Vec<u8>) -> io::Result<()> {
        for (place, (name, cell)) in self.cells().enumerate() {
            text.extend_from_slice(if place == 0 { b"{\"" } else { b",\"" });
            text.extend_from_slice(name.as_bytes());
            text.extend_from_slice(b"\":");
            serde_json::to_writer(&mut *text, &cell)?;
        }
        text.write_all(b"}")
    }
}

fn number(value: f64) -> Cell<'static> {
    Cell::Number(Some(value))
}

fn bytes(value: Option<f64>) -> Cell<'static> {
    Cell::Count(value.map(|own| own.round() as u64))
}

type Column = (&'static str, &'static [Grouping], for<'a> fn(View<'a>) -> Cell<'a>);

const ALL: &[Grouping] = &[Job, User, Team, Gpu];

#[rustfmt::skip]
const COLUMNS: &[Column] = &[
    ("job_id", &[Job], |own| own.key()),
    ("user", &[User], |own| own.key()),
    ("team", &[Team], |own| own.key()),
    ("uuid", &[Gpu], |own| own.key()),
    ("scheduler", &[Job], |own| Cell::Text(Some(&own.job().scheduler))),
    ("job_name", &[Job], |own| Cell::Text(own.job().name.as_deref())),
    ("user", &[Job], |own| Cell::Text(own.job().user.as_deref())),
    ("team", &[Job], |own| Cell::Text(own.job().team.as_deref())),
    ("pod_namespace", &[Job], |own| Cell::Text(own.job().pod_namespace.as_deref())),
    ("started_at", &[Job], |own| number(own.job().started_at)),
    ("ended_at", &[Job], |own| number(own.job().ended_at)),
    ("gpus", &[Job], |own| Cell::Names(own.job().gpus.iter().map(|&at| &*own.report.gpus[at].uuid).collect())),
    ("node", &[Gpu], |own| Cell::Text(own.gpu().map(|gpu| &*gpu.node))),
    ("gpu", &[Gpu], |own| Cell::Count(own.gpu().map(|gpu| gpu.index.into()))),
    ("model", &[Gpu], |own| Cell::Text(own.gpu().and_then(|gpu| gpu.model.as_deref()))),
    ("jobs", &[User, Team, Gpu], |own| Cell::Count(Some(own.row.jobs.len() as u64))),
    ("held_seconds", ALL, |own| number(own.row.held.amounts.seconds())),
    ("active_seconds", ALL, |own| number(own.row.held.amounts.active_seconds)),
    ("inactive_seconds", ALL, |own| number(own.row.held.amounts.inactive_seconds)),
    ("idle_seconds", ALL, |own| number(own.row.held.amounts.idle_seconds)),
    ("unknown_seconds", ALL, |own| number(own.row.held.amounts.unknown_seconds)),
    ("busy_seconds", ALL, |own| Cell::Number(own.row.held.amounts.busy_seconds)),
    ("underused_seconds", ALL, |own| number(own.row.held.underused_seconds)),
    ("unallocated_seconds", &[Gpu], |own| number(own.row.unheld.amounts.unallocated_seconds)),
    ("unhealthy_seconds", &[Gpu], |own| number(own.row.unheld.amounts.unhealthy_seconds)),
    ("unaccounted_seconds", &[Gpu], |own| number(own.row.unheld.amounts.unknown_seconds)),
    ("waste_seconds", ALL, |own| number(own.row.waste_seconds())),
    ("energy_joules", ALL, |own| Cell::Number(own.row.held.amounts.energy_joules)),
    ("unheld_energy_joules", &[Gpu], |own| Cell::Number(own.row.unheld.amounts.energy_joules)),
    ("peak_memory_bytes", ALL, |own| bytes(own.row.held.amounts.peak_memory_bytes)),
    ("mean_memory_bytes", ALL, |own| bytes(own.row.held.amounts.mean_memory_bytes())),
    ("near_oom_events", ALL, |own| Cell::Count(Some(own.row.held.amounts.near_oom_events.into()))),
    ("cost", ALL, |own| Cell::Number(own.row.held.cost)),
    ("unheld_cost", &[Gpu], |own| Cell::Number(own.row.unheld.cost)),
    ("waste_cost", ALL, |own| Cell::Number(own.row.waste_cost())),
    ("currency", ALL, |own| Cell::Text(own.report.currency.as_deref())),
    ("unpriced_seconds", ALL, |own| number(own.row.held.unpriced_seconds)),
    ("recovered_seconds", ALL, |own| number(own.row.held.amounts.recovered_seconds)),
    ("idle_limit_seconds", &[Job], |own| Cell::Number(own.job().idle_limit_seconds)),
    ("findings", &[Job], |own| Cell::Findings(&own.job().findings)),
    ("inactive_seconds_by_phase", ALL, |own| Cell::Phases(&own.row.inactive_by_phase)),
];

fn columns(by: Grouping) -> impl Iterator<Item = &'static Column> {
    COLUMNS.iter().filter(move |(_, groupings, _)| groupings.contains(&by))
}

impl Report {
    /// Two threads take turns to make the text of some rows. `print` is also given their batch's place.
    fn in_batches(
        &self,
        out: &mut impl Write,
        print: impl Fn(usize, &[ReportRow], &mut Vec<u8>) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let batches = || self.rows.chunks(BATCH_ROWS).enumerate();
        let text_of = |(place, rows)| {
            let mut text = Vec::with_capacity(BATCH_ROWS << 10);
            print(place, rows, &mut text).map(|()| text)
        };
        std::thread::scope(|scope| {
            let (sender, odd) = mpsc::sync_channel(4);
            scope.spawn(move || {
                batches().skip(1).step_by(2).try_for_each(|own| sender.send(text_of(own)))
            });
            for even in batches().step_by(2) {
                out.write_all(&text_of(even)?)?;
                out.write_all(&odd.recv().unwrap_or(Ok(Vec::new()))?)?;
            }
            Ok(())
        })
    }

    /// A list with a row on each line.
    pub fn json(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(b"[")?;
        self.in_batches(out, |batch, rows, text| {
            rows.iter().enumerate().try_for_each(|(place, row)| {
                text.extend_from_slice(if batch + place == 0 { b"\n" } else { b",\n" });
                View { report: self, row }.json(text)
            })
        })?;
        out.write_all(b"\n]\n")
    }

    /// Of a report by job: the row of the one that ran last.
    pub fn latest_as_json(&self) -> Option<Vec<u8>> {
        let views = self.rows.iter().map(|row| View { report: self, row });
        let latest = views.max_by(|a, b| a.job().ended_at.total_cmp(&b.job().ended_at))?;
        let mut text = Vec::new();
        latest.json(&mut text).ok().map(|()| text)
    }

    pub fn csv(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}", Vec::from_iter(columns(self.by).map(|own| own.0)).join(","))?;
        self.in_batches(out, |_, rows, text| {
            let (mut csv, mut figure) = (csv::Writer::from_writer(text), Vec::new());
            for row in rows {
                for (_, cell) in (View { report: self, row }).cells() {
                    if let Some(text) = cell.text() {
                        csv.write_field(text)?;
                    } else {
                        figure.clear();
                        serde_json::to_writer(&mut figure, &cell)?;
                        csv.write_field(if figure == b"null" { &[] } else { &*figure })?;
                    }
                }
                csv.write_record(None::<&[u8]>)?;
            }
            csv.flush()
        })
    }
}
