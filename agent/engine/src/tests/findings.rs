//! Each kind of finding, and the jobs that look like it and are fine.

use Signal::*;

use super::*;

const GIB: f64 = (1 << 30) as f64;

impl Rig {
    /// Job a1 holds these GPUs, with a process and that much memory on each. Findings take 40 s.
    fn training(gpus: &[usize], utilization: f64, gib: f64) -> Self {
        let mut rig = Self::new();
        let mig_profiles = gpuwarden_sampler::SIMULATED_MIG_PROFILES;
        rig.apply(Input::GpuFound(GpuInfo { mig_profiles, ..board(0, "0") }));
        rig.configure("findings.after = '40s'").allocate(&[("a1", gpus)]);
        for &gpu in gpus {
            rig.jobs[gpu] = vec!["a1"];
            rig.set(gpu, Utilization, utilization).set(gpu, MemoryUsed, gib * GIB).set(
                gpu,
                MemoryTotal,
                80.0 * GIB,
            );
        }
        rig
    }

    fn kinds_after(&mut self, seconds: f64) -> Vec<String> {
        job(&self.run(seconds), "a1").findings.iter().map(|finding| finding.kind.clone()).collect()
    }

    #[track_caller]
    fn text_after(&mut self, seconds: f64) -> String {
        let snapshot = self.run(seconds);
        let [finding] = &job(&snapshot, "a1").findings[..] else {
            panic!("{:?}", snapshot.jobs[0].findings)
        };
        assert!(finding.gpu_hours > 0.0);
        format!("{}: {}: {}", finding.kind, finding.evidence, finding.fix)
    }

    fn kinds_in_ledger(&mut self) -> Vec<String> {
        let LedgerUpdate { closed, open, .. } = self.engine.take_ledger_update();
        let last = closed.into_iter().chain(open).rfind(|row| row.job_id.as_deref() == Some("a1"));
        last.unwrap().findings.iter().map(|finding| finding.kind.clone()).collect()
    }

    fn alternate(&mut self, work: f64, wait: f64) -> &mut Self {
        for _ in 0..(60.0 / (work + wait)) as u32 {
            self.set(0, Utilization, 0.0).run(wait);
            self.set(0, Utilization, 1.0).run(work);
        }
        self
    }
}

#[test]
fn a_job_that_uses_its_gpus_well_has_none() {
    assert_eq!(Rig::training(&[0, 1], 0.9, 60.0).kinds_after(100.0), NONE);
}

#[test]
fn a_young_job_has_none() {
    assert_eq!(Rig::training(&[0], 0.1, 5.0).kinds_after(38.0), NONE);
}

#[test]
fn a_job_with_a_gpu_that_cannot_be_read_has_none() {
    let mut rig = Rig::training(&[0, 1], 0.9, 60.0);
    rig.hung[1] = true;
    assert_eq!(rig.kinds_after(100.0), NONE);
}

#[test]
fn a_job_whose_processes_cannot_be_listed_has_none() {
    let mut rig = Rig::training(&[0], 0.0, 0.0);
    assert_eq!(rig.fail(0, ComputeProcesses, Unknown::Denied).kinds_after(50.0), NONE);
}

#[test]
fn a_job_with_no_process_is_named_but_not_one_that_had_one_before_a_restart() {
    let mut rig = Rig::training(&[0, 1], 0.0, 0.0);
    rig.jobs = Default::default();
    assert!(rig.text_after(45.0).starts_with("no_gpu_use: held 2 GPUs, and started no process"));
    rig.jobs[0] = vec!["a1"];
    assert_eq!(rig.kinds_after(5.0), NONE);
    rig.jobs = Default::default();
    assert_eq!(rig.restart(1.0, "boot").allocate(&[("a1", &[0, 1])]).kinds_after(50.0), NONE);
    assert_eq!(rig.kinds_in_ledger(), NONE);
}

#[test]
fn a_job_that_leaves_a_gpu_is_told_what_to_ask_for() {
    let mut rig = Rig::training(&[0, 1], 0.9, 60.0);
    let text = rig.set(1, Utilization, 0.0).text_after(45.0);
    assert_eq!(text, "unused_gpus: held 2 GPUs, used 1: ask for --gres=gpu:1");
    rig.set(1, Utilization, 0.9).run(100.0);
    assert_eq!(rig.kinds_in_ledger(), NONE);
    assert_eq!(rig.set(1, Utilization, 0.0).kinds_after(50.0), NONE);
}

