use gpuwarden_harness::damaged_text;
use gpuwarden_model::ledger::Amounts;
use proptest::prelude::*;

use super::*;

fn jobs(text: &str) -> Result<Vec<JobRequest>, String> {
    let site = LintContext {
        owners: &OwnersSettings::default(),
        gpus_per_node: Some(8),
        user: "ada".into(),
        variable: |_| None,
    };
    check("file".as_ref(), text.as_bytes(), &site)
}

/// Each finding's place and kind.
fn found(text: &str) -> String {
    let remarks =
        jobs(text).unwrap().into_iter().flat_map(|job| job.remarks).filter(|own| own.fix.is_some());
    Vec::from_iter(remarks.map(|own| format!("{} {}", own.place, own.kind))).join(", ")
}

#[test]
fn exclusive_is_judged_in_each_spelling_of_a_request() {
    for (some, all) in [
        ("--gres=gpu", "--gres=gpu:8"),
        ("--gres gpu:h100:2", "--gres gpu:h100:8"),
        ("--gres=nic:8,gpu:a:1,gpu:b:2", "--gres=gpu:a:4,gpu:b:4"),
        ("--gres=gres/gpu:1g.10gb:7", "--gres=gres:gpu:8"),
        ("--gpus=12", "--gpus=16"),
        ("-G8 -N2", "-G h100:16 -N 2-4"),
        ("--gpus-per-node 4", "--gpus-per-n=h100:8"),
        ("--gpus-per-task=2 --ntasks-per-node=2", "--gpus-per-task=2 --tasks-per-node=4"),
        ("--gpus-per-task=1 -n 8 --nodes=2", "--gpus-per-task=1 -n16"),
        ("--gpus-per-task=1 -n 8 --ntasks-per-node=4", "--gpus-per-task=8"),
        ("--tres-per-task=cpu=8,gres/gpu=1 -n4", "--tres-per-task=gres/gpu:h100:2 -n4"),
        ("--gpus-per-socket=2 --sockets-per-node=2", "--gpus-per-socket=4 --sockets-per-node=2"),
        ("--ntasks-per-gpu=2 -n8", "--ntasks-per-gpu=2 -n16"),
        ("--gres=gpu:8 --gres=gpu:1 # --gres=gpu:8", "--gres=gpumem:1"),
        ("-p gpu --requeue -J 'a b' --gpus 1", "--gres=gpu:0"),
    ] {
        let script = |exclusive, request| {
            found(&format!("#!/bin/sh\n#SBATCH -A lab {exclusive}\n#SBATCH {request}\ntrain"))
        };
        assert_eq!(
            [script("--exclusive", some), script("--exclus", some)],
            ["2 exclusive"; 2],
            "{some}"
        );
        assert_eq!(
            [
                script("--exclusive", all),
                script("--exclusive=user", some),
                script("--exclude n1", some)
            ],
            [""; 3],
            "{all}"
        );
    }
}

#[test]
fn a_script_is_read_as_sbatch_reads_it() {
    for (body, expected) in [
        ("#SBATCH -G1\ntrain", "2 no_team"),
        ("#SBATCH -n1\njupyter lab", ""),
        ("#SBATCH -G1 -Alab\n\njupyter lab --no-browser", "4 no_time_limit"),
        ("#SBATCH -G1 -Alab -t 0\nsleep infinity", "3 no_time_limit"),
        ("#SBATCH -G1 -Alab --time-min=5\njupyter-notebook", "3 no_time_limit"),
        ("#SBATCH -G1 -Alab --time 1-0\njupyter lab", ""),
        ("#SBATCH -G1 -Alab\n# jupyter lab\njupyter nbconvert --execute a.ipynb", ""),
        ("srun -p gpu --pty \\\n  --gres=gpu:1 -A lab bash -t 5", "2 no_time_limit"),
        (
            "salloc --exclusive -G 2 -A lab -t 60\nsalloc --exclusive -G $N -A lab -t 60",
            "2 exclusive",
        ),
        ("#SBATCH -G1 -Alab\necho no jupyter lab\npip install jupyter-server", ""),
        ("#SBATCH -G1 -Alab\njupyter lab &\nwait", "3 no_time_limit"),
        ("#SBATCH -G1 -Alab\nsshd -D &\ntrain", ""),
        (
            "salloc -G1 -Alab bash train.sh\nsalloc -G1 -Alab\nsalloc -G1 -Alab /bin/zsh",
            "3 no_time_limit, 4 no_time_limit",
        ),
        ("#SBATCH -G1 -Alab\nsrun --exclusive -G1 train", ""),
        ("#SBATCH -Alab -n1\n#SBATCH hetjob\n#SBATCH -G1 --exclusive", "4 exclusive"),
        ("#SBATCH -Alab\nset -e\n#SBATCH -G1", "4 ignored_option"),
        ("##SBATCH -G1\ncat <<END\n#SBATCH -G1\nEND", ""),
        ("#SBATCH -n1\ndocker run -e NVIDIA_VISIBLE_DEVICES=all x", "3 unrequested_gpu"),
        ("#SBATCH -n1\nexport NVIDIA_VISIBLE_DEVICES=void", ""),
        ("#SBATCH -G1 -Alab\nexport NVIDIA_VISIBLE_DEVICES=all", ""),
    ] {
        let script = format!("#!/bin/bash\n{body}\n");
        assert_eq!(found(&script), expected, "{body}");
        assert_eq!(found(&format!("\u{feff}{}", script.replace('\n', "\r\n"))), expected, "{body}");
    }
}

