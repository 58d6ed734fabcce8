//! One client's load, or one thing that hangs, harms nobody else.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use gpuwarden_harness::{Agent, FakeNode, MIB, ProcessKind, Signal, TestProcess, wait_until};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpMaxSeg;
use nix::sys::stat::Mode;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{BINARY, assert_contains, copy_binary_for_any_user, ordinary_uid, slurm_cgroup, start};

fn job_socket(node: &FakeNode) -> PathBuf {
    node.path().join("job.sock")
}

/// Starts an agent with a job socket, on a node where an ordinary user has job 7.
fn start_with_job_socket(node: &FakeNode) -> Agent {
    node.start_process(7, 1, ordinary_uid(), &slurm_cgroup(7));
    node.gpus[0].add_process(ProcessKind::Compute, 7, MIB);
    let agent = start(node, &format!("server.job_socket = {:?}", job_socket(node)));
    agent.wait_for(r#"gpu_job_info{job_id="7"}"#, 1.0);
    agent.check_during_samples(10, |_| {});
    agent
}

/// Runs that many reports at once as the owner of job 7, and checks that each shows the job.
fn assert_reports_at_once(binary: &Path, node: &FakeNode, count: usize) {
    let mut command = gpuwarden_harness::command(binary);
    command.uid(ordinary_uid()).args(["report", "--format=json", "--state-dir=/nonexistent"]);
    command.arg("--config").arg(node.path().join("config.toml"));

    let reports: Vec<_> = (0..count).map(|_| TestProcess::spawn(&mut command)).collect();
    for mut report in reports {
        assert!(report.wait().success(), "{}", report.stderr());
        let rows: serde_json::Value = serde_json::from_str(&report.stdout()).unwrap();
        assert_eq!(rows[0]["job_id"], "7");
    }
}

/// Opens a connection that sends nothing, half a request, or a request whose answer it ignores.
fn open_stalled_connection(socket: &Path, number: usize) -> UnixStream {
    let requests = ["", "GET /api/v1/led", "GET /api/v1/ledger HTTP/1.1\r\n\r\n", "phase "];
    let mut stream = UnixStream::connect(socket).unwrap();
    // The agent may have closed it already, to make room for another.
    let _ = stream.write_all(requests[number % requests.len()].as_bytes());
    stream
}

#[track_caller]
fn assert_memory_is_small(agent: &Agent) {
    let mebibytes = agent.memory_mebibytes("Anonymous");
    assert!(mebibytes < 32.0, "{mebibytes} MiB");
}

/// Connects from `127.0.0.{last_byte}`, with little room for what the client does not read.
fn connect_from(last_byte: u8, agent: &Agent, sending: &str) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    // With loopback's huge segments, the sender's kernel would take megabytes.
    setsockopt(&socket, TcpMaxSeg, &536).unwrap();
    socket.bind(&SocketAddr::from((Ipv4Addr::new(127, 0, 0, last_byte), 0)).into()).unwrap();
    socket.connect(&agent.address.into()).unwrap();
    socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.write_all(sending.as_bytes()).unwrap();
    stream
}

/// Opening a pipe that nobody writes to blocks, as a file on a dead server does.
fn make_hang(path: &Path) {
    let staged = path.with_extension("pipe");
    nix::unistd::mkfifo(&staged, Mode::S_IRWXU).unwrap();
    std::fs::rename(staged, path).unwrap();
}

fn assert_serves_and_stops(mut agent: Agent) {
    agent.check_during_samples(40, |scrape| assert_eq!(scrape.get("gpu_up"), Some(1.0)));
    assert!(agent.stop(Signal::SIGTERM).success());
}

#[test]
fn a_hundred_reports_at_once_are_all_answered() {
    let node = FakeNode::new(1);
    let _agent = start_with_job_socket(&node);
    assert_reports_at_once(&copy_binary_for_any_user(&node), &node, 100);
}

#[test]
fn a_user_who_floods_the_job_socket_keeps_nobody_from_their_report() {
    const CONNECTIONS: usize = 300;
    let node = FakeNode::new(1);
    let agent = start_with_job_socket(&node);
    let binary = copy_binary_for_any_user(&node);

    // This process floods. When it is root, the reports come from another user.
    node.start_process(std::process::id(), 1, 0, "0::/\n");
    let socket = job_socket(&node);
    let mut connections: Vec<_> =
        (0..CONNECTIONS).map(|number| open_stalled_connection(&socket, number)).collect();
    let (stop, stopped) = mpsc::channel::<()>();
    let flood = std::thread::spawn(move || {
        let mut opened = 0;
        while stopped.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            connections[opened % CONNECTIONS] = open_stalled_connection(&socket, opened);
            opened += 1;
        }
    });

    for _ in 0..3 {
        assert_reports_at_once(&binary, &node, 5);
    }
    let open_files = agent.count_proc_entries("fd");
    assert!(open_files < 256 + 64, "{open_files} open files");
    assert_memory_is_small(&agent);

    drop(stop);
    flood.join().unwrap();
}

