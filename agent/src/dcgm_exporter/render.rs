//! Writes the series of a counter list, as dcgm-exporter does.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwarden_engine::GpuSnapshot;
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::FieldValue::{self, Double, Integer, OfPeers, Text};
use gpuwarden_sampler::{Fields, Signal};
use gpuwarden_schedulers::kubernetes::containers::ContainerGpu;

use super::counter_list::{Counter, CounterList};
use super::events::{EventCount, EventCounts};
use super::exported_device::ExportedDevice;
use super::fields::{CountPeriod, FieldSource, PEERS};
use super::labels::{
    DeviceLabels, ExtraLabels, LabelMap, batch_job_labels, device_labels, escape_help,
    format_labels, label_map,
};
use super::options::ExporterOptions;
use super::pods::{HoldersByDevice, PodOnDevice};
use crate::published::PublishedSnapshot;

/// Indexed by NVML's code for the link between two GPUs.
const LINK_STATES: [&str; 6] = [
    "OK",
    "ChipsetNotSupported",
    "GPUNotSupported",
    "TopologyNotSupported",
    "DisabledByRegKey",
    "NotSupported",
];

pub(super) struct Renderer<'a> {
    pub(super) options: &'a ExporterOptions,
    pub(super) fields: &'a Fields,
    pub(super) list: &'a CounterList,
    pub(super) events: &'a EventCounts,
}

/// A device, with what all its series have in common.
struct LabelledDevice<'a> {
    device: ExportedDevice<'a>,
    identity: DeviceLabels,
    /// From the list's lines of the type `label`.
    listed_labels: ExtraLabels,
    pods: Vec<PodOnDevice<'a>>,
    batch_jobs: Vec<ExtraLabels>,
}

type LabelledValue = (ExtraLabels, FieldValue);

impl Renderer<'_> {
    pub(super) fn render(&self, published: &PublishedSnapshot, holders: &[ContainerGpu]) -> String {
        let snapshot = &published.snapshot;
        let holders = HoldersByDevice::new(holders, snapshot);
        let dialect = self.list.dialect();
        let devices: Vec<_> = ExportedDevice::all(snapshot, &self.options.devices)
            .into_iter()
            .map(|device| LabelledDevice {
                identity: device_labels(&device, &published.build_info.node, dialect, self.options),
                listed_labels: self.listed_labels(&device),
                pods: holders.pods_on(&device, self.options),
                batch_jobs: batch_job_labels(snapshot, &device),
                device,
            })
            .collect();

        let mut body = String::new();
        for counter in self.list.counters.iter().filter(|counter| !counter.is_label()) {
            let lines = self.series_lines(counter, &devices);
            if !lines.is_empty() {
                let Counter { name, kind, help, .. } = counter;
                body +=
                    &format!("# HELP {name} {}\n# TYPE {name} {kind}\n{lines}", escape_help(help));
            }
        }
        body
    }

    fn listed_labels(&self, device: &ExportedDevice) -> ExtraLabels {
        let label_of = |counter: &Counter| {
            let value = device.value(counter.field.source, self.fields)?;
            Some((counter.name.clone(), format_value(value, counter.field.factor)?))
        };
        let label_counters = self.list.counters.iter().filter(|counter| counter.is_label());
        ExtraLabels {
            labels: label_counters.filter_map(label_of).collect(),
            ..ExtraLabels::default()
        }
    }

    fn series_lines(&self, counter: &Counter, devices: &[LabelledDevice]) -> String {
        let mut lines = String::new();
        let mut written = BTreeSet::new();
        for labelled in devices {
            for (labels, value) in self.series_of_device(counter, labelled) {
                // Prometheus rejects a series that is repeated.
                if !written.contains(&labels) {
                    lines += &format!("{}{{{labels}}} {value}\n", counter.name);
                    written.insert(labels);
                }
            }
        }
        lines
    }

    /// The labels and the value of each series, as text.
    fn series_of_device(
        &self,
        counter: &Counter,
        labelled: &LabelledDevice,
    ) -> Vec<(String, String)> {
        let source = counter.field.source;
        let mut series = Vec::new();
        for (value_labels, value) in self.values(source, &labelled.device) {
            for (pod_labels, value) in self.assign_to_pods(source, value, labelled) {
                // Text in the place of a number would fail the whole scrape.
                let number = format_value(value, counter.field.factor)
                    .filter(|text| text.parse::<f64>().is_ok());
                let Some(number) = number else { continue };
                for job_labels in &labelled.batch_jobs {
                    let sets = [&pod_labels, &labelled.listed_labels, &value_labels, job_labels];
                    series.push((format_labels(&labelled.identity, &sets), number.clone()));
                }
            }
        }
        series
    }

    /// Each pod repeats the device's value. With virtual GPUs, utilization and memory in use are
    /// split instead: there is the whole value without a pod, and then each pod's share.
    fn assign_to_pods(
        &self,
        source: FieldSource,
        value: FieldValue,
        labelled: &LabelledDevice,
    ) -> Vec<LabelledValue> {
        let pods = &labelled.pods;
        if pods.is_empty() {
            return vec![(ExtraLabels::default(), value)];
        }
        let has_virtual_gpus =
            self.options.pods.as_ref().is_some_and(|options| options.has_virtual_gpus);
        if has_virtual_gpus
            && let FieldSource::Whole(signal @ (Signal::Utilization | Signal::MemoryUsed), factor) =
                source
        {
            let mut values = vec![(ExtraLabels::default(), value)];
            values
                .extend(pods.iter().filter_map(|pod| pod.share(&labelled.device, signal, factor)));
            return values;
        }
        pods.iter().map(|pod| (pod.labels.clone(), value.clone())).collect()
    }

    /// A field's values on one device. Most fields have one, with no further labels.
    fn values(&self, source: FieldSource, device: &ExportedDevice) -> Vec<LabelledValue> {
        let gpu = device.gpu;
        // A GPU that has fallen off the bus still has its Xid.
        let has_xid_state = gpu.up || !gpu.xids.is_empty();
        let has_clock_state = gpu.readings.value(Signal::ThrottleReasons).is_some();
        match source {
            FieldSource::LastXid if has_xid_state => vec![last_xid(gpu)],
            FieldSource::Xids(period) if has_xid_state => event_values(
                "xid",
                self.events.xids(gpu, period),
                window_label(period, self.options.xid_window),
            ),
            FieldSource::ClockEvents(period) if has_clock_state => event_values(
                "clock_event",
                self.events.clock_events(gpu, period),
                window_label(period, self.options.clock_window),
            ),
            FieldSource::LastXid | FieldSource::Xids(_) | FieldSource::ClockEvents(_) => Vec::new(),
            FieldSource::Peers => self.peer_links(device),
            FieldSource::Whole(..)
            | FieldSource::Real(_)
            | FieldSource::MeanPower
            | FieldSource::Rate(..)
            | FieldSource::FreeMemory
            | FieldSource::UsedShare
            | FieldSource::FabricStatus
            | FieldSource::Identity(_)
            | FieldSource::Requested(_) => {
                let value = device.value(source, self.fields);
                Vec::from_iter(value.map(|value| (ExtraLabels::default(), value)))
            }
        }
    }

    fn peer_links(&self, device: &ExportedDevice) -> Vec<LabelledValue> {
        let Some(OfPeers(peers)) = device.value(FieldSource::Requested(PEERS), self.fields) else {
            return Vec::new();
        };
        let link = |(peer, code): (u32, u32)| {
            let state = LINK_STATES.get(code as usize).unwrap_or(&"Unknown");
            labelled_integer(
                label_map([("peer_gpu", &peer.to_string()), ("link_status", state)]),
                code.into(),
            )
        };
        peers.into_iter().map(link).collect()
    }
}

