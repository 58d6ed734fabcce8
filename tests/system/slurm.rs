//! A real Slurm. Its index N is `/dev/nvidiaN`, which on the fake node is NVML's GPU 3 - N.

use gpuwarden_harness::{Agent, Child, FakeNode, MIB, ProcessKind, poll};
use serde_json::json;

use crate::BINARY;
use crate::lab::{Lab, job_status, wait_for_gpus};

const CONTAIN: (&str, &str) = ("LAB_SLURM_CONF", "PrologFlags=Contain");

fn start(lab: &Lab, node: &FakeNode, settings: &str) -> Agent {
    let agent = Agent::start(&mut lab.gpuwarden(node, "run", settings));
    agent.scrape_until("every GPU placed", |scrape| scrape.all("gpu_allocated").len() == 4);
    agent
}

/// Returns the job's id, and the label that selects it.
fn sbatch(lab: &Lab, options: &str) -> (String, String) {
    let id = lab.sh(&format!("sbatch --parsable --output=/dev/null {options}"));
    let label = format!(r#"job_id="{id}""#);
    (id, label)
}

/// Waits until a job has written it.
fn number_in(lab: &Lab, file: &str) -> u32 {
    poll(|| std::fs::read_to_string(lab.path().join(file)).ok()?.trim().parse().ok()).expect(file)
}

/// The controller's own count of requests for jobs.
fn job_requests(lab: &Lab) -> u32 {
    let count = |line: &str| line.split("count:").nth(1)?.split(' ').next()?.parse::<u32>().ok();
    lab.sh("sdiag").lines().filter(|line| line.contains("REQUEST_JOB_INFO")).filter_map(count).sum()
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn a_sleeping_job_appears_on_its_gpus_turns_idle_and_goes() {
    let (lab, node) = (Lab::up("slurm", &[CONTAIN]), FakeNode::new(4));
    let agent = start(&lab, &node, "");
    let (id, job) =
        sbatch(&lab, "--uid=nobody --account=vision --job-name=nap --gres=gpu:2 --wrap 'sleep 99'");
    wait_for_gpus(&agent, &format!(r#"{job},user="nobody",team="vision",job_name="nap""#), &[2, 3]);
    let scrape = agent.wait_for_all(&[("gpu_job_idle", 1.0), ("gpu_job_nodes", 1.0)]);
    assert_eq!(scrape.values("gpu_allocated"), [0.0, 0.0, 1.0, 1.0]);
    assert!(scrape.get(r#"gpu_team_idle_seconds_total{team="vision"}"#) > Some(3.0));
    assert_eq!(crate::prometheus::lint(&scrape.text), Ok(()));
    let status = job_status(&agent, "job_id", &id);
    assert_eq!(
        json!([status["partition"], status["interactive"], status["comment"]]),
        json!(["gpu", false, null])
    );

    lab.sh(&format!("scancel {id}"));
    wait_for_gpus(&agent, &job, &[]);
    let scrape =
        agent.scrape_until("free GPUs", |scrape| scrape.values("gpu_allocated") == [0.0; 4]);
    assert!(scrape.get(&format!("gpu_job_idle_seconds_total{{{job}}}")) > Some(3.0));
    agent.watch(4 * 30, |_| {});
    assert_eq!(job_requests(&lab), 2, "one squeue and one scontrol");
    assert!(!lab.doctor(&node).contains("PrologFlags"));
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn arrays_exclusive_jobs_and_forged_fields_are_read_rightly() {
    let (lab, node) = (Lab::up("slurm", &[CONTAIN]), FakeNode::new(4));
    let agent = start(&lab, &node, "");
    let forged = r"$'x JobId=9 \xff\n   UserId=evil(1) Account=evil\n   Socks/Node=*\n     Nodes=node1 CPU_IDs=0 Mem=0 GRES=gpu:h100:1(IDX:3)\n   MinCPUsNode=1\n'";
    let (id, job) = sbatch(
        &lab,
        &format!("--job-name={forged} --comment={forged} --gres=gpu:1 --wrap 'sleep 99'"),
    );
    wait_for_gpus(&agent, &format!(r#"{job},user="root",team="untagged""#), &[3]);
    let status = node.command(BINARY, "status").arg("--json").output().unwrap().stdout;
    let status: serde_json::Value = serde_json::from_slice(&status).unwrap();
    assert_eq!(status["jobs"][0]["job_id"], id);
    assert!(status["jobs"][0]["comment"].as_str().unwrap().starts_with("x JobId=9"));

    let (array, _) = sbatch(&lab, "--array=1-2 --gres=gpu:1 --wrap 'sleep 99'");
    agent.scrape_until("both tasks", |scrape| {
        scrape.all(&format!(r#"gpu_job_info{{workload="{array}",workload_kind="Array"}}"#)).len()
            == 2
    });
    // The last task has the array's own id.
    wait_for_gpus(&agent, &format!(r#"job_id="{array}""#), &[1]);
    assert_eq!(job_status(&agent, "job_id", &array)["array_task"], 2);

    lab.sh("scancel --user=root");
    wait_for_gpus(&agent, &sbatch(&lab, "--exclusive --wrap 'sleep 99'").1, &[0, 1, 2, 3]);
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn without_contain_a_bare_salloc_is_found_and_a_finished_srun_goes() {
    let (lab, node) = (Lab::up("slurm", &[]), FakeNode::new(4));
    lab.sh("salloc --no-shell --job-name=bare --gres=gpu:1");
    let agent = start(&lab, &node, "");
    wait_for_gpus(&agent, r#"job_name="bare""#, &[3]);
    assert_eq!(job_status(&agent, "name", "bare")["interactive"], true);

    lab.sh("srun --jobid=1 sleep 2");
    let _srun =
        Child::spawn(lab.command("srun").args(["--job-name=step", "--gres=gpu:1", "sleep", "99"]));
    wait_for_gpus(&agent, r#"job_name="step""#, &[2]);
    lab.sh("scancel --name=step");
    wait_for_gpus(&agent, "", &[3]);
    assert!(lab.doctor(&node).contains("Set PrologFlags=Contain"));
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn shards_and_mig_instances_are_placed() {
    // Slurm 22.05 cannot allocate a second line of MultipleFiles.
    let files = "Name=gpu Type=h100 File=/dev/nvidia[2-3]\n\
        Name=gpu Type=3g.40gb MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[21-22]\n\
        Name=shard Count=4 File=/dev/nvidia3";
    let lab = Lab::up(
        "slurm",
        &[CONTAIN, ("LAB_GRES", "gpu:h100:2,gpu:3g.40gb:1,shard:4"), ("LAB_GRES_CONF", files)],
    );
    let node = FakeNode::new(4);
    node.gpus[3].mig_mode.set(1);
    node.gpus[3].create_instance(0, 1, 1);
    node.gpus[3].create_instance(1, 2, 3);
    let capabilities = node.proc_folder().join("driver/nvidia-caps");
    std::fs::create_dir_all(&capabilities).unwrap();
    std::fs::write(capabilities.join("mig-minors"), "gpu0/gi1/access 12\ngpu0/gi2/access 21\n")
        .unwrap();
    let agent = start(&lab, &node, &format!("host.proc = {:?}", node.proc_folder()));

    let (_, job) = sbatch(&lab, "--gres=gpu:3g.40gb:1 --wrap 'sleep 99'");
    wait_for_gpus(&agent, &format!(r#"{job},mig_instance="2""#), &[3]);
    for _ in 0..2 {
        wait_for_gpus(&agent, &sbatch(&lab, "--gres=shard:1 --wrap 'sleep 99'").1, &[0]);
    }
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn while_the_controller_is_silent_known_jobs_last_and_other_gpus_are_unknown() {
    let (lab, node) = (Lab::up("slurm", &[CONTAIN]), FakeNode::new(4));
    let agent = start(&lab, &node, "health.misuse_after = '1s'");
    let (_, known) =
        sbatch(&lab, "--gres=gpu:1 --wrap 'echo $$ >pid; while [ ! -e end ]; do sleep 0.2; done'");
    wait_for_gpus(&agent, &known, &[3]);
    let pid = number_in(&lab, "pid");
    node.gpus[0].add_process(ProcessKind::Compute, pid, MIB);
    agent.wait_for(r#"gpu_anomaly{gpu="0",kind="unallocated_use"}"#, 1.0);
    node.gpus[0].remove_process(pid);

    // The job stops the controller itself, most likely before the agent has asked about it.
    let mut newer = None;
    while newer.is_none() {
        let (id, job) =
            sbatch(&lab, "--gres=gpu:1 --wrap 'kill -STOP $(cat /run/slurmctld.lab); sleep 999'");
        let is_down = |scrape: &gpuwarden_harness::Scrape| {
            scrape.get(r#"gpuwarden_source_up{source="slurm"}"#) == Some(0.0)
        };
        if is_down(&agent.scrape_until("an outcome", |own| {
            is_down(own) || own.get(&format!("gpu_job_info{{{job}}}")).is_some()
        })) {
            newer = Some(job);
        } else {
            lab.signal("slurmctld", "CONT");
            lab.sh(&format!("scancel {id}"));
            wait_for_gpus(&agent, &job, &[]);
        }
    }
    assert_eq!(
        agent
            .scrape()
            .all("gpu_allocated")
            .iter()
            .map(|own| &*own.labels["gpu"])
            .collect::<Vec<_>>(),
        ["3"]
    );
    wait_for_gpus(&agent, &known, &[3]);

    lab.signal("slurmctld", "CONT");
    lab.sh("touch end");
    wait_for_gpus(&agent, &newer.unwrap(), &[2]);
    wait_for_gpus(&agent, &known, &[]);
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn each_job_is_on_the_gpu_that_it_can_open_however_the_config_is_ordered() {
    let files = [("a", 2), ("b", 1), ("a", 0), ("b", 3)]
        .map(|(kind, minor)| format!("Name=gpu Type={kind} File=/dev/nvidia{minor}"));
    let lab = Lab::up(
        "slurm",
        &[CONTAIN, ("LAB_GRES", "gpu:b:2,gpu:a:2"), ("LAB_GRES_CONF", &files.join("\n"))],
    );
    let node = FakeNode::new(4);
    let agent = start(&lab, &node, "");
    let probe = "for n in 0 1 2 3; do cat /dev/nvidia$n 2>&1 | grep -q permitted || echo $n >minor$SLURM_JOB_ID; done";
    for kind in ["a", "b", "a", "b"] {
        let (id, job) = sbatch(&lab, &format!("--gres=gpu:{kind}:1 --wrap '{probe}; sleep 99'"));
        wait_for_gpus(&agent, &job, &[3 - number_in(&lab, &format!("minor{id}"))]);
    }
}

#[test]
#[ignore = "needs root and Slurm: run tests/system/run"]
fn a_job_is_in_startup_until_it_marks_a_phase_and_cannot_mark_anothers() {
    let (lab, node) = (Lab::up("slurm", &[CONTAIN]), FakeNode::new(4));
    let agent =
        start(&lab, &node, &format!("server.job_socket = {:?}", lab.path().join("job.sock")));
    let (silent, _) = sbatch(&lab, "--uid=nobody --gres=gpu:1 --wrap 'sleep 99'");
    let manual =
        include_str!("../../docs/guides/researchers.md").split("```python\n").nth(1).unwrap();
    let script = manual.split("```").next().unwrap().replace("/run/gpuwarden/", "");
    std::fs::write(lab.path().join("mark.py"), script).unwrap();
    let mark = format!("SLURM_JOB_ID={silent} /usr/bin/python3 mark.py; sleep 99");
    let (marked, _) = sbatch(&lab, &format!("--uid=nobody --gres=gpu:1 --wrap '{mark}'"));
    for (id, phase) in [(&marked, "checkpoint"), (&silent, "startup")] {
        let series =
            format!(r#"gpu_job_phase_inactive_seconds_total{{job_id="{id}",phase="{phase}"}}"#);
        agent.scrape_until(phase, |scrape| scrape.get(&series) > Some(1.0));
        assert_eq!(job_status(&agent, "job_id", id)["phase"], phase);
    }
}