#[test]
fn clients_that_stop_reading_traces_keep_nobody_from_them() {
    let node = FakeNode::new(8);
    let agent = start(&node, "sampling.interval = '10ms'");
    agent.check_during_samples(1_600, |_| {});

    // The answers are more than the kernel's buffers hold, although the traces are still short.
    let requests = "GET /api/v1/traces HTTP/1.1\r\n\r\n".repeat(1_000);
    let mut stalled = Vec::new();
    for (last_byte, connections) in [(1, 4), (2, 40), (3, 1), (4, 1), (5, 1), (6, 1)] {
        for _ in 0..connections {
            stalled.push(connect_from(last_byte, &agent, &requests));
        }
    }

    let assert_served = || {
        let reply = agent.get("/api/v1/traces");
        assert_eq!(reply.status, 200);
        assert_eq!(reply.json()["gpus"].as_array().unwrap().len(), 8);
    };
    // One address has more requests than its share, so it loses a connection once that has stalled.
    wait_until("a client has stopped reading for long enough to be closed", || {
        assert_served();
        stalled.iter().any(|stream| stream.take_error().unwrap().is_some())
    });
    assert_served();
    assert_memory_is_small(&agent);
}

#[test]
fn an_answer_of_many_pieces_has_each_sample_once() {
    let node = FakeNode::new(1);
    let agent = start(&node, "sampling.interval = '10ms'");
    wait_until("the history is long", || agent.get("/api/v1/history?gpu=0").body.len() > 70_000);
    let history = agent.get("/api/v1/history?gpu=0").json();
    let traces = agent.get("/api/v1/traces?since=2m").json();

    let samples = history["samples"].as_array().unwrap();
    let history_times: Vec<_> = samples
        .iter()
        .filter(|sample| sample["readings"]["power_watts"].is_number())
        .map(|sample| &sample["seconds"])
        .collect();
    assert!(history_times.len() > 100);

    // The traces were asked for later, so they may have further points.
    let points = traces["gpus"][0]["power_watts"].as_array().unwrap();
    let trace_times: Vec<_> = points.iter().map(|point| &point[0]).collect();
    assert_eq!(history_times, trace_times[..history_times.len()]);
}

#[test]
fn a_crowd_from_one_address_does_not_close_the_connection_of_another() {
    let node = FakeNode::new(1);
    let agent = start(&node, "server.max_connections = 8\nserver.header_timeout = '1h'");
    let mut prometheus = connect_from(2, &agent, "");
    let mut crowd: Vec<_> = (0..50).map(|_| connect_from(3, &agent, "GET /")).collect();
    let read = crowd[40].read(&mut [0]);
    assert!(!matches!(read, Ok(1)), "a connection of the crowd's is closed without an answer");

    prometheus.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    assert_contains(&std::io::read_to_string(prometheus).unwrap(), "gpu_up");
}

#[test]
fn a_web_config_that_hangs_stays_in_force_and_holds_nothing_up() {
    let node = FakeNode::new(1);
    let path = node.write("web.yml", "http_server_config: {headers: {X-Frame-Options: deny}}");
    let agent = start(&node, "server.web_config = 'web.yml'");
    make_hang(&path);
    agent.wait_for_log("reading its files does not return");
    assert_eq!(agent.get("/metrics").headers["x-frame-options"], "deny");
    assert_serves_and_stops(agent);
}

#[test]
fn a_list_of_counters_that_hangs_holds_nothing_up() {
    let node = FakeNode::new(1);
    let path = node.write("counters.csv", "DCGM_FI_DEV_GPU_TEMP, gauge, Temperature\n");
    let agent = start(&node, &format!("dcgm_exporter.counters = {path:?}"));
    make_hang(&path);
    assert_serves_and_stops(agent);
}

#[test]
fn a_caller_whose_process_cannot_be_read_holds_nothing_up() {
    let node = FakeNode::new(1);
    let agent = start_with_job_socket(&node);
    node.start_process(std::process::id(), 1, 0, "");
    make_hang(&node.proc_folder().join(format!("{}/cgroup", std::process::id())));

    let mut caller = UnixStream::connect(job_socket(&node)).unwrap();
    caller.write_all(b"phase train\n").unwrap();
    assert_serves_and_stops(agent);
}

#[test]
fn a_job_socket_that_cannot_be_made_yet_holds_nothing_up() {
    let node = FakeNode::new(1);
    // Connecting to a listener whose queue is full blocks.
    let path = job_socket(&node);
    let stuck = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    stuck.bind(&SockAddr::unix(&path).unwrap()).unwrap();
    stuck.listen(0).unwrap();
    let _queued = UnixStream::connect(&path).unwrap();
    assert_serves_and_stops(start(&node, &format!("server.job_socket = {path:?}")));
}

#[test]
fn a_systemd_that_takes_no_message_holds_nothing_up() {
    let node = FakeNode::new(1);
    let path = node.path().join("notify");
    let _unread = UnixDatagram::bind(&path).unwrap();
    let mut command = node.run(BINARY, "");
    command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "3000");
    assert_serves_and_stops(Agent::start(&mut command));
}
