//! Two lines for each GPU, and then the jobs. Whatever a colour says is also said in words.

use gpuwarden_model::format::{cell, gibibytes, percent, span, time, watts};
use gpuwarden_model::text::plain;
use gpuwarden_sampler::Signal;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;

use crate::export::status::{GpuStatus, IdleStatus, JobStatus, Status};
use crate::export::traces::{Timeline, Timelines};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// The columns to the left and to the right of a sparkline.
const LEFT: usize = 15;
const RIGHT: usize = 34;

pub(super) struct Node {
    pub(super) status: Status,
    pub(super) traces: Timelines,
}

pub(super) struct Screen {
    pub(super) node: Node,
    pub(super) failure: Option<String>,
    pub(super) has_colour: bool,
    /// Samples in each column.
    pub(super) zoom: u32,
    pub(super) scroll: u16,
}

/// Each column has the greatest of its samples, so no zoom hides a spike. With none it is blank.
fn sparkline(points: &[(f64, f64)], now: f64, step: f64, top: f64, width: usize) -> String {
    let mut columns = vec![None; width];
    // Samples come on whole steps, less what rounding to milliseconds has taken off.
    let place = |at: f64| ((at + 0.002) / step).floor() as i64;
    for &(at, value) in points {
        let column = usize::try_from(width as i64 - 1 - (place(now) - place(at))).ok();
        let level = (value / top * 7.0).ceil().clamp(0.0, 7.0) as usize;
        column
            .and_then(|own| columns.get_mut(own))
            .into_iter()
            .for_each(|own| *own = Some(level).max(*own));
    }
    columns.into_iter().map(|own| own.map_or(' ', |level| BARS[level])).collect()
}

/// Padded or cut to that many characters.
fn fit(text: &str, width: usize) -> String {
    if text.chars().count() < width {
        format!("{text:width$}")
    } else {
        format!("{text:.*}… ", width.saturating_sub(2))
    }
}

fn name(job: &JobStatus) -> &str {
    job.name.as_deref().or(job.pod_name.as_deref()).unwrap_or(&job.job_id)
}

fn colour_of(IdleStatus { idle, inactive_seconds }: &IdleStatus) -> Color {
    match (idle, inactive_seconds) {
        (Some(true), _) => Color::Yellow,
        (_, Some(0.0)) => Color::Green,
        _ => Color::Reset,
    }
}