fn labelled_integer(labels: LabelMap, value: u64) -> LabelledValue {
    (ExtraLabels { labels, ..ExtraLabels::default() }, Integer(value as f64))
}

fn last_xid(gpu: &GpuSnapshot) -> LabelledValue {
    let newest = gpu.xids.iter().min_by_key(|xid| xid.age);
    let code = newest.map_or(0, |newest| newest.code);
    let meaning = newest.map_or("No Error", |newest| xid::describe(newest.code).meaning);
    let attributes = label_map([("err_code", &code.to_string()), ("err_msg", meaning)]);
    (ExtraLabels { attributes, ..ExtraLabels::default() }, Integer(code.into()))
}

fn window_label(period: CountPeriod, window: Duration) -> LabelMap {
    match period {
        CountPeriod::Window => label_map([("window_size_in_ms", &window.as_millis().to_string())]),
        CountPeriod::SinceStart => LabelMap::new(),
    }
}

/// A value for each event that has happened, or a single 0 if none has.
fn event_values(
    event_label: &str,
    events: Vec<EventCount>,
    window_label: LabelMap,
) -> Vec<LabelledValue> {
    let mut values = Vec::new();
    for event in events.into_iter().filter(|event| event.count > 0) {
        let mut labels = window_label.clone();
        labels.insert(event_label.into(), event.name);
        values.push(labelled_integer(labels, event.count));
    }
    if values.is_empty() {
        values.push(labelled_integer(window_label, 0));
    }
    values
}

/// Formats the value as dcgm-exporter does, in the unit of the counter's name.
fn format_value(value: FieldValue, factor: Option<f64>) -> Option<String> {
    match (value, factor) {
        // A percentage that was computed from a ratio can be just under its integer.
        (Integer(number), None) => Some(format!("{:.0}", (number + 1e-6).floor())),
        (Integer(number), Some(factor @ 1.0..)) => Some(format!("{:.0}", number * factor)),
        (Integer(number) | Double(number), _) => {
            Some(format!("{:.6}", number * factor.unwrap_or(1.0)))
        }
        (Text(text), _) => Some(text),
        (OfPeers(_), _) => None,
    }
}
