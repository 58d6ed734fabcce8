use super::*;

fn log(bus: &str) -> Origin {
    Origin::GpuLog(PciAddress::parse(&format!("0000:{bus}:00")).unwrap())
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
    let mut info = GpuInfo::default();
    (info.index, info.uuid, info.pci_bus_id) = (2, "2".into(), Some("00000000:2A:00.0".into()));
    rig.engine.apply(Input::GpuFound(info));
    let snapshot = rig.run(1.0);
    assert_eq!((counts(&snapshot.gpus[2].xids), snapshot.unlisted_gpus.len()), (vec![(79, 1)], 0));
}

#[test]
fn only_a_fault_of_the_gpu_asks_for_the_slow_signals() {
    let mut rig = Rig::new();
    assert_eq!(rig.xid(event(), 45, 11_000).engine.take_rechecks(), [""; 0]);
    assert_eq!(rig.xid(log("1a"), 63, 1).engine.take_rechecks(), ["1"]);
}
