//! PCIe, NVLink and the fabric.

use Signal::*;
use gpuwarden_model::pci::PciGpu;

use super::*;

fn busy_at_width(lanes: f64) -> Rig {
    let mut rig = Rig::new();
    rig.set(0, PcieWidth, lanes).set(0, PcieMaxWidth, 16.0).set(0, PcieMaxGeneration, 5.0);
    rig.set(0, PcieReplays, 9e3).set(0, Utilization, 1.0);
    rig
}

fn slot(lanes: u32) -> Input<'static> {
    let gpu = PciGpu { is_passed_through: false, slot_width: Some(lanes) };
    Input::PciGpus([(address(0), gpu)].into())
}

/// Takes one sample of each GPU, which has that model and that many links up.
fn degraded_among(gpus: &[(&str, f64)]) -> Vec<u32> {
    let mut engine = Engine::new(Config::default());
    for (index, &(model, links_up)) in (0..).zip(gpus) {
        let key = index.to_string();
        let mut info = board(index, &key);
        info.model = Some(model.into());
        engine.apply(Input::GpuFound(info));
        let mut sample = sample_at(Duration::ZERO);
        sample.readings.set(Utilization, Ok(0.0));
        sample.readings.set(NvlinksUp, Ok(links_up));
        engine.apply(Input::Sample {
            key: &GpuKey::board(&key),
            role: DriverRole::Main,
            sample: &sample,
        });
    }
    let gpus = engine.step(TICK).gpus.into_iter();
    gpus.filter(|gpu| !gpu.anomalies.is_empty()).map(|gpu| gpu.info.index).collect()
}

#[test]
fn a_link_that_has_always_been_narrow_is_degraded_only_in_a_wider_slot() {
    assert_eq!(busy_at_width(8.0).raised_after(60.0), NONE);
    assert_eq!(busy_at_width(8.0).apply(slot(8)).raised_after(60.0), NONE);
    assert_eq!(busy_at_width(16.0).apply(slot(32)).raised_after(60.0), NONE);
    assert_eq!(busy_at_width(8.0).apply(slot(16)).raised_after(60.0), ["pcie_degraded"]);
}

#[test]
fn a_link_that_has_narrowed_is_degraded_under_load_also_after_a_reboot() {
    let mut rig = busy_at_width(16.0);
    rig.run(period(PcieWidth));
    rig.restart(60.0, "next").set(0, PcieWidth, 8.0);
    assert_eq!(rig.set(0, Utilization, 0.0).raised_after(60.0), NONE);
    assert_eq!(rig.set(0, Utilization, 1.0).raised_after(60.0), ["pcie_degraded"]);
    assert_eq!(rig.set(0, Utilization, 0.0).raised_after(120.0), ["pcie_degraded"]);
    assert_eq!(rig.set(0, PcieWidth, 16.0).raised_after(120.0), NONE);
}

#[test]
fn a_gpu_that_has_moved_to_a_narrower_slot_is_not_degraded() {
    let mut rig = busy_at_width(16.0);
    rig.run(period(PcieWidth));
    rig.restart_before_discovery(60.0, "next").list(&["1", "0"]);
    assert_eq!(rig.set(0, PcieWidth, 8.0).raised_after(60.0), NONE);
}

#[test]
fn link_errors_are_judged_by_their_rate_however_seldom_they_are_read() {
    for (signal, below, above, expected) in [
        (PcieReplays, 0.4, 0.8, "pcie_degraded"),
        (NvlinkDataErrors, 80.0, 150.0, "nvlink_degraded"),
        (NvlinkRecoveries, 0.0, 0.1, "nvlink_degraded"),
    ] {
        for (per_second, expected) in [(below, &[][..]), (above, &[expected])] {
            for every in [10.0, 60.0, 300.0] {
                let mut rig = busy_at_width(16.0);
                rig.readings[0].remove(&signal);
                let mut raised = Vec::new();
                for _ in 0..(600.0 / every) as u32 {
                    rig.run(every);
                    let mut sample = sample_at(rig.now);
                    sample.readings.set(signal, Ok(per_second * rig.now.as_secs_f64()));
                    rig.apply(Input::Sample {
                        key: &GpuKey::board("0"),
                        role: DriverRole::Main,
                        sample: &sample,
                    });
                    raised = rig.raised_after(0.0);
                }
                assert_eq!(raised, expected, "{signal:?} at {per_second} every {every}");
            }
        }
    }
}

#[test]
fn an_nvlink_that_goes_down_is_a_warning_until_it_is_back() {
    let mut rig = Rig::new();
    assert_eq!(rig.set(0, NvlinksUp, 18.0).raised_after(period(NvlinksUp)), NONE);
    assert_eq!(rig.set(0, NvlinksUp, 17.0).raised_after(period(NvlinksUp)), ["nvlink_degraded"]);
    assert_eq!(rig.set(0, NvlinksUp, 18.0).raised_after(period(NvlinksUp) + 31.0), NONE);
}

#[test]
fn a_gpu_with_fewer_nvlinks_up_than_most_of_its_model_is_degraded() {
    let mut gpus = [("H100", 18.0); 8];
    gpus[3].1 = 0.0;
    assert_eq!(degraded_among(&gpus), [3]);

    let one_bridged_pair = [("A100", 12.0), ("A100", 12.0), ("A100", 0.0), ("A100", 0.0)];
    assert_eq!(degraded_among(&one_bridged_pair), [0; 0]);
    assert_eq!(degraded_among(&[("H100", 18.0), ("H100", 18.0), ("A100", 12.0)]), [0; 0]);
}

#[test]
fn a_gpu_in_mig_mode_needs_no_nvlinks() {
    let mut rig = Rig::new();
    rig.set(0, NvlinksUp, 18.0).set(1, NvlinksUp, 18.0).run(period(NvlinksUp));
    rig.divide(&[(1, "MIG-a")]).set(0, NvlinksUp, 0.0);
    assert_eq!(rig.raised_after(2.0 * period(NvlinksUp)), NONE);
}

#[test]
fn a_fabric_that_is_not_joined_within_the_grace_is_critical() {
    let mut rig = Rig::new();
    assert_eq!(rig.set(0, FabricReady, 0.0).raised_after(290.0), NONE);
    assert_eq!(rig.set(0, FabricReady, 1.0).raised_after(100.0), NONE);
    assert_eq!(rig.set(0, FabricReady, 0.0).raised_after(299.0), NONE);
    assert_eq!(rig.raised_after(period(FabricReady) + 2.0), ["fabric_unhealthy!"]);

    rig.restart(5.0, "boot").run(period(FabricReady));
    assert_eq!(rig.uncordon(false).unwrap(), "GPU 0 fabric_unhealthy");
}

#[test]
fn an_unhealthy_fabric_turns_critical_and_one_with_less_bandwidth_does_not() {
    let mut rig = Rig::new();
    rig.set(0, FabricHealth, 2.0).set(1, FabricHealth, 3.0);
    assert_eq!(rig.raised_after(100.0), ["fabric_unhealthy"; 2]);
    assert_eq!(rig.raised_after(300.0), ["fabric_unhealthy!", "fabric_unhealthy"]);
}
