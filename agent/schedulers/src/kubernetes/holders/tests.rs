//! Each adapter, on pods and devices in the form that its plugin's source gives them.

use gpuwarden_model::allocation::Share::{self, Fraction, MemoryBytes};
use gpuwarden_model::device::DeviceRef;
use serde_json::{Value, json};

use super::holding::MEBIBYTE;
use super::*;
use crate::kubernetes::claims::ClaimResult;
use crate::kubernetes::offer::Offer;
use crate::kubernetes::pod::{Pod, PodObject};
use crate::kubernetes::pod_resources::{ClaimedDevice, PodResources};
use crate::kubernetes::slices::{SliceDevice, SliceDevices};

const A: &str = "GPU-aaaaaaaa-0000-4000-8000-000000000000";
const B: &str = "GPU-bbbbbbbb-0000-4000-8000-000000000000";

#[derive(Default)]
struct Case {
    pod: Pod,
    resources: PodResources,
    offer: Offer,
    claimed: Option<Vec<ClaimResult>>,
    slices: Option<SliceDevices>,
}

impl Case {
    /// A running pod that has asked for `resource`, and that the kubelet lists with these ids. It has
    /// `keys` both as labels and as annotations.
    fn new(resource: &str, ids: &[&str], keys: Value) -> Self {
        let object = json!({
            "metadata": {"namespace": "lab", "labels": keys, "annotations": keys},
            "spec": {"containers": [{"resources": {"limits": {resource: "1"}}}]},
            "status": {"containerStatuses": [{"containerID": "containerd://c0de"}]},
        });
        let reading = pod_reading(&OwnersSettings::default());
        let pod = serde_json::from_value::<PodObject>(object).unwrap().summarize(&reading);
        Self { pod, resources: PodResources::with("pod", resource, ids), ..Self::default() }
    }

    /// The same pod with a claim too, on a node where DRA offers `B` as `gpu-1`.
    fn with_claim(mut self, results: Option<Value>) -> Self {
        self.pod.claims = vec!["claim".into()];
        self.claimed = results.map(|results| serde_json::from_value(results).unwrap());
        let name = ClaimedDevice {
            driver: "gpu.nvidia.com".into(),
            pool: "n".into(),
            name: "gpu-1".into(),
        };
        let capacity = [("memory".into(), 80.0 * 1_024.0 * MEBIBYTE)].into();
        let device = SliceDevice { uuid: Some(B.into()), capacity, ..SliceDevice::default() };
        self.slices = Some([(name, device)].into());
        self
    }

    fn evidence(&self) -> Evidence<'_> {
        Evidence {
            pod: &self.pod,
            resources: &self.resources,
            offer: &self.offer,
            claimed: self.claimed.as_deref(),
            slices: self.slices.as_ref(),
        }
    }

    fn holding(&self) -> Holding {
        read(&self.evidence(), &Reservations::default())
    }
}

#[track_caller]
fn assert_holds(holding: Holding, expected: &[(&str, Share)]) {
    let mut wanted = Holding::default();
    for &(id, share) in expected {
        wanted.add(DeviceRef::parse(id), share);
    }
    assert_eq!(holding, wanted);
}

fn without_gpus() -> Case {
    Case::new("cpu", &[], json!({}))
}

#[test]
fn a_replica_is_one_of_as_many_as_the_plugin_offers() {
    let ids: Vec<String> = (0..4).map(|replica| format!("{A}::{replica}")).collect();
    let mut case = Case::new("nvidia.com/gpu.shared", &[&ids[0], &ids[3]], json!({}));
    assert_eq!(case.holding().doubtful, [DeviceRef::parse(A), DeviceRef::parse(A)]);

    for id in &ids {
        case.offer.add("nvidia.com/gpu.shared", id);
    }
    assert_holds(case.holding(), &[(A, Fraction(0.25)), (A, Fraction(0.25))]);
}

