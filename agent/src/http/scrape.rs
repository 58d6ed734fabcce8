//! `/metrics`: chooses the format and the compression that the client asks for.

use std::sync::Arc;

use hyper::header::{self, HeaderMap, HeaderName};

use super::extra_exporter::ExtraExporter;
use super::response::{Response, content, with_header};
use crate::metrics::{self, ExpositionFormat};
use crate::published::PublishedSnapshot;

pub(super) fn respond(
    headers: &HeaderMap,
    published: &Arc<PublishedSnapshot>,
    extra_exporter: Option<&dyn ExtraExporter>,
) -> Response {
    let gzip = quality(headers, header::ACCEPT_ENCODING, "gzip") > 0.0;
    let response = match extra_exporter {
        None => {
            let format = preferred_format(headers);
            content(format.content_type(), metrics::scrape(published, format, gzip))
        }
        Some(exporter) => with_extra_series(published, exporter, gzip),
    };

    let response = with_header(response, header::VARY, "Accept, Accept-Encoding");
    if gzip { with_header(response, header::CONTENT_ENCODING, "gzip") } else { response }
}

/// The format is always the classic one, because OpenMetrics allows no counter whose name does not
/// end in `_total`.
fn with_extra_series(
    published: &Arc<PublishedSnapshot>,
    exporter: &dyn ExtraExporter,
    gzip: bool,
) -> Response {
    let format = ExpositionFormat::Classic;
    let mut body = Vec::new();
    if !exporter.stands_alone() {
        body.extend_from_slice(&metrics::scrape(published, format, false));
    }
    body.extend_from_slice(exporter.metrics(published).as_bytes());
    if gzip {
        body = metrics::compress(&body);
    }
    content(format.content_type(), body)
}

fn preferred_format(headers: &HeaderMap) -> ExpositionFormat {
    let open_metrics = quality(headers, header::ACCEPT, "application/openmetrics-text");
    let classic = quality(headers, header::ACCEPT, "text/plain");
    if open_metrics > 0.0 && open_metrics >= classic {
        ExpositionFormat::OpenMetrics
    } else {
        ExpositionFormat::Classic
    }
}

/// The highest `q` with which a header lists `choice`, or 0 if it does not.
fn quality(headers: &HeaderMap, name: HeaderName, choice: &str) -> f32 {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let quality_of_item = |item: &str| {
        let mut parts = item.split(';').map(str::trim);
        if !parts.next()?.eq_ignore_ascii_case(choice) {
            return None;
        }
        Some(parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0))
    };
    values.flat_map(|value| value.split(',')).filter_map(quality_of_item).fold(0.0, f32::max)
}
