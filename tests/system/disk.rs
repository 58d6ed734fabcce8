//! A state folder on a disk that fills up.

use std::fs;

use gpuwarden_harness::{Agent, FakeNode, Signal, wait_until};
use nix::sched::{CloneFlags, unshare};

use crate::enforcing::{CORDONED, INCIDENT, fail, is_open_in_store};
use crate::lab::Lab;

const STORE_UP: &str = r#"gpuwarden_source_up{source="store"}"#;

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn a_full_disk_stops_neither_the_agent_nor_a_cordon_and_nothing_is_lost_once_there_is_room() {
    let (lab, node) = (Lab::api_server(1), FakeNode::new(1));
    let (state, ballast) = (node.state_folder(), node.state_folder().join("ballast"));
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    lab.sh(&format!(
        "mount --make-rprivate /; mkdir {0}; mount -t tmpfs -o size=1m tmpfs {0}",
        state.display()
    ));
    let fill = || assert!(fs::write(&ballast, vec![1; 2 << 20]).is_err());
    let start = || Agent::start(&mut lab.enforcer(&node, "n0", ""));

    fill();
    let mut agent = start();
    agent.wait_for(STORE_UP, 0.0);
    fail(&node);
    agent.wait_for(CORDONED, 1.0);
    assert_eq!(agent.log().matches("cannot write").count(), 1);
    fs::remove_file(&ballast).unwrap();
    agent.wait_for(STORE_UP, 1.0);
    wait_until("the incident is stored", || is_open_in_store(&node));

    // What was stored is still read on a full disk.
    assert!(agent.stop(Signal::SIGTERM).success());
    fill();
    let agent = start();
    agent.scrape().assert(&[(&format!(r#"{INCIDENT}{{xid="95"}}"#), Some(1.0))]);
    drop(agent);
    lab.sh(&format!("umount {}", state.display()));
}