#[test]
fn an_idle_job_is_stuck_or_abandoned_unless_it_is_a_service() {
    for (interactive, kind, expected) in [
        (false, None, &["stuck"][..]),
        (true, None, &["abandoned"]),
        (false, Some("Deployment"), &[]),
    ] {
        let mut rig = Rig::training(&[0], 0.9, 60.0);
        rig.details.interactive = Some(interactive);
        rig.details.workload_kind = kind.map(String::from);
        rig.allocate(&[("a1", &[0])]).run(25.0);
        assert_eq!(rig.set(0, Utilization, 0.0).kinds_after(55.0), NONE);
        assert_eq!(rig.kinds_after(100.0), expected);
    }
}

#[test]
fn a_hung_collective_is_stuck() {
    let mut rig = Rig::training(&[0], 1.0, 60.0);
    rig.configure("findings.after = '40s'\nhealth.stalled_after = '45s'");
    rig.set(0, MemoryUtilization, 0.0).set(0, PowerLimit, 700.0);
    assert!(rig.text_after(65.0).contains("hung collective"));
}

#[test]
fn low_use_is_oversized_or_underused_by_the_peak_and_advice_that_no_longer_holds_goes() {
    let mut rig = Rig::training(&[0], 0.1, 5.0);
    assert_eq!(
        rig.text_after(45.0),
        "oversized: averages 10% utilization, and peaks at 5.0 GiB of 80.0 GiB: it fits a 1g.10gb MIG instance: ask for --gres=gpu:1g.10gb:1"
    );
    rig.set(0, MemoryUsed, 50.0 * GIB).run(1.0);
    assert_eq!(rig.set(0, MemoryUsed, 5.0 * GIB).kinds_after(5.0), ["underused"]);
    assert_eq!(rig.set(0, Utilization, 1.0).kinds_after(30.0), NONE);
    assert_eq!(rig.kinds_in_ledger(), NONE);
}

#[test]
fn waits_within_a_second_make_a_job_input_bound() {
    let mut rig = Rig::training(&[0], 1.0, 60.0);
    // The profiling counter is never at zero.
    let text = rig.set(0, GraphicsActive, 0.5).alternate(0.5, 0.5).text_after(0.0);
    assert!(text.starts_with("input_bound: works in a burst every 1.0s, and waits 50%"), "{text}");
}

#[test]
fn short_waits_do_not_make_a_job_input_bound() {
    assert_eq!(Rig::training(&[0], 1.0, 60.0).alternate(0.8, 0.2).kinds_after(0.0), NONE);
}

#[test]
fn a_service_is_never_input_bound() {
    let mut rig = Rig::training(&[0], 1.0, 60.0);
    rig.details.workload_kind = Some("Deployment".into());
    assert_eq!(rig.allocate(&[("a1", &[0])]).alternate(0.5, 0.5).kinds_after(0.0), NONE);
}

#[test]
fn the_slow_gpu_is_named_by_its_clock_its_throttling_or_its_work() {
    for (signal, usual, slow, expected) in [
        (SmClock, 1.98e9, 1.2e9, "GPU 1 works at 1200 MHz, and the others at 1980 MHz"),
        (ThrottleReasons, 4.0, 32.0, "GPU 1 is throttled 100% of the time"),
        (Utilization, 0.9, 0.5, "GPU 1 averages 50% utilization"),
    ] {
        let text = Rig::training(&[0, 1], 0.9, 60.0)
            .set(0, signal, usual)
            .set(1, signal, slow)
            .text_after(45.0);
        assert!(text.starts_with(&format!("imbalanced: {expected}")), "{text}");
    }
}

#[test]
fn a_process_that_goes_just_after_filling_its_gpu_is_a_likely_oom_also_as_the_job_ends() {
    for (full_for, ends, expected) in
        [(3.0, false, &["likely_oom"][..]), (3.0, true, &["likely_oom"]), (30.0, true, &[])]
    {
        let mut rig = Rig::training(&[0], 0.9, 60.0);
        rig.run(45.0);
        let snapshot = rig.set(0, MemoryUsed, 79.0 * GIB).run(full_for);
        assert_eq!(job(&snapshot, "a1").totals.near_oom_events, 1);
        rig.jobs = Default::default();
        if ends {
            rig.allocate(&[]);
        }
        rig.run(3.0);
        assert_eq!(rig.kinds_in_ledger(), expected);
    }
}

#[test]
fn no_mig_profile_is_suggested_on_a_gpu_that_offers_none() {
    let mut rig = Rig::training(&[0], 0.1, 5.0);
    rig.apply(Input::GpuFound(GpuInfo { mig_profiles: &[], ..board(0, "0") }));
    assert!(rig.text_after(45.0).contains("ask for a smaller or a shared GPU"));
}