impl Screen {
    /// All text passes through here.
    fn paint(&self, text: &str, colour: Color) -> Span<'static> {
        Span::styled(
            plain(text),
            if self.has_colour { Style::new().fg(colour) } else { Style::new() },
        )
    }

    fn text(&self, text: &str) -> Span<'static> {
        self.paint(text, Color::Reset)
    }

    /// Broken between words, with later lines indented.
    fn paragraph(&self, text: &str, colour: Color, width: usize) -> Vec<Line<'static>> {
        let mut lines = vec![String::new()];
        for word in text.split_inclusive(' ') {
            match lines.last_mut() {
                Some(line) if line.chars().count() + word.trim_end().chars().count() <= width => {
                    *line += word
                }
                _ => lines.push(format!("    {word}")),
            }
        }
        lines.iter().map(|own| self.paint(own, colour).into()).collect()
    }

    fn step(&self, gpu: &GpuStatus) -> f64 {
        gpu.sample_interval_seconds.unwrap_or(0.1) * f64::from(self.zoom)
    }

    fn gpu(&self, gpu: &GpuStatus, width: usize) -> Vec<Line<'static>> {
        let (Node { status, traces }, none) = (&self.node, Timeline::default());
        let trace = traces.gpus.iter().find(|own| own.gpu == gpu.gpu).unwrap_or(&none);
        let (reading, room) =
            (|signal| gpu.usage.reading(signal), width.saturating_sub(LEFT + RIGHT));
        let spark =
            |points, top| sparkline(points, traces.seconds, self.step(gpu), top, room) + " ";
        let limit = reading(Signal::PowerLimit).or(gpu.windows.power_watts.map(|own| own.max));
        let [used, total] =
            [Signal::MemoryUsed, Signal::MemoryTotal].map(|own| cell(reading(own), gibibytes));
        let owners =
            Vec::from_iter(status.jobs.iter().filter(|job| job.gpus.contains(&gpu.gpu)).map(name))
                .join(", ");
        let owners = match (&*owners, gpu.usage.allocated) {
            ("", Some(false)) => "(free)",
            ("", _) => "(no known job)",
            (owners, _) => owners,
        };
        let state = match gpu.up {
            true => self.paint(&gpu.usage.idleness.words(), colour_of(&gpu.usage.idleness)),
            false => self.paint("down", Color::Red),
        };
        let mut kinds: Vec<_> = gpu.anomalies.iter().map(|own| &*own.kind).collect();
        kinds.dedup();
        let alarm = match gpu.health.as_deref() {
            Some("critical") => self.paint(&format!("!! {}", kinds.join(" ")), Color::Red),
            Some("warning") => self.paint(&format!("! {}", kinds.join(" ")), Color::Yellow),
            _ => self.text(&cell(reading(Signal::Temperature), |own| format!("{own:.0} C"))),
        };
        let mut lines = vec![
            Line::from_iter([
                self.text(&format!("{:<3}", gpu.gpu)).bold(),
                self.text(&format!("util {:>6} ", cell(reading(Signal::Utilization), percent))),
                self.paint(&spark(&trace.utilization_ratio, 1.0), Color::Cyan),
                self.text(&fit(owners, 17)),
                state,
            ]),
            Line::from_iter([
                self.text(&format!("   power{:>6} ", cell(reading(Signal::Power), watts))),
                self.paint(&spark(&trace.power_watts, limit.unwrap_or(1.0)), Color::Magenta),
                self.text(&fit(&format!("{}/{total}", used.trim_end_matches(" GiB")), 17)),
                alarm,
            ]),
        ];
        lines.extend(gpu.mig_instances.iter().map(|own| {
            let (active, used) =
                (own.usage.reading(Signal::GraphicsActive), own.usage.reading(Signal::MemoryUsed));
            let profile = own.profile.as_deref().unwrap_or("-");
            let start = format!(
                "   MIG {:<3}{profile:9}{:>5} {:>9}  ",
                own.mig_instance,
                cell(active, percent),
                cell(used, gibibytes)
            );
            Line::from_iter([
                self.text(&start),
                self.paint(&own.usage.idleness.words(), colour_of(&own.usage.idleness)),
            ])
        }));
        lines.extend(
            gpu.error
                .iter()
                .flat_map(|own| self.paragraph(&format!("   {own}"), Color::Red, width)),
        );
        lines
    }

    fn columns(width: usize, [id, name, user, gpus, phase]: [&str; 5]) -> String {
        let more = width.saturating_sub(80).min(60) / 3;
        [
            fit(id, 10 + more),
            fit(name, 19 + more),
            fit(user, 12 + more),
            fit(gpus, 9),
            fit(phase, 13),
        ]
        .concat()
    }

    fn job(&self, job: &JobStatus, width: usize) -> Vec<Line<'static>> {
        let gpus = Vec::from_iter(job.gpus.iter().map(u32::to_string)).join(",");
        let cells = [
            &job.job_id,
            name(job),
            job.user.as_deref().unwrap_or(&job.team),
            &gpus,
            job.phase.as_deref().unwrap_or("-"),
        ];
        let mut lines = vec![Line::from_iter([
            self.text(&Self::columns(width, cells)),
            self.paint(&job.idleness.words(), colour_of(&job.idleness)),
        ])];
        for own in &job.findings {
            lines.extend(self.paragraph(
                &format!("  ! {}: {}. Fix: {}", own.kind, own.evidence, own.fix),
                Color::Yellow,
                width,
            ));
        }
        lines.extend(job.reap_deadline.map(|at| {
            self.paint(&format!("  ! Its idle limit runs out at {}", time(at)), Color::Red).into()
        }));
        lines
    }

    fn body(&self, width: usize) -> Vec<Line<'static>> {
        let status = &self.node.status;
        let troubles = status
            .other_sources
            .iter()
            .filter_map(|own| Some(format!("{}: {}", own.source, own.error.as_ref()?)));
        let anomalies = status.node_anomalies.iter().map(|anomaly| anomaly.line());
        let alerts = status.incident_line().into_iter().chain(anomalies).chain(troubles);
        let mut lines: Vec<_> =
            alerts.flat_map(|own| self.paragraph(&own, Color::Red, width)).collect();
        lines.extend(status.gpus.iter().flat_map(|gpu| self.gpu(gpu, width)));
        lines.push(
            self.text(&fit(
                &(Self::columns(width, ["JOB", "NAME", "USER", "GPUS", "PHASE"]) + "STATE"),
                width + 1,
            ))
            .reversed()
            .into(),
        );
        let mut jobs: Vec<_> = status.jobs.iter().collect();
        jobs.sort_by_key(|job| job.findings.is_empty());
        lines.extend(jobs.into_iter().flat_map(|job| self.job(job, width)));
        if let Some(reason) = status.withheld_line() {
            lines.extend(self.paragraph(reason, Color::Yellow, width));
        }
        lines
    }

    pub(super) fn draw(&mut self, frame: &mut Frame) {
        let [head, middle, foot] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1), Constraint::Length(1)])
                .areas(frame.area());
        let width = usize::from(middle.width);
        let body = match &self.failure {
            // Frozen values must not pass for fresh ones.
            Some(failure) => self.paragraph(&format!("Trying again: {failure}"), Color::Red, width),
            None => self.body(width),
        };
        let most = u16::try_from(body.len()).unwrap_or(u16::MAX).saturating_sub(middle.height);
        self.scroll = self.scroll.min(most);
        let below = if self.scroll < most {
            format!("  ↓ {} more lines", most - self.scroll)
        } else {
            String::new()
        };
        let step = self.node.status.gpus.first().map_or(0.1, |gpu| self.step(gpu));
        let column = if step < 1.0 { format!("{:.0} ms", step * 1e3) } else { span(step) };
        frame.render_widget(self.text(&self.node.status.headline()).bold(), head);
        frame.render_widget(Paragraph::new(body).scroll((self.scroll, 0)), middle);
        frame.render_widget(
            self.text(&format!("q quit  ↑↓ scroll  +- zoom ({column} a column){below}")).dim(),
            foot,
        );
    }
}

#[test]
fn a_spike_shows_at_every_zoom_and_a_gap_is_blank() {
    let sample = |tick: u32| {
        (f64::from(tick) / 10.0 - f64::from(tick % 2) / 1e3, if tick == 2 { 1.0 } else { 0.0 })
    };
    let points = [0, 1, 2, 3, 6, 7].map(sample);
    assert_eq!(
        [0.1, 0.2, 0.4].map(|step| sparkline(&points, 0.74, step, 1.0, 8)),
        ["▁▁█▁  ▁▁", "    ▁█ ▁", "      █▁"]
    );
}
