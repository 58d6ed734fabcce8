//! The series, with dcgm-exporter's labels in its order.

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_config::dcgm_exporter::{Dialect, HostLabel};
use gpuwarden_engine::{GpuSnapshot, Snapshot, instance_key};
use gpuwarden_model::device::{Inventory, KnownDevice};
use gpuwarden_model::job::SchedulerKind;
use gpuwarden_nvidia::xid;
use gpuwarden_sampler::FieldValue::{self, Double, Integer, OfPeers, Text};
use gpuwarden_sampler::Signal;
use gpuwarden_schedulers::owners::kubernetes::containers::Holder;

use super::entities::Entity;
use super::list::Row;
use super::table::{PEERS, Source};
use super::{Exporter, Pods};
use crate::export::PublishedSnapshot;

const LINK_STATES: [&str; 6] = [
    "OK",
    "ChipsetNotSupported",
    "GPUNotSupported",
    "TopologyNotSupported",
    "DisabledByRegKey",
    "NotSupported",
];

type Labels = BTreeMap<String, String>;

/// After those that name the entity come `labels` and then `attributes`, each sorted.
#[derive(Clone, Default)]
struct Tags {
    labels: Labels,
    attributes: Labels,
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Labels {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\n', "\\n")
}

/// As Go prints it, in the unit of the row's name.
fn print(value: FieldValue, factor: Option<f64>) -> Option<String> {
    match (value, factor) {
        // A percentage that has been a ratio can be a hair under its integer.
        (Integer(own), None) => Some(format!("{:.0}", (own + 1e-6).floor())),
        (Integer(own), Some(factor @ 1.0..)) => Some(format!("{:.0}", own * factor)),
        (Integer(own) | Double(own), _) => Some(format!("{:.6}", own * factor.unwrap_or(1.0))),
        (Text(text), _) => Some(text),
        _ => None,
    }
}

fn key(gpu: &GpuSnapshot) -> String {
    gpu.mig.as_ref().map_or(gpu.info.uuid.clone(), |mig| instance_key(&gpu.info.uuid, mig.id))
}

/// The holders, by the key of their GPU or instance.
fn place<'a>(holders: &'a [Holder], snapshot: &Snapshot) -> BTreeMap<String, Vec<&'a Holder>> {
    let all = snapshot.gpus.iter().flat_map(|board| board.instances.iter().chain([board]));
    let all: Vec<_> = all.map(|own| (key(own), own)).collect();
    let known = all.iter().map(|(key, own)| KnownDevice {
        key,
        info: &own.info,
        mig: own.mig.as_deref(),
        numbered: true,
    });
    let (inventory, mut placed) =
        (Inventory { known: known.collect(), whole: true }, BTreeMap::<_, Vec<_>>::new());
    for holder in holders {
        holder
            .device
            .find(&inventory)
            .into_iter()
            .for_each(|key| placed.entry(key.into()).or_default().push(holder));
    }
    placed
}

/// A pod's own part of a shared GPU, for the two fields that are split.
fn share(entity: &Entity, source: Source, holder: &Holder) -> Option<FieldValue> {
    let own = entity
        .part
        .processes
        .as_ref()?
        .iter()
        .filter(|own| holder.uid.is_some() && own.owner.pod_uid == holder.uid);
    let (sum, factor): (Option<f64>, _) = match source {
        Source::Whole(Signal::Utilization, factor) => {
            (own.map(|own| own.utilization).sum(), factor)
        }
        Source::Whole(Signal::MemoryUsed, factor) => {
            (own.map(|own| Some(own.memory_bytes? as f64)).sum(), factor)
        }
        _ => return None,
    };
    Some(Integer(sum?.abs() * factor))
}

impl Exporter {
    fn identity(
        &self,
        entity: &Entity,
        node: &str,
        dialect: Dialect,
    ) -> Vec<(&'static str, String)> {
        let (style, info) = (&self.style, &entity.board.info);
        let model = info.model.clone().unwrap_or_default();
        let model = if style.replaces_blanks {
            Vec::from_iter(model.split_whitespace()).join("-")
        } else {
            model
        };
        let mut labels = vec![
            ("gpu", info.index.to_string()),
            (if style.has_old_labels { "uuid" } else { "UUID" }, info.uuid.clone()),
            ("pci_bus_id", info.pci_bus_id.clone().unwrap_or_default()),
            ("device", format!("nvidia{}", info.index)),
            ("modelName", model),
        ];
        if let Some(mig) = &entity.part.mig {
            labels.extend([
                ("GPU_I_PROFILE", mig.profile.clone().unwrap_or_default()),
                ("GPU_I_ID", mig.id.to_string()),
            ]);
        }
        let is_capital =
            style.host_label.map_or(dialect == Dialect::Legacy, |own| own == HostLabel::Capital);
        labels.extend(
            (!style.has_no_hostname)
                .then(|| (if is_capital { "Hostname" } else { "hostname" }, node.into())),
        );
        labels
    }

