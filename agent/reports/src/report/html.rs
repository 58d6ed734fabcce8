//! A report as one page, with no script and nothing to fetch.

use std::collections::BTreeMap;

use gpuwarden_model::format::{hours, time};
use gpuwarden_model::ledger::Amounts;
use gpuwarden_model::text::plain;

use super::{Grid, Report, WASTE};

const MAX_COLUMNS: i64 = 120;
const MAX_BARS: usize = 10;

/// For an element's text. No attribute holds what a user wrote.
fn escape(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn table(Grid { labels, header, rows }: &Grid) -> String {
    let line = |tag: &str, cells: &[String]| {
        let cell = |(place, text): (usize, &String)| {
            format!(
                "<{tag}{}>{}</{tag}>",
                if place < *labels { "" } else { " class=\"figure\"" },
                escape(text)
            )
        };
        format!("<tr>{}</tr>\n", cells.iter().enumerate().map(cell).collect::<String>())
    };
    format!(
        "<table>\n{}{}</table>\n",
        line("th", header),
        rows.iter().map(|row| line("td", row)).collect::<String>()
    )
}

fn legend(names: impl Iterator<Item = &'static str>) -> String {
    let items: String = names.map(|name| format!("<i class=\"{name}\"></i>{name}")).collect();
    format!("<p class=\"legend\">{items}</p>\n")
}

/// Parts end to end, of which `whole` has a length of one. `place` puts each on its axis.
fn stack(parts: &[(&str, f64)], whole: f64, place: impl Fn(f64, f64) -> String) -> String {
    let mut start = 0.0;
    let part = |&(name, seconds): &(&str, f64)| {
        let (from, length) = (start, seconds / whole);
        start += length;
        format!(
            "<rect class=\"{name}\" {}><title>{name}: {} GPU-hours</title></rect>",
            place(from, length),
            hours(seconds)
        )
    };
    parts.iter().filter(|own| own.1 > 0.0).map(part).collect()
}

fn chart(width: i64, pixels: u32, shapes: &str) -> String {
    format!(
        "<svg role=\"img\" viewBox=\"0 0 {width} 1\" preserveAspectRatio=\"none\" height=\"{pixels}\">{shapes}</svg>\n"
    )
}

fn bar(parts: &[(&str, f64)], whole: f64, pixels: u32) -> String {
    chart(
        1,
        pixels,
        &stack(parts, whole, |x, width| format!("x=\"{x:.4}\" width=\"{width:.4}\" height=\"1\"")),
    )
}

fn states(own: &Amounts) -> [(&'static str, f64); 6] {
    [
        ("active", own.active_seconds),
        ("inactive", own.inactive_seconds - own.idle_seconds),
        ("idle", own.idle_seconds),
        ("unallocated", own.unallocated_seconds),
        ("unhealthy", own.unhealthy_seconds),
        ("unknown", own.unknown_seconds),
    ]
}

fn over_time(Report { hours: by_hour, is_daily, .. }: &Report) -> Option<String> {
    let (first, last) = (*by_hour.first_key_value()?.0, *by_hour.last_key_value()?.0);
    let step = if last - first < MAX_COLUMNS && !is_daily {
        1
    } else {
        24 * (1 + (last - first) / 24 / MAX_COLUMNS)
    };
    let (first, last, mut columns) = (first / step, last / step, BTreeMap::<_, Amounts>::new());
    by_hour
        .iter()
        .for_each(|(hour, own)| columns.entry(hour / step - first).or_default().add(own, 1.0));
    let tallest = columns.values().map(Amounts::seconds).fold(f64::MIN_POSITIVE, f64::max);
    let column = |(x, own): (&i64, &Amounts)| {
        stack(&states(own), tallest, |y, height| {
            format!("x=\"{x}\" width=\"0.9\" y=\"{:.4}\" height=\"{height:.4}\"", 1.0 - y - height)
        })
    };
    let [start, end] = [first, last + 1].map(|own| time((own * step) as f64 * 3_600.0));
    Some(format!(
        "<h2>Over time</h2>\n{}<div class=\"axis\"><span>{start}</span><span>Each column is {step} h, and the tallest has {} GPU-hours</span><span>{end}</span></div>\n{}",
        chart(last - first + 1, 180, &columns.iter().map(column).collect::<String>()),
        hours(tallest),
        legend(states(&Amounts::default()).into_iter().map(|own| own.0)),
    ))
}

fn worst(report: &Report) -> String {
    let rows = || report.rows.iter().take(MAX_BARS).filter(|row| row.waste_seconds() > 0.0);
    let most = rows().map(|row| row.waste_seconds()).fold(0.0, f64::max);
    let line = |row: &super::ReportRow| {
        let parts: Vec<_> = (0..4)
            .map(|class| (WASTE[class], row.held.waste()[class] + row.unheld.waste()[class]))
            .collect();
        let name = report.labels(row).into_iter().take(2).collect::<Vec<_>>().join(" ");
        format!(
            "<span>{}: {} h</span>{}",
            escape(&name),
            hours(row.waste_seconds()),
            bar(&parts, most, 16)
        )
    };
    format!(
        "<div class=\"bars\">\n{}</div>\n{}",
        rows().map(line).collect::<String>(),
        legend(WASTE.into_iter())
    )
}

pub fn html(report: &Report, top: usize) -> String {
    let classes: Vec<_> =
        report.classes().into_iter().map(|(name, seconds, _)| (name, seconds)).collect();
    let finding = |parts: [String; 3]| {
        let [what, evidence, fix] = parts.map(|own| escape(&own));
        format!("<li><b>{what}</b><br>{evidence}<br>Fix: {fix}</li>\n")
    };
    let findings: String = report.findings(top).into_iter().map(finding).collect();
    let title = report.title();
    [
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n".into(),
        "<meta name=\"viewport\" content=\"width=device-width\">\n".into(),
        format!(
            "<title>{title}</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>{title}</h1>\n",
            include_str!("page.css")
        ),
        bar(&classes, classes.iter().map(|own| own.1).sum(), 32),
        legend(classes.iter().map(|own| own.0)),
        table(&report.class_grid()),
        report.notes().iter().map(|note| format!("<p>{}</p>\n", escape(note))).collect(),
        over_time(report).unwrap_or_default(),
        report
            .phase_grid(top)
            .map(|own| format!("<h2>Inactive time</h2>\n{}", table(&own)))
            .unwrap_or_default(),
        format!(
            "<h2>The worst waste first</h2>\n{}{}",
            worst(report),
            table(&report.row_grid(top))
        ),
        if findings.is_empty() {
            findings
        } else {
            format!("<h2>Findings</h2>\n<ul>\n{findings}</ul>\n")
        },
        "</body>\n</html>\n".into(),
    ]
    .concat()
}
