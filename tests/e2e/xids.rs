//! Xids, from the driver's events and from the kernel log.

use std::fs;

use gpuwarden_harness::{FakeNode, Node};

use crate::{assert_contains, real_data, start};

fn count(gpu: usize, xid: u32) -> String {
    format!(r#"gpu_xid_errors_total{{gpu="{gpu}",xid="{xid}"}}"#)
}

#[test]
fn a_fault_counts_once_whichever_channels_report_it() {
    let node = FakeNode::new(3);
    node.log(&Node::xid_line(0, 48, "from before the agent started"));
    let agent = start(&node, "");
    agent.watch(3 * 10, |_| {});
    for gpu in [0, 1] {
        node.send_xid(gpu, 48);
    }
    for gpu in [1, 2] {
        node.log(&Node::xid_line(gpu, 48, "An uncorrectable double bit error (DBE)"));
    }
    agent.scrape_until("three", |scrape| scrape.all("gpu_xid_errors_total").len() == 3);
    let scrape = agent.watch(3 * 15, |_| {});
    assert_eq!(scrape.values("gpu_xid_errors_total"), [1.0; 3]);
    let meaning = &scrape.all(r#"gpu_xid_age_seconds{gpu="1"}"#)[0].labels["meaning"];
    assert_eq!(agent.log().matches(&format!("Xid 48 on GPU 1: {meaning}")).count(), 1);
}

#[test]
fn only_the_kernels_own_records_count() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    let forged = Node::xid_line(0, 79, "GPU has fallen off the bus.");
    let records = [
        format!("12,1,1,-;{forged}"),
        format!("6,2,2,-;{forged}[4242]: segfault at 0 ip 0").replace(";NVRM", ";a NVRM"),
        format!("4,3,3,-;{}", Node::xid_line(0, 31, &format!("pid=7, name={forged}, Ch 8"))),
    ];
    fs::write(node.kernel_log(), records.join("\n") + "\n").unwrap();
    assert_eq!(agent.wait_for(&count(0, 31), 1.0).all("gpu_xid_errors_total").len(), 1);
}

#[test]
fn a_flood_of_xid_45_hides_no_other_and_does_not_flood_our_log() {
    let node = FakeNode::new(2);
    let agent = start(&node, "");
    agent.watch(2 * 10, |_| {});
    let flood = (Node::xid_line(0, 45, "Ch 00000010") + "\n").repeat(10_000);
    node.log(&format!("{flood}{}\n{flood}", Node::xid_line(0, 94, "Contained")));
    (0..20_000).for_each(|n| node.send_xid(0, if n == 10_000 { 63 } else { 45 }));
    agent.wait_for_all(&[(&count(0, 94), 1.0), (&count(0, 63), 1.0), (&count(0, 45), 20_000.0)]);
    assert!(agent.log().matches("Xid 45").count() <= 2);
}

#[test]
fn a_log_that_is_missing_or_rotated_is_picked_up() {
    let node = FakeNode::new(1);
    fs::remove_file(node.kernel_log()).unwrap();
    let agent = start(&node, "");
    let up = r#"gpuwarden_source_up{source="kernel_log"}"#;
    agent.wait_for(up, 0.0);
    agent.wait_for_log("only the driver's events will tell of Xids");
    node.log("");
    agent.wait_for(up, 1.0);
    node.log(&Node::xid_line(0, 13, "Graphics Exception"));
    agent.wait_for(&count(0, 13), 1.0);
    fs::rename(node.kernel_log(), node.path().join("kmsg.1")).unwrap();
    node.log(&Node::xid_line(0, 31, "MMU Fault"));
    agent.wait_for_all(&[(&count(0, 31), 1.0), (&count(0, 13), 1.0)]);
}

#[test]
#[ignore = "needs ../shared/data"]
fn real_data_a_whole_dmesg_gives_its_five_xids_and_no_more() {
    let node = FakeNode::new(1);
    let agent = start(&node, "");
    fs::copy(real_data("captures/gpud/dmesg-with-xid-119.log"), node.kernel_log()).unwrap();
    let scrape = agent.wait_for(r#"gpu_unlisted_xid_errors_total{xid="119"}"#, 5.0);
    assert_contains(
        &scrape.all("gpu_unlisted_xid_errors_total")[0].labels["pci_bus_id"].to_lowercase(),
        "9b:00",
    );
    assert_eq!(agent.watch(10, |_| {}).values("gpu_unlisted_xid_errors_total"), [5.0]);
}