    fn of_pod(&self, pods: &Pods, holder: &Holder, entity: &Entity) -> Tags {
        let Holder { namespace, pod, container, id, claim, uid, labels, .. } = holder;
        let mut attributes = match self.style.has_old_labels {
            true => pairs([
                ("pod_name", pod),
                ("pod_namespace", namespace),
                ("container_name", container),
            ]),
            false => pairs([("pod", pod), ("namespace", namespace), ("container", container)]),
        };
        attributes.extend(
            uid.iter().filter(|_| pods.with_uid).map(|uid| ("pod_uid".into(), uid.clone())),
        );
        let replica = id.split_once("::").or(id.split_once("/vgpu")).filter(|_| pods.are_virtual);
        attributes.extend(replica.map(|(_, number)| ("vgpu".into(), number.into())));
        if let Some([claim, driver, pool, device]) = claim {
            attributes.extend(pairs([
                ("dra_claim_name", claim),
                ("dra_claim_namespace", namespace),
                ("dra_driver_name", driver),
                ("dra_pool_name", pool),
                ("dra_device_name", device),
            ]));
            let profile = entity.part.mig.as_ref().and_then(|mig| mig.profile.as_deref());
            attributes.extend(
                profile
                    .into_iter()
                    .flat_map(|own| pairs([("dra_mig_profile", own), ("dra_mig_device_uuid", id)])),
            );
        }
        let is_shown = |name: &str| {
            pods.with_labels
                .as_ref()
                .is_some_and(|all| all.is_empty() || all.iter().any(|own| own.is_match(name)))
        };
        let legal = |name: &str| {
            let start = if name.starts_with(|own: char| own.is_ascii_digit()) { "_" } else { "" };
            start.to_owned() + &name.replace(|own: char| !own.is_ascii_alphanumeric(), "_")
        };
        let labels = labels
            .iter()
            .filter(|(name, _)| is_shown(name))
            .map(|(name, value)| (legal(name), value.clone()));
        Tags { labels: labels.collect(), attributes }
    }

    /// A row's series on one entity, before they are given owners.
    fn values(&self, row: &Row, entity: &Entity) -> Vec<(Tags, FieldValue)> {
        let (events, style, board) = (self.events.borrow(), &self.style, entity.board);
        let labelled =
            |labels, count: u64| (Tags { labels, ..Tags::default() }, Integer(count as f64));
        let counts = |label: &str,
                      counts: Vec<(String, u64)>,
                      window: Option<std::time::Duration>| {
            let window = window
                .map(|own| pairs([("window_size_in_ms", &own.as_millis().to_string())]))
                .unwrap_or_default();
            let some = counts.into_iter().filter(|own| own.1 > 0).map(|(name, count)| {
                labelled(window.clone().into_iter().chain([(label.into(), name)]).collect(), count)
            });
            Some(some.collect::<Vec<_>>())
                .filter(|own| !own.is_empty())
                .unwrap_or_else(|| vec![labelled(window, 0)])
        };
        match row.field.source {
            // A GPU that has fallen off the bus still has its Xid.
            Source::LastXid | Source::Xids { .. } if !board.up && board.xids.is_empty() => {
                Vec::new()
            }
            Source::LastXid => {
                let code = board.xids.iter().min_by_key(|own| own.age).map(|own| own.code);
                let meaning = code.map_or("No Error", |code| xid::describe(code).meaning);
                let attributes =
                    pairs([("err_code", &code.unwrap_or(0).to_string()), ("err_msg", meaning)]);
                vec![(Tags { attributes, ..Tags::default() }, Integer(code.unwrap_or(0).into()))]
            }
            Source::Xids { is_total } => {
                counts("xid", events.xids(board, is_total), (!is_total).then_some(style.xid_window))
            }
            Source::ClockEvents { is_total }
                if entity.board.readings.value(Signal::ThrottleReasons).is_some() =>
            {
                counts(
                    "clock_event",
                    events.clock_events(board, is_total),
                    (!is_total).then_some(style.clock_window),
                )
            }
            Source::Peers => {
                let Some(OfPeers(peers)) = entity.value(Source::Asked(PEERS), &self.fields) else {
                    return Vec::new();
                };
                let series = |(peer, code): (u32, u32)| {
                    let state = LINK_STATES.get(code as usize).unwrap_or(&"Unknown");
                    labelled(
                        pairs([("peer_gpu", &peer.to_string()), ("link_status", state)]),
                        code.into(),
                    )
                };
                peers.into_iter().map(series).collect()
            }
            source => Vec::from_iter(
                entity.value(source, &self.fields).map(|value| (Tags::default(), value)),
            ),
        }
    }

