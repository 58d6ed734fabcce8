//! The fields of a report's rows, as JSON and as CSV. One table names them for both.

use std::io::{self, Write};

use gpuwarden_model::finding::Finding;
use gpuwarden_model::text::spreadsheet_text;
use serde::{Serialize, Serializer};

use super::contents::Grouping::{self, Gpu, Job, Team, User};
use super::contents::{Report, ReportGpu, ReportJob, ReportRow};
use super::phases::InactiveByPhase;

#[derive(Serialize)]
#[serde(untagged)]
enum ReportCell<'a> {
    Text(Option<&'a str>),
    Number(Option<f64>),
    Count(Option<u64>),
    Names(Vec<&'a str>),
    Findings(&'a [Finding]),
    Phases(&'a InactiveByPhase),
}

impl ReportCell<'_> {
    fn csv_field(&self) -> serde_json::Result<String> {
        Ok(match self {
            // A figure has the same digits as in JSON, and is empty where JSON has `null`.
            Self::Number(Some(number)) if number.is_finite() => serde_json::to_string(number)?,
            Self::Count(Some(count)) => count.to_string(),
            Self::Number(_) | Self::Count(None) => String::new(),
            Self::Text(text) => spreadsheet_text(text.unwrap_or_default()),
            Self::Names(names) => spreadsheet_text(&names.join(" ")),
            Self::Findings(findings) => {
                let kinds: Vec<_> = findings.iter().map(|finding| finding.kind.as_str()).collect();
                spreadsheet_text(&kinds.join(" "))
            }
            Self::Phases(phases) => {
                let pairs: Vec<_> =
                    phases.iter().map(|(name, seconds)| format!("{name}={seconds:.1}")).collect();
                spreadsheet_text(&pairs.join(" "))
            }
        })
    }
}

/// A row, with the report in which its jobs and GPUs are looked up.
#[derive(Clone, Copy)]
struct RowView<'a> {
    report: &'a Report,
    row: &'a ReportRow,
}

impl<'a> RowView<'a> {
    fn job(self) -> &'a ReportJob {
        self.report.job_of(self.row)
    }

    fn gpu(self) -> Option<&'a ReportGpu> {
        self.report.gpus.get(self.row.gpu?)
    }

    fn gpu_uuids(self) -> Vec<&'a str> {
        self.job().gpus.iter().map(|&index| self.report.gpus[index].uuid.as_str()).collect()
    }

    fn key(self) -> ReportCell<'a> {
        ReportCell::Text(self.row.key.as_deref())
    }
}

impl Serialize for RowView<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let columns = columns(self.report.grouping);
        serializer.collect_map(columns.map(|column| (column.name, (column.read)(*self))))
    }
}

fn number(value: f64) -> ReportCell<'static> {
    ReportCell::Number(Some(value))
}

fn bytes(value: Option<f64>) -> ReportCell<'static> {
    ReportCell::Count(value.map(|bytes| bytes.round() as u64))
}

type ReadCell = for<'a> fn(RowView<'a>) -> ReportCell<'a>;

struct ReportColumn {
    name: &'static str,
    /// The reports that have this column.
    groupings: &'static [Grouping],
    read: ReadCell,
}

const fn column(
    name: &'static str,
    groupings: &'static [Grouping],
    read: ReadCell,
) -> ReportColumn {
    ReportColumn { name, groupings, read }
}

const ALL: &[Grouping] = &[Job, User, Team, Gpu];