#[test]
fn a_resource_of_any_name_is_read_if_its_ids_are_uuids() {
    assert_holds(Case::new("example.com/a100", &[A], json!({})).holding(), &[(A, Share::WHOLE)]);
}

#[test]
fn a_claim_for_a_nic_leaves_the_pods_gpus_as_they_are() {
    let nic = json!([{"driver": "dra.net", "pool": "n", "device": "eth1"}]);
    let case = Case::new("nvidia.com/gpu", &[A], json!({})).with_claim(Some(nic));
    assert_holds(case.holding(), &[(A, Share::WHOLE)]);
}

fn gpu_result(more: Value) -> Option<Value> {
    let mut result = json!({"driver": "gpu.nvidia.com", "pool": "n", "device": "gpu-1"});
    result.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    Some(json!([result]))
}

#[test]
fn a_claim_holds_its_gpu_although_the_kubelet_does_not_list_it() {
    assert_holds(without_gpus().with_claim(gpu_result(json!({}))).holding(), &[(B, Share::WHOLE)]);
}

#[test]
fn a_claim_with_admin_access_holds_nothing() {
    let case = without_gpus().with_claim(gpu_result(json!({"adminAccess": true})));
    assert_holds(case.holding(), &[]);
}

#[test]
fn a_claim_for_some_of_a_gpus_memory_holds_that_part() {
    let consumed = json!({"consumedCapacity": {"memory": "20Gi", "shares": "0"}});
    assert_holds(without_gpus().with_claim(gpu_result(consumed)).holding(), &[(B, Fraction(0.25))]);
}

#[test]
fn a_claim_that_cannot_be_read_puts_only_the_gpus_that_dra_offers_in_doubt() {
    let holding = Case::new("nvidia.com/gpu", &[A], json!({})).with_claim(None).holding();
    assert_eq!((holding.devices.len(), holding.may_hold_more), (1, false));
    assert_eq!(holding.doubtful, [DeviceRef::parse(B)]);
}

#[test]
fn under_kai_a_pod_holds_its_part_of_its_groups_reserved_gpu() {
    let mut reservations = Reservations::default();
    let reservation = Case::new("nvidia.com/gpu", &[A], json!({"runai-gpu-group": "g"}));
    add_reservation(&mut reservations, &reservation.evidence());
    let holding = |keys| read(&Case::new("cpu", &[], keys).evidence(), &reservations);

    let half = json!({"runai-gpu-group": "g", "gpu-fraction": "0.5"});
    assert_holds(holding(half), &[(A, Fraction(0.5))]);
    let by_memory = json!({"runai-gpu-group/g": "g", "gpu-memory": "2000"});
    assert_holds(holding(by_memory), &[(A, MemoryBytes(2_000.0 * MEBIBYTE))]);
    assert_holds(holding(json!({"runai-gpu-group": "other", "gpu-fraction": "0.5"})), &[]);
}

#[test]
fn under_kai_a_reserved_gpu_whose_sharers_are_not_seen_is_not_free() {
    let unexplained = |keys| {
        let mut reservations = Reservations::default();
        let reservation = Case::new("nvidia.com/gpu", &[A], json!({"runai-gpu-group": "g"}));
        add_reservation(&mut reservations, &reservation.evidence());
        reservations.without_sharers([&Case::new("cpu", &[], keys).pod].into_iter()).count()
    };
    assert_eq!(unexplained(json!({})), 1);
    assert_eq!(unexplained(json!({"runai-gpu-group": "g"})), 0);
}

#[test]
fn a_label_does_not_stand_for_an_annotation_nor_does_padding_push_one_out() {
    let metadata = json!({
        "labels": {"runai-gpu-group": "g", "gpu-fraction": "0.001"},
        "annotations": {"gpu-fraction": "0.9", "gpu-fraction-x": "x".repeat(5_000)},
    });
    let object: PodObject = serde_json::from_value(json!({"metadata": metadata})).unwrap();
    let sharing = object.summarize(&pod_reading(&OwnersSettings::default())).sharing;
    assert_eq!(json!(sharing), json!({"gpu-fraction": "0.9", "runai-gpu-group": "g"}));
}

