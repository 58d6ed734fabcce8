//! How Xids are counted, and those that wait for a detail or come from before the first start.

use gpuwarden_model::pci::PciGpu;

use super::*;

fn log(bus: &str) -> XidOrigin {
    XidOrigin::GpuLog(PciAddress::parse(&format!("0000:{bus}:00")).unwrap())
}

fn counts(xids: &[XidCount]) -> Vec<(u32, u64)> {
    xids.iter().map(|xid| (xid.code, xid.count)).collect()
}

#[test]
fn a_fault_counts_once_whichever_channels_report_it_and_however_late() {
    let mut rig = Rig::new();
    rig.xid(log("0a"), 31, 1).xid(event(), 31, 1).xid(event(), 31, 1).xid(log("0a"), 31, 1);
    rig.xid(log("0a"), 119, 1).run(45.0);
    rig.xid(event(), 119, 1).xid(log("0a"), 79, 2).xid(event(), 79, 1);
    assert_eq!(counts(&rig.gpu_after(61.0).xids), [(31, 2), (79, 1), (119, 1)]);

    // Each channel misses one.
    rig.xid(event(), 31, 1).run(61.0);
    let snapshot = rig.xid(log("0a"), 31, 1).run(1.0);
    assert_eq!((counts(&snapshot.gpus[0].xids)[0], snapshot.gpus[1].xids.len()), ((31, 4), 0));
}

#[test]
fn an_xid_of_a_gpu_that_has_not_answered_is_kept_for_it() {
    let mut rig = Rig::new();
    assert_eq!(counts(&rig.xid(log("2a"), 79, 1).run(1.0).unlisted_gpus[0].xids), [(79, 1)]);
    rig.apply(Input::GpuFound(board(2, "2")));
    let snapshot = rig.run(1.0);
    assert_eq!((counts(&snapshot.gpus[2].xids), snapshot.unlisted_gpus.len()), (vec![(79, 1)], 0));
}

#[test]
fn only_a_fault_of_the_gpu_asks_for_the_slow_signals() {
    let mut rig = Rig::new();
    assert_eq!(rig.xid(event(), 45, 11_000).engine.take_rechecks(), [""; 0]);
    assert_eq!(rig.xid(log("1a"), 63, 1).engine.take_rechecks(), ["1"]);
}

fn nvlink_line(is_fatal: bool) -> Input<'static> {
    let report = XidReport { fatal: Some(is_fatal), ..log_line(0, 74, "NVLink: fatal error") };
    Input::Xid { at: Duration::ZERO, xid: classify(report) }
}

#[test]
fn xid_74_is_ignored_only_if_the_log_shows_harmless_bits_for_each_event() {
    assert_eq!(Rig::new().apply(nvlink_line(false)).xid(event(), 74, 1).raised_after(5.0), NONE);
    for (events, line_is_fatal, expected) in
        [(1, false, &[][..]), (1, true, &["xid:74!"]), (2, false, &["xid:74!"])]
    {
        let mut rig = Rig::new();
        assert_eq!(rig.xid(event(), 74, events).raised_after(1.0), NONE);
        assert_eq!(rig.apply(nvlink_line(line_is_fatal)).raised_after(5.0), expected);
    }
    assert_eq!(Rig::new().xid(event(), 74, 1).raised_after(3.0), ["xid:74!"]);
}

/// The GPU at that index had logged a critical Xid and two milder ones before the first start.
fn rig_with_earlier_xids(index: u32) -> Rig {
    let mut rig = Rig::new();
    let xids = [79, 63, 31].map(|code| classify(log_line(index, code, "a fault")));
    rig.apply(Input::EarlierXids(xids.into()));
    rig
}

#[test]
fn an_earlier_xid_of_a_healthy_gpu_stays_a_warning() {
    let mut healthy = rig_with_earlier_xids(0);
    assert_eq!(healthy.raised_after(60.0), ["xid:79"]);
    assert_eq!(counts(&healthy.gpu_after(0.0).xids), []);
    assert_eq!(healthy.fail_gpu(0, Unknown::Lost).raised_after(1.0), ["xid:79", "gpu_lost!"]);
}

#[test]
fn an_earlier_xid_is_critical_if_its_gpu_still_shows_a_fault() {
    assert_eq!(rig_with_earlier_xids(2).raised_after(1.0), ["xid:79!", "gpu_missing!"], "missing");
    let critical = "xid:79!".to_owned();
    assert!(
        rig_with_earlier_xids(1).list(&["0", ""]).raised_after(1.0).contains(&critical),
        "will not open"
    );
    assert!(
        rig_with_earlier_xids(0)
            .fail_gpu(0, Unknown::Error(999))
            .raised_after(1.0)
            .contains(&critical)
    );
    assert!(
        rig_with_earlier_xids(0)
            .set(0, Signal::RecoveryAction, 1.0)
            .raised_after(20.0)
            .contains(&critical)
    );
}

#[test]
fn an_earlier_xid_of_a_gpu_in_a_virtual_machine_is_a_warning() {
    let mut passed_through = rig_with_earlier_xids(2);
    let gpu = PciGpu { is_passed_through: true, slot_width: None };
    passed_through.apply(Input::PciGpus([(address(2), gpu)].into()));
    assert_eq!(passed_through.raised_after(60.0), ["xid:79"]);
}

#[test]
fn the_fault_of_a_gpu_that_has_not_answered_outlasts_a_restart_and_moves_to_its_uuid() {
    let mut rig = Rig::new();
    rig.xid(log("2a"), 79, 1).run(1.0);
    assert_eq!(rig.restart(1.0, "boot").run(1.0).unlisted_gpus[0].anomalies.len(), 1);
    let snapshot = rig.list(&["0", "1", "2"]).run(1.0);
    assert_eq!(snapshot.gpus[2].health(), Some(2));
    assert!(snapshot.unlisted_gpus.is_empty());
}
