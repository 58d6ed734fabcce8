//! A node with very many pods, and with very large ones, on the real API server.

use std::convert::Infallible;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixListener;
use std::path::Path;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use gpuwarden_harness::{Agent, FakeDriverState, FakeNode};
use http_body_util::{BodyExt, Full};
use hyper::HeaderMap;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::api::{Patch, PatchParams, PostParams, Request};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use crate::BINARY;
use crate::lab::Lab;

const SMALL_PODS: usize = 5_000;
const FINISHED_PODS: usize = 200;
const LARGE_PODS: usize = 30;

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn pod(name: &str, variables: usize) -> Value {
    let variable = |number| json!({"name": format!("VARIABLE_{number}"), "value": "x".repeat(40)});
    let env: Vec<_> = (0..variables).map(variable).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {"team": "vision"},
            "annotations": {"gpuwarden/idle-after": "3h"},
        },
        "spec": {"nodeName": "n0", "containers": [{"name": "main", "image": "none", "env": env}]},
    })
}

/// Creates the pods eight at a time, which kubectl cannot. The first `finished_count` then succeed.
fn create_pods(lab: &Lab, pods: impl Iterator<Item = Value>, finished_count: usize) {
    runtime().block_on(async {
        let file = Kubeconfig::read_from(lab.kubeconfig()).unwrap();
        let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        let client = kube::Client::try_from(config.unwrap()).unwrap();
        let api = Request::new("/api/v1/namespaces/default/pods");

        let create = async |(index, pod): (usize, Value)| {
            let request = api.create(&PostParams::default(), pod.to_string().into());
            client.request_text(request.unwrap()).await.unwrap();
            if index < finished_count {
                let name = pod["metadata"]["name"].as_str().unwrap();
                let patch = Patch::Merge(json!({"status": {"phase": "Succeeded"}}));
                let request =
                    api.patch_subresource("status", name, &PatchParams::default(), &patch);
                client.request_text(request.unwrap()).await.unwrap();
            }
        };
        stream::iter(pods.enumerate()).for_each_concurrent(8, create).await;
    });
}

/// A length-delimited protobuf field.
fn field(number: u32, value: impl Into<Vec<u8>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(number, &value.into(), &mut bytes);
    bytes
}

/// A pod in the kubelet's `ListPodResourcesResponse`, with that GPU or with none.
fn listed_pod(name: &str, gpu: Option<usize>) -> Vec<u8> {
    let mut container = field(1, "main");
    if let Some(gpu) = gpu {
        let devices = [field(1, "nvidia.com/gpu"), field(2, FakeDriverState::uuid(gpu))].concat();
        container.extend(field(2, devices));
    }
    let pod = [field(1, name), field(2, "default"), field(3, container)].concat();
    field(1, pod)
}

/// A real kubelet would not run this many pods here, so this stands in for its socket.
fn serve_as_kubelet(socket: &Path, message: Vec<u8>) {
    // A gRPC frame is a flag for compression, a length and the message.
    let length = u32::try_from(message.len()).unwrap().to_be_bytes();
    let frame = Bytes::from([&[0], &length[..], &message].concat());
    let answer = move |_| {
        let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body = Full::new(frame.clone()).with_trailers(std::future::ready(Some(Ok(status))));
        std::future::ready(Ok::<_, Infallible>(hyper::Response::new(body)))
    };

    let listener = UnixListener::bind(socket).unwrap();
    listener.set_nonblocking(true).unwrap();
    let serve = async move {
        let listener = tokio::net::UnixListener::from_std(listener).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            let service = hyper::service::service_fn(answer.clone());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
        }
    };
    std::thread::spawn(move || runtime().block_on(serve));
}