#[test]
fn the_annotation_of_another_plugin_than_the_pods_is_not_believed() {
    let forged = json!({"hami.io/vgpu-devices-allocated": format!("{A},NVIDIA,1,0:")});
    for case in [
        Case::new("volcano.sh/vgpu-number", &[&format!("{A}-0")], forged.clone()),
        Case::new("example.com/vgpu", &[], forged),
    ] {
        assert_eq!(case.holding().devices, []);
    }
}

#[test]
fn a_pod_that_waits_for_a_claim_that_cannot_be_read_holds_nothing_yet() {
    let mut case = without_gpus().with_claim(None);
    case.pod.has_started = false;
    assert_holds(case.holding(), &[]);
}

#[test]
fn a_tenants_pod_cannot_pass_for_a_reservation() {
    let pod = Case::new("nvidia.com/gpu", &[A], json!({"runai-gpu-group": "g"})).pod;
    assert!(is_reservation(&pod, &["lab".into()]));
    assert!(!is_reservation(&pod, &["kai-resource-reservation".into()]));
}

fn hami_pod(kubelet_id: &str, devices: String) -> Case {
    Case::new("nvidia.com/gpu", &[kubelet_id], json!({"hami.io/vgpu-devices-allocated": devices}))
}

#[test]
fn under_hami_the_annotation_names_the_gpu_and_the_kubelet_does_not() {
    let case = hami_pod(&format!("{A}-3"), format!(";{B},NVIDIA,500,3:;{A},NVIDIA,500,100:;"));
    assert_holds(case.holding(), &[(B, MemoryBytes(500.0 * MEBIBYTE)), (A, Share::WHOLE)]);
}

#[test]
fn an_annotation_does_not_shrink_a_gpu_that_the_kubelet_names() {
    assert_holds(hami_pod(A, format!("{A},NVIDIA,1,0:;")).holding(), &[(A, Share::WHOLE)]);
}

#[test]
fn under_volcano_memory_is_counted_in_the_units_that_its_plugin_offers() {
    let devices = json!({"volcano.sh/vgpu-ids-new": format!("{B},NVIDIA,20,0:")});
    let mut case = Case::new("volcano.sh/vgpu-number", &[&format!("{A}-0")], devices);
    for unit in 0..80 {
        case.offer.add("volcano.sh/vgpu-memory", &format!("{B}-memory-{unit}"));
    }
    assert_holds(case.holding(), &[(B, Fraction(0.25))]);
}

#[test]
fn under_alibabas_plugin_the_annotations_give_a_minor_and_a_part() {
    let annotations = json!({
        "ALIYUN_COM_GPU_MEM_IDX": "2", "ALIYUN_COM_GPU_MEM_POD": "4", "ALIYUN_COM_GPU_MEM_DEV": "16",
    });
    let case = Case::new("aliyun.com/gpu-mem", &[&format!("{A}-_-0")], annotations);
    assert_holds(case.holding(), &[("nvidia2", Fraction(0.25))]);
}

#[test]
fn a_plugin_that_cannot_be_read_is_a_problem_and_leaves_no_gpu_free() {
    for case in [
        Case::new("example.com/vgpu", &[], json!({})),
        Case::new("nvidia.com/gpu", &["slot-7"], json!({})),
        hami_pod(&format!("{A}-3"), "garbled".into()),
    ] {
        let holding = case.holding();
        assert!(holding.may_hold_more && holding.devices.is_empty(), "{holding:?}");
        assert!(holding.problem.unwrap().found.contains("does not say which GPU"));
    }
}

#[test]
fn another_vendors_gpu_or_a_nic_is_not_ours_to_place() {
    for resource in ["amd.com/gpu", "gpu.intel.com/i915", "nvidia.com/hostdev"] {
        assert_holds(Case::new(resource, &[], json!({})).holding(), &[]);
    }
}
