//! Recorded and hostile cgroup paths, and whose job each one is.

use gpuwarden_harness::damaged_text;
use proptest::prelude::*;
use serde_json::Value;

use super::*;

const CASES: &str = include_str!("../../../../../tests/fixtures/cgroups.jsonl");
const POD: &str = "9bae09e2-4915-4b72-9d8c-7fee112371b5";
const OTHER_POD: &str = "55585784-36dd-417b-99d9-6996063e26a0";

fn cases() -> Vec<Value> {
    CASES.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// `@pod`, `@other` and `@id` stand for two pod UIDs and a container id.
fn expand(text: &str) -> String {
    text.replace("@pod", POD).replace("@other", OTHER_POD).replace("@id", &"ab".repeat(32))
}

#[track_caller]
fn check(trust_nested_slurm: bool, cases: &[(&str, &str)]) {
    for (path, job) in cases {
        let file = expand(&format!("0::{path}\n"));
        let placement = parse(&file, trust_nested_slurm);
        assert_eq!(
            format!("{} {}", placement.scheduler.as_str(), placement.job_id),
            expand(job),
            "{path}"
        );
    }
}

#[test]
fn every_recorded_shape_is_read() {
    for case in cases() {
        let placement = parse(case["cgroup"].as_str().unwrap(), true);
        let name = &case["name"];
        let expect = &case["expect"];
        let text = |key: &str| expect[key].as_str();

        assert_eq!(Some(placement.scheduler.as_str()), text("scheduler"), "{name}");
        assert_eq!(placement.step, text("step"), "{name}");
        assert_eq!(placement.pod_uid.as_deref(), text("pod_uid"), "{name}");
        assert_eq!(placement.container_id, text("container_id"), "{name}");
        assert_eq!(placement.uid.map(u64::from), expect["uid"].as_u64(), "{name}");
        let id = ["job_id", "sluid", "pod_uid", "container_id", "unit"].into_iter().find_map(text);
        match (id, placement.scheduler) {
            (Some(unit), SchedulerKind::Container) => {
                assert_eq!(placement.job_id, unit.trim_end_matches(".scope"))
            }
            (Some(id), _) => assert_eq!(placement.job_id, id, "{name}"),
            (None, scheduler) => {
                assert_eq!(placement.job_id.is_empty(), scheduler == SchedulerKind::None, "{name}")
            }
        }
    }
}

#[test]
fn slurm_inside_a_pod_is_the_pod_unless_trusted() {
    let nested = |case: &Value| case["name"].as_str().unwrap().starts_with("slurm-in-k8s");
    let cases: Vec<_> = cases().into_iter().filter(nested).collect();
    assert_eq!(cases.len(), 4);
    for case in cases {
        let placement = parse(case["cgroup"].as_str().unwrap(), false);
        assert_eq!(placement.scheduler, SchedulerKind::Kubernetes);
        assert_eq!(
            (&*placement.job_id, placement.step, placement.uid),
            (case["expect"]["pod_uid"].as_str().unwrap(), None, None)
        );
    }
}

#[test]
fn a_slurm_job_under_another_controller_is_the_pod_unless_trusted() {
    let by_controller =
        expand("2:freezer:/slurm/uid_1/job_5/step_0\n1:memory:/kubepods/pod@pod/@id\n");
    assert_eq!(parse(&by_controller, false).scheduler, SchedulerKind::Kubernetes);
    assert_eq!(parse(&by_controller, true).scheduler, SchedulerKind::Slurm);
}

#[test]
fn the_most_trusted_owner_wins_whatever_the_order_of_the_lines() {
    let least_trusted_first = [
        ("/", SchedulerKind::None),
        ("/system.slice/sshd.service", SchedulerKind::Systemd),
        ("/apptainer/48230", SchedulerKind::Container),
        ("/torque/412.head", SchedulerKind::Pbs),
        ("/slurm/job_5", SchedulerKind::Slurm),
    ];
    for (lower, higher) in least_trusted_first.iter().zip(&least_trusted_first[1..]) {
        for [first, second] in [[lower.0, higher.0], [higher.0, lower.0]] {
            let file = format!("2:freezer:{first}\n1:memory:{second}\n");
            assert_eq!(parse(&file, false).scheduler, higher.1, "{file}");
        }
    }
}

#[test]
fn shapes_are_matched_wherever_a_site_puts_them() {
    check(
        false,
        &[
            ("/hpc.slice/n1_slurmstepd.scope/job_9/step_0/user/task_0", "slurm 9"),
            ("/../../../system.slice/slurmstepd.scope/job_9", "slurm 9"),
            ("/site/slurm/uid_5/job_9/step_0 (deleted)", "slurm 9"),
            ("/../../pod@pod/@id", "kubernetes @pod"),
            (
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod@pod.slice/docker-@id.scope",
                "kubernetes @pod",
            ),
            ("/lxc.payload.node1/kubepods/pod@pod/@id", "kubernetes @pod"),
            ("/system.slice/nerdctl-@id.scope", "container @id"),
            ("/ecs/0123456789abcdef0123456789abcdef/@id", "container @id"),
            ("/lxc.payload.ml/system.slice/jupyter.service", "container lxc-ml"),
            ("/apptainer/48230", "container apptainer-48230"),
            (r"/pbspro.slice/pbspro-80\x5b7\x5d.head.slice", "pbs 80[7]"),
            ("/torque/412.head-1", "pbs 412"),
            ("/lsf/prod/job.73[2].20981.1760000000", "lsf 73[2]"),
            (
                "/system.slice/htcondor/_var_lib_condor_execute_slot1_2@gpu21.example.org.slice",
                "htcondor slot1_2",
            ),
            ("/nomad/shared/@pod.train", "nomad @pod"),
            (
                "/system.slice/system-vncserver.slice/vncserver@:1.service",
                "systemd vncserver@:1.service",
            ),
            ("/system.slice/docker.service/system.slice:docker:@id", "container @id"),
            ("/system.slice/pbs.service", "systemd pbs.service"),
            (
                "/user.slice/user-7.slice/user@7.service/app.slice/jupyter.service/kernels",
                "systemd uid-7:jupyter.service",
            ),
        ],
    );
}

#[test]
fn a_tree_that_a_job_or_a_user_made_cannot_pass_for_another_job() {
    check(
        true,
        &[
            ("/system.slice/slurmstepd.scope/job_9/step_0/user/slurm/job_1", "slurm 9"),
            ("/system.slice/slurmstepd.scope/job_9/step_0/user/kubepods/pod@pod", "slurm 9"),
            ("/kubepods/pod@pod/@id/kubepods/pod@other", "kubernetes @pod"),
            ("/kubepods/pod@pod/@id/pbspro/412.head", "kubernetes @pod"),
            ("/kubepods/pod@pod/@id/system.slice/sshd.service", "kubernetes @pod"),
            ("/user.slice/user-7.slice/user@7.service/kubepods/pod@pod", "systemd user@7.service"),
            ("/user.slice/user-7.slice/user@7.service/crio-@id.scope/slurm/job_1", "container @id"),
            ("/user.slice/user-7.slice/user@7.service/lsf/c/job.1.2.3", "systemd user@7.service"),
        ],
    );
    check(false, &[("/system.slice/docker-@id.scope/slurm/uid_1/job_1", "container @id")]);
}

#[test]
fn a_tree_that_a_user_or_a_container_made_cannot_name_another_user() {
    assert_eq!(
        parse("0::/user.slice/user-7.slice/user@7.service/user-0.slice", false).uid,
        Some(7)
    );
    assert_eq!(parse(&expand("0::/docker/@id/user.slice/user-9.slice"), false).uid, None);
}

proptest! {
    #[test]
    fn nothing_beneath_a_job_changes_whose_it_is(
        case in prop::sample::select(cases()),
        noise in "\\PC{0,60}",
    ) {
        let tail = case["cgroup"].as_str().unwrap().lines().next().unwrap().splitn(3, ':').nth(2).unwrap();
        for (root, job) in [("/slurm/uid_1/job_9/step_0", "9"), (&*expand("/kubepods/pod@pod/@id"), POD)] {
            let file = format!("0::{root}/{noise}{tail}");
            prop_assert_eq!(parse(&file, false).job_id, job);
        }
        let anywhere = format!("0::{tail}/{noise}");
        prop_assert!(parse(&anywhere, true).path.starts_with(tail));
    }

    #[test]
    fn fuzz_a_job_has_an_id_and_a_path_that_the_file_has(
        file in damaged_text(cases().iter().map(|case| case["cgroup"].as_str().unwrap())),
        trust_nested_slurm: bool,
    ) {
        let placement = parse(&file, trust_nested_slurm);
        prop_assert!(placement.scheduler == SchedulerKind::None || (!placement.job_id.is_empty() && file.contains(placement.path)));
    }
}

#[test]
fn units_of_one_name_are_different_jobs_for_different_users() {
    let job = |path: &str| parse(&format!("0::{path}/jupyter.service"), false).job_id;
    assert_eq!(job("/user.slice/user-7.slice/user@7.service"), "uid-7:jupyter.service");
    assert_eq!(job("/user.slice/user-8.slice/user@8.service"), "uid-8:jupyter.service");
    assert_eq!(job("/system.slice"), "jupyter.service");
}