#[test]
#[ignore = "needs root and Kubernetes: run tests/system/run"]
fn kubernetes_with_thousands_of_pods_and_huge_ones_takes_little_memory() {
    let lab = Lab::api_server(1);
    let node = FakeNode::new(3);
    let small_names = || (0..SMALL_PODS).map(|number| format!("small-{number}"));
    let socket = node.path().join("kubelet.sock");
    let mut pods: Vec<_> = small_names().skip(1).map(|name| listed_pod(&name, None)).collect();
    // An older kubelet still lists the GPU of a pod that has finished.
    pods.extend([
        listed_pod("small-0", Some(0)),
        listed_pod("large-0", Some(1)),
        listed_pod("last", Some(2)),
    ]);
    serve_as_kubelet(&socket, pods.concat());

    let settings = format!(
        "owners.scheduler = 'kubernetes'\nhost.node_name = 'n0'\nhost.kubelet_socket = {socket:?}"
    );
    let start = || {
        let mut command = node.run(BINARY, &settings);
        Agent::start(command.env("KUBECONFIG", lab.kubeconfig()))
    };

    let watching = start();
    watching.wait_for(r#"gpuwarden_source_up{source="kubernetes"}"#, 1.0);
    create_pods(&lab, small_names().map(|name| pod(&name, 0)), FINISHED_PODS);
    create_pods(&lab, (0..LARGE_PODS).map(|number| pod(&format!("large-{number}"), 10_000)), 0);
    create_pods(&lab, [pod("last", 0)].into_iter(), 0);
    assert_finds_the_two_running_pods_in_little_memory(&watching);
    drop(watching);

    let listing = start();
    assert_finds_the_two_running_pods_in_little_memory(&listing);
}

fn assert_finds_the_two_running_pods_in_little_memory(agent: &Agent) {
    let scrape = agent.scrape_until("the two pods that hold a GPU", |scrape| {
        scrape.values("gpu_allocated") == [0.0, 1.0, 1.0]
    });
    assert_eq!(scrape.values(r#"gpu_job_info{team="vision"}"#), [1.0, 1.0]);
    agent.assert_within_memory_budget(32.0);
}

/// The request whose answer never ends.
#[derive(Clone, Copy, PartialEq)]
enum EndlessAnswer {
    List,
    Watch,
}

/// Stands in for an API server, since a real one would take minutes to fill this far. The endless
/// answer has a `chunk` for each number, for as long as it is read. Returns a kubeconfig.
fn serve_without_end(
    endless: EndlessAnswer,
    chunk: impl Fn(usize) -> String + Send + 'static,
) -> Value {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in server.incoming().flatten() {
            answer_request(stream, endless, &chunk);
        }
    });
    json!({
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": url}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
    })
}

fn answer_request(mut stream: TcpStream, endless: EndlessAnswer, chunk: impl Fn(usize) -> String) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let head: String = lines.take_while(|line| !line.is_empty()).collect();
    let is_list = !head.contains("watch=true");

    write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").unwrap();
    if is_list && endless == EndlessAnswer::Watch {
        stream.write_all(br#"{"metadata": {"resourceVersion": "1"}, "items": []}"#).unwrap();
        return;
    }
    if is_list {
        stream.write_all(br#"{"items": ["#).unwrap();
    }
    for number in 0.. {
        let written = stream.write_all(chunk(number).as_bytes());
        if written.is_err() {
            return;
        }
    }
}

fn assert_refused_in_little_memory(kubeconfig: &Value, message: &str) {
    let node = FakeNode::new(1);
    let socket = node.path().join("kubelet.sock");
    serve_as_kubelet(&socket, Vec::new());
    let settings = format!("owners.scheduler = 'kubernetes'\nhost.kubelet_socket = {socket:?}");
    let kubeconfig = node.write("kubeconfig", &kubeconfig.to_string());
    let agent = Agent::start(node.run(BINARY, &settings).env("KUBECONFIG", kubeconfig));

    agent.wait_for_log(message);
    let scrape = agent.wait_for(r#"gpuwarden_source_up{source="kubernetes"}"#, 0.0);
    scrape.assert(&[("gpu_allocated", None)]);
    agent.assert_within_memory_budget(32.0);
}

const TOO_MANY_PODS: &str = "the memory for this node's pods is over 16 MiB";

#[test]
fn a_list_of_pods_without_end_is_refused_in_little_memory() {
    let item = |number| format!("{},", pod(&format!("pod-{number}"), 0));
    let kubeconfig = serve_without_end(EndlessAnswer::List, item);
    assert_refused_in_little_memory(&kubeconfig, TOO_MANY_PODS);
}

#[test]
fn a_watch_that_adds_pods_without_end_is_refused_in_little_memory() {
    let event = |number| {
        let pod = pod(&format!("pod-{number}"), 0);
        format!("{}\n", json!({"type": "ADDED", "object": pod}))
    };
    let kubeconfig = serve_without_end(EndlessAnswer::Watch, event);
    assert_refused_in_little_memory(&kubeconfig, TOO_MANY_PODS);
}

#[test]
fn an_event_without_end_is_refused_in_little_memory() {
    let kubeconfig = serve_without_end(EndlessAnswer::Watch, |_| "x".repeat(1 << 16));
    assert_refused_in_little_memory(&kubeconfig, "one object is over 16 MiB");
}
