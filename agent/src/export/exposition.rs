//! The catalogue's rows, written out in Prometheus's text formats.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeLabel, EncodeLabelSet, LabelSetEncoder, NoLabelSet, prometheus_text,
    text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::{Registry, Unit};

use super::PublishedSnapshot;
use super::catalogue::{self, Metric};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpositionFormat {
    Classic,
    OpenMetrics,
}

impl ExpositionFormat {
    pub(super) fn content_type(self) -> &'static str {
        match self {
            Self::Classic => prometheus_text::CONTENT_TYPE,
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }
}

pub(super) fn encode(page: Arc<PublishedSnapshot>, format: ExpositionFormat) -> String {
    let mut out = String::with_capacity(12 * 1024 * (1 + page.snapshot.gpus.len()));
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Rows(page)));
    let written = match format {
        ExpositionFormat::Classic => prometheus_text::encode(&mut out, &registry),
        ExpositionFormat::OpenMetrics => text::encode(&mut out, &registry),
    };
    written.expect("writing to memory");
    out
}

#[derive(Debug)]
struct Rows(Arc<PublishedSnapshot>);

impl Collector for Rows {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let snapshot = &self.0.snapshot;
        let indexes: Vec<_> = snapshot.gpus.iter().map(|gpu| gpu.info.index.to_string()).collect();
        let gpus: Vec<_> = snapshot
            .gpus
            .iter()
            .zip(&indexes)
            .map(|(gpu, index)| (gpu, [&**index, &gpu.info.uuid]))
            .collect();
        let instances = || {
            gpus.iter().flat_map(|(gpu, names)| gpu.instances.iter().map(move |own| (own, names)))
        };
        let ids: Vec<_> =
            instances().flat_map(|(own, _)| &own.mig).map(|mig| mig.id.to_string()).collect();
        let instances: Vec<_> =
            instances().zip(&ids).map(|((own, &[gpu, uuid]), id)| (own, [gpu, uuid, id])).collect();
        let jobs: Vec<_> = snapshot
            .jobs
            .iter()
            .map(|job| (job, [job.totals.job.scheduler.as_str(), &job.totals.job.id]))
            .collect();
        let bills = snapshot
            .jobs
            .iter()
            .map(|job| &job.totals)
            .chain(snapshot.ended_jobs.iter().map(Arc::as_ref));
        let bills: Vec<_> = bills
            .map(|own| {
                (
                    own,
                    [
                        own.job.scheduler.as_str(),
                        &own.job.id,
                        own.user.as_deref().unwrap_or_default(),
                        &own.team,
                    ],
                )
            })
            .collect();
        let teams: Vec<_> = snapshot.teams.iter().map(|team| (team, [&*team.name])).collect();
        write(&mut encoder, catalogue::GPU, catalogue::GPU_LABELS, &gpus)?;
        write(&mut encoder, catalogue::HARDWARE, catalogue::GPU_LABELS, &gpus)?;
        write(&mut encoder, catalogue::DEVICES, [], &[(&*self.0, [])])?;
        write(&mut encoder, catalogue::MIG, catalogue::MIG_LABELS, &instances)?;
        write(&mut encoder, catalogue::JOB, catalogue::JOB_LABELS, &jobs)?;
        write(&mut encoder, catalogue::GPU_TIME, catalogue::GPU_LABELS, &gpus)?;
        write(&mut encoder, catalogue::BILL, catalogue::BILL_LABELS, &bills)?;
        write(&mut encoder, catalogue::TEAM, ["team"], &teams)?;
        write(&mut encoder, catalogue::CORDON, [], &[(&*self.0, [])])?;
        write(&mut encoder, catalogue::AGENT, [], &[(&*self.0, [])])
    }
}

/// Writes each metric for every subject. `names` are the labels that tell subjects apart.
fn write<Subject, const N: usize>(
    encoder: &mut DescriptorEncoder,
    metrics: &[Metric<Subject>],
    names: [&str; N],
    subjects: &[(&Subject, [&str; N])],
) -> fmt::Result {
    for metric in metrics {
        let has_series = |(subject, _): &(&Subject, _)| {
            let mut found = false;
            (metric.read)(subject, &mut |_, value| found |= value.is_some());
            found
        };
        if !subjects.iter().any(has_series) {
            continue;
        }
        let (stem, unit) = metric.stem_and_unit();
        let unit = unit.map(|unit| Unit::Other(unit.into()));
        let counter = metric.is_counter();
        let kind = if counter { MetricType::Counter } else { MetricType::Gauge };
        let mut family = encoder.encode_descriptor(stem, metric.help, unit.as_ref(), kind)?;

        let mut written = Ok(());
        for (subject, values) in subjects {
            (metric.read)(subject, &mut |own, value| {
                let Some(value) = value else { return };
                debug_assert_eq!(own.len(), metric.labels.len(), "{}", metric.name);
                let labels = (Labels(&names, values), Labels(metric.labels, own));
                written = written.and_then(|()| match family.encode_family(&labels)? {
                    mut series if counter => {
                        series.encode_counter::<NoLabelSet, _, f64>(&value, None)
                    }
                    mut series => series.encode_gauge(&value),
                });
            });
        }
        written?;
    }
    Ok(())
}

/// Names and their values. An empty value means the same to Prometheus as none, and is left out.
struct Labels<'a>(&'a [&'a str], &'a [&'a str]);

impl EncodeLabelSet for Labels<'_> {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        let mut pairs = self.0.iter().zip(self.1).filter(|(_, value)| !value.is_empty());
        pairs.try_for_each(|(&name, &value)| (name, value).encode(encoder.encode_label()))
    }
}