    pub(super) fn render(
        &self,
        PublishedSnapshot { snapshot, about, .. }: &PublishedSnapshot,
    ) -> String {
        let (list, holders) = (self.list.borrow(), self.holders.borrow());
        let (placed, dialect) = (place(&holders, snapshot), list.dialect());
        let (label_rows, rows): (Vec<_>, Vec<_>) =
            list.rows.iter().partition(|row| row.kind == "label");
        let mut families = vec![(String::new(), BTreeSet::new()); rows.len()];
        for entity in self.style.devices.of(snapshot) {
            let identity = self.identity(&entity, &about.node, dialect);
            let text = |row: &&Row| {
                Some((
                    row.name.clone(),
                    print(entity.value(row.field.source, &self.fields)?, row.field.factor)?,
                ))
            };
            let from_list: Labels = label_rows.iter().filter_map(text).collect();
            let are_virtual = self.style.pods.as_ref().is_some_and(|own| own.are_virtual);
            let holders = placed.get(&key(entity.part)).map_or(&[][..], Vec::as_slice);
            // Without virtual GPUs it names one of the sharers, so that sums over GPUs hold.
            let holders = holders
                .iter()
                .enumerate()
                .filter(|(place, own)| *place == 0 || are_virtual || own.claim.is_some());
            let pods: Vec<_> = holders
                .filter_map(|(_, &own)| {
                    Some((own, self.of_pod(self.style.pods.as_ref()?, own, &entity)))
                })
                .collect();
            let jobs = hpc_jobs(snapshot, &entity);

            for (row, (lines, seen)) in rows.iter().zip(&mut families) {
                for (own, value) in self.values(row, &entity) {
                    let is_split = matches!(
                        row.field.source,
                        Source::Whole(Signal::Utilization | Signal::MemoryUsed, _)
                    );
                    let owners: Vec<_> = if pods.is_empty() || (are_virtual && is_split) {
                        let shares = pods.iter().filter_map(|(holder, tags)| {
                            let mut tags = tags.clone();
                            tags.attributes.insert("pod_uid".into(), holder.uid.clone()?);
                            Some((tags, share(&entity, row.field.source, holder)?))
                        });
                        [(Tags::default(), value)].into_iter().chain(shares).collect()
                    } else {
                        pods.iter().map(|(_, tags)| (tags.clone(), value.clone())).collect()
                    };
                    for ((owner, value), job) in
                        owners.iter().flat_map(|own| jobs.iter().map(move |job| (own, job)))
                    {
                        // Text in the place of a number would cost the whole scrape.
                        let Some(value) = print(value.clone(), row.field.factor)
                            .filter(|own| own.parse::<f64>().is_ok())
                        else {
                            continue;
                        };
                        let labels = [&owner.labels, &from_list, &own.labels]
                            .into_iter()
                            .flatten()
                            .collect();
                        let attributes = [&owner.attributes, &own.attributes, job]
                            .into_iter()
                            .flatten()
                            .collect();
                        let labels = join(&identity, labels, attributes);
                        if seen.insert(labels.clone()) {
                            *lines += &format!("{}{{{labels}}} {value}\n", row.name);
                        }
                    }
                }
            }
        }
        let family = |(Row { name, kind, help, .. }, (lines, _)): (&Row, (String, _))| {
            (!lines.is_empty())
                .then(|| format!("# HELP {name} {}\n# TYPE {name} {kind}\n{lines}", escape(help)))
        };
        rows.into_iter().zip(families).filter_map(family).collect()
    }
}

/// The attribute of each batch job on it, or one that is empty.
fn hpc_jobs(snapshot: &Snapshot, entity: &Entity) -> Vec<Labels> {
    let jobs = snapshot.jobs.iter().filter(|job| {
        let is_here = |gpu: &gpuwarden_engine::JobGpu| {
            gpu.info.uuid == entity.board.info.uuid
                && entity.instance().is_none_or(|id| gpu.mig_instance == Some(id))
        };
        job.totals.job.scheduler < SchedulerKind::Kubernetes && job.gpus.iter().any(is_here)
    });
    let jobs: Vec<_> = jobs.map(|job| pairs([("hpc_job", &job.totals.job.id)])).collect();
    if jobs.is_empty() { vec![Labels::new()] } else { jobs }
}

/// A pod's label gives way to one of ours by the same name.
fn join(
    identity: &[(&str, String)],
    labels: BTreeMap<&String, &String>,
    attributes: BTreeMap<&String, &String>,
) -> String {
    let is_free =
        |name: &String| identity.iter().all(|own| own.0 != name) && !attributes.contains_key(name);
    let others = labels.iter().filter(|(name, _)| is_free(name)).chain(&attributes);
    let all = identity
        .iter()
        .map(|(name, value)| (*name, value))
        .chain(others.map(|(name, &value)| (name.as_str(), value)));
    Vec::from_iter(
        all.map(|(name, value)| format!("{name}=\"{}\"", escape(value).replace('"', "\\\""))),
    )
    .join(",")
}