#[test]
fn pods_are_found_in_any_kind_and_any_document() {
    let gpu = "resources: {limits: {nvidia.com/gpu: 1}}";
    let pod = |labels: &str, container: &str| {
        format!("metadata: {{name: a, {labels}}}, spec: {{containers: [{{name: c, {container}}}]}}")
    };
    let (team, session) = ("labels: {team: red}", format!("{gpu}, command: [sleep, infinity]"));
    let object = |kind: &str, spec: String| {
        format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: b, {team}}}, spec: {{{spec}}}}}")
    };
    let lone = |labels, container: &str| {
        format!("{{apiVersion: v1, kind: Pod, {}}}", pod(labels, container))
    };
    for (text, expected) in [
        (lone("", gpu), "Pod/a no_team"),
        (lone("namespace: default", "resources: {claims: [{name: x}]}"), "Pod/a no_team"),
        (lone("namespace: default, namespace: vision", gpu), ""),
        ("---\n# Source: chart/templates/job.yaml\n".into(), ""),
        (object("MPIJob", format!("Worker: {{template: {{{}}}}}", pod(team, &session))), ""),
        (lone("", "stdin: true, tty: true"), ""),
        (lone(team, &format!("{gpu}, stdin: true, tty: true")), "Pod/a no_time_limit"),
        (lone("", "env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]"), "Pod/a unrequested_gpu"),
        (lone("", "env: [{name: NVIDIA_VISIBLE_DEVICES, value: none}]"), ""),
        (
            object("Deployment", format!("template: {{{}}}", pod("", &session))),
            "Deployment/b no_time_limit, Deployment/b no_team",
        ),
        (
            object(
                "CronJob",
                format!(
                    "jobTemplate: {{spec: {{activeDeadlineSeconds: 9, template: {{{}}}}}}}",
                    pod(team, &session)
                ),
            ),
            "",
        ),
        (
            format!(
                "---\nkind: Service\n---\n# none\n---\n{{kind: List, items: [{}]}}",
                lone("", gpu)
            ),
            "Pod/a no_team",
        ),
    ] {
        assert_eq!(found(&text), expected, "{text}");
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    for (text, expected) in [
        ("#!/bin/sh\n#SBATCH -J 'a", "line 2"),
        ("kind: Pod\na: [", "line 2"),
        ("hello", "neither"),
        ("#\0!\0", "UTF-8"),
    ] {
        let error = jobs(text).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_smaller_fit_is_named_only_if_every_recent_run_had_one() {
    let recalled = |request: &str, runs: &[(&str, &str)]| {
        let run = |&(kind, profile): &(&str, &str)| PastRun {
            id: "7".into(),
            amounts: Amounts { peak_memory_bytes: Some(4e9), ..Amounts::default() },
            findings: vec![(kind.into(), Some(profile.into()))],
        };
        let mut job = jobs(&format!("#SBATCH -Alab {request}")).unwrap().remove(0);
        job.recall(&Vec::from_iter(runs.iter().map(run)));
        assert!(job.remarks[0].text.contains("peaked at 3.7 GiB"));
        job.remarks.into_iter().filter_map(|own| own.fix).collect::<String>()
    };
    let [small, large, oom, fine] =
        [("oversized", "1g.5gb"), ("oversized", "2g.10gb"), (LIKELY_OOM, ""), ("", "")];
    assert!(recalled("-G1", &[fine, large, small, small, small, small]).contains("gpu:2g.10gb:1"));
    assert!(recalled("-G1", &[small, oom]).contains("smaller batches"));
    assert_eq!(
        [
            recalled("-G1", &[small, fine]),
            recalled("-G1", &[oom, small]),
            recalled("--gres=gpu:1g.5gb:1", &[small])
        ],
        [""; 3]
    );
}

const GOOD: [&str; 4] = [
    "#SBATCH --exclusive -N 2-4 --gres=gpu:a:2,gpu:b:1 -t 1-0:30\n#SBATCH hetjob\n#SBATCH -G 3\nsrun --pty bash",
    "#SBATCH --exclusive -n 8 --gpus-per-task=2 --ntasks-per-node=2 --gpus-per-socket=1 --sockets-per-node=2\nexport NVIDIA_VISIBLE_DEVICES=all",
    "kind: Pod\nmetadata: &m {name: a, labels: {team: t}}\nspec:\n  containers:\n  - {name: c, tty: true, env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}], resources: {limits: {nvidia.com/gpu: 1}}}\n---\nkind: Pod\n",
    r#"{"kind": "List", "items": [{"kind": "Job", "spec": {"template": {"spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "2"}}}]}}}}]}"#,
];

proptest! {
    #[test]
    fn fuzz_a_script_or_a_manifest_is_judged_or_refused_with_a_reason(text in prop_oneof![damaged_text(GOOD), r##"(#SBATCH |srun |salloc |hetjob|-[GNnt]|--(gres|gpus|exclusive|ntasks-per-gpu|é)|gpu|[ =:,'"\\\n#$é-]|[0-9]{1,11})*"##]) {
        for outcome in [jobs(&format!("#!/bin/sh\n{text}")), jobs(&text)] {
            prop_assert!(outcome.map_or_else(|reason| !reason.is_empty(), |jobs| jobs.iter().flat_map(|job| &job.remarks).all(|own| !own.text.is_empty())));
        }
    }
}