/// Users' programs rely on these names and their order.
#[rustfmt::skip]
const COLUMNS: &[ReportColumn] = &[
    column("job_id", &[Job], |view| view.key()),
    column("user", &[User], |view| view.key()),
    column("team", &[Team], |view| view.key()),
    column("uuid", &[Gpu], |view| view.key()),
    column("scheduler", &[Job], |view| ReportCell::Text(Some(&view.job().scheduler))),
    column("job_name", &[Job], |view| ReportCell::Text(view.job().name.as_deref())),
    column("user", &[Job], |view| ReportCell::Text(view.job().user.as_deref())),
    column("team", &[Job], |view| ReportCell::Text(view.job().team.as_deref())),
    column("pod_namespace", &[Job], |view| ReportCell::Text(view.job().pod_namespace.as_deref())),
    column("started_at", &[Job], |view| number(view.job().started_at.as_seconds())),
    column("ended_at", &[Job], |view| number(view.job().ended_at.as_seconds())),
    column("gpus", &[Job], |view| ReportCell::Names(view.gpu_uuids())),
    column("node", &[Gpu], |view| ReportCell::Text(view.gpu().map(|gpu| &*gpu.node))),
    column("gpu", &[Gpu], |view| ReportCell::Count(view.gpu().map(|gpu| gpu.index.into()))),
    column("model", &[Gpu], |view| ReportCell::Text(view.gpu().and_then(|gpu| gpu.model.as_deref()))),
    column("jobs", &[User, Team, Gpu], |view| ReportCell::Count(Some(view.row.jobs.len() as u64))),
    column("held_seconds", ALL, |view| number(view.row.held.amounts.seconds())),
    column("active_seconds", ALL, |view| number(view.row.held.amounts.active_seconds)),
    column("inactive_seconds", ALL, |view| number(view.row.held.amounts.inactive_seconds)),
    column("idle_seconds", ALL, |view| number(view.row.held.amounts.idle_seconds)),
    column("unknown_seconds", ALL, |view| number(view.row.held.amounts.unknown_seconds)),
    column("busy_seconds", ALL, |view| ReportCell::Number(view.row.held.amounts.busy_seconds)),
    column("underused_seconds", ALL, |view| number(view.row.held.underused_seconds)),
    column("unallocated_seconds", &[Gpu], |view| number(view.row.unheld.amounts.unallocated_seconds)),
    column("unhealthy_seconds", &[Gpu], |view| number(view.row.unheld.amounts.unhealthy_seconds)),
    column("unaccounted_seconds", &[Gpu], |view| number(view.row.unheld.amounts.unknown_seconds)),
    column("waste_seconds", ALL, |view| number(view.row.waste_seconds())),
    column("energy_joules", ALL, |view| ReportCell::Number(view.row.held.amounts.energy_joules)),
    column("unheld_energy_joules", &[Gpu], |view| ReportCell::Number(view.row.unheld.amounts.energy_joules)),
    column("peak_memory_bytes", ALL, |view| bytes(view.row.held.amounts.peak_memory_bytes)),
    column("mean_memory_bytes", ALL, |view| bytes(view.row.held.amounts.mean_memory_bytes())),
    column("near_oom_events", ALL, |view| ReportCell::Count(Some(view.row.held.amounts.near_oom_events.into()))),
    column("cost", ALL, |view| ReportCell::Number(view.row.held.cost)),
    column("unheld_cost", &[Gpu], |view| ReportCell::Number(view.row.unheld.cost)),
    column("waste_cost", ALL, |view| ReportCell::Number(view.row.waste_cost())),
    column("currency", ALL, |view| ReportCell::Text(view.report.currency.as_deref())),
    column("unpriced_seconds", ALL, |view| number(view.row.held.unpriced_seconds)),
    column("recovered_seconds", ALL, |view| number(view.row.held.amounts.recovered_seconds)),
    column("idle_limit_seconds", &[Job], |view| ReportCell::Number(view.job().idle_limit_seconds)),
    column("findings", &[Job], |view| ReportCell::Findings(&view.job().findings)),
    column("inactive_seconds_by_phase", ALL, |view| ReportCell::Phases(&view.row.inactive_by_phase)),
];

fn columns(grouping: Grouping) -> impl Iterator<Item = &'static ReportColumn> {
    COLUMNS.iter().filter(move |column| column.groupings.contains(&grouping))
}

impl Report {
    fn views(&self) -> impl Iterator<Item = RowView<'_>> {
        self.rows.iter().map(|row| RowView { report: self, row })
    }

    /// Writes a list that has each row on one line.
    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(b"[")?;
        for (index, view) in self.views().enumerate() {
            out.write_all(if index == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut *out, &view)?;
        }
        out.write_all(b"\n]\n")
    }

    /// The row of the job that ran last, in a report by job.
    pub fn latest_as_json(&self) -> Option<Vec<u8>> {
        let latest = self
            .views()
            .max_by(|left, right| left.job().ended_at.total_cmp(&right.job().ended_at))?;
        serde_json::to_vec(&latest).ok()
    }

    pub fn write_csv(&self, out: &mut impl Write) -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(out);
        writer.write_record(columns(self.grouping).map(|column| column.name)).map_err(io_error)?;
        for view in self.views() {
            let fields = columns(self.grouping).map(|column| (column.read)(view).csv_field());
            let fields = fields.collect::<Result<Vec<_>, _>>()?;
            writer.write_record(fields).map_err(io_error)?;
        }
        writer.flush()
    }
}

/// csv's conversion loses the error's kind, by which the caller knows a closed pipe from a full disk.
fn io_error(error: csv::Error) -> io::Error {
    if let csv::ErrorKind::Io(cause) = error.kind() {
        return io::Error::new(cause.kind(), error);
    }
    error.into()
}
