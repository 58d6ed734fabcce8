//! What a `Type=notify` unit is told.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use gpuwarden_harness::{Agent, FakeNode, Signal};

use crate::BINARY;

fn next_notification(socket: &UnixDatagram) -> String {
    let mut buffer = [0; 64];
    let length = socket.recv(&mut buffer).unwrap();
    String::from_utf8_lossy(&buffer[..length]).trim().to_owned()
}

#[test]
fn a_hung_gpu_delays_neither_readiness_nor_the_watchdog() {
    let node = FakeNode::new(1);
    node.gpus[0].hung.set(1);
    let path = node.path().join("notify");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    let mut command = node.run(BINARY, "sampling.stale_after = '1s'");
    command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "3000000");
    let mut agent = Agent::spawn(&mut command);

    assert_eq!(next_notification(&socket), "READY=1");
    for _ in 0..5 {
        assert_eq!(next_notification(&socket), "WATCHDOG=1");
    }
    agent.scrape_until("the stuck call", |scrape| {
        !scrape.all("gpuwarden_stuck_call_seconds").is_empty()
    });

    agent.signal(Signal::SIGTERM);
    let mut notification = next_notification(&socket);
    while notification == "WATCHDOG=1" {
        notification = next_notification(&socket);
    }
    assert_eq!(notification, "STOPPING=1");
    assert!(agent.wait().success());
}
