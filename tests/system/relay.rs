//! A relay between an agent and the API server, through which a test sees each request.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpuwarden_harness::{Child, free_address, wait_until};
use serde_json::json;

use crate::lab::Lab;

pub enum Fate {
    Pass,
    Refuse,
    /// The server acts on it, and the agent never hears.
    LoseAnswer,
}

type Hook = Box<dyn FnMut(&str) -> Fate + Send>;

pub struct Relay {
    pub kubeconfig: PathBuf,
    hook: Arc<Mutex<Hook>>,
    _proxy: Child,
}

impl Relay {
    pub fn new(lab: &Lab) -> Self {
        // kubectl's own proxy takes the TLS off.
        let server = free_address();
        let proxy = Child::spawn(
            lab.command("kubectl").args(["proxy", &format!("--port={}", server.port())]),
        );
        wait_until("the proxy listens", || TcpStream::connect(server).is_ok());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let cluster = json!({"name": "relay", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}});
        let config = json!({"current-context": "relay", "clusters": [cluster], "contexts": [{"name": "relay", "context": {"cluster": "relay"}}]});
        let kubeconfig = lab.path().join("relay.kubeconfig");
        std::fs::write(&kubeconfig, config.to_string()).unwrap();

        let hook = Arc::new(Mutex::new(Box::new(|_: &str| Fate::Pass) as Hook));
        let shared = hook.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let hook = shared.clone();
                std::thread::spawn(move || {
                    relay(&client, server, &hook).map_err(|_| client.shutdown(Shutdown::Both))
                });
            }
        });
        Self { kubeconfig, hook, _proxy: proxy }
    }

    /// `hook` gets the first line of each request.
    pub fn on_request(&self, hook: impl FnMut(&str) -> Fate + Send + 'static) {
        *self.hook.lock().unwrap() = Box::new(hook);
    }
}

fn relay(mut client: &TcpStream, server: SocketAddr, hook: &Mutex<Hook>) -> io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    let (mut answers, back) =
        (server.try_clone()?, Arc::new(Mutex::new(Some(client.try_clone()?))));
    let shared = back.clone();
    std::thread::spawn(move || {
        let mut bytes = [0; 1 << 16];
        while let Ok(length @ 1..) = answers.read(&mut bytes) {
            let _ = shared.lock().unwrap().as_mut().map(|back| back.write_all(&bytes[..length]));
        }
    });
    let mut bytes = [0; 1 << 16];
    loop {
        let length = Some(client.read(&mut bytes)?)
            .filter(|&own| own > 0)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let text = String::from_utf8_lossy(&bytes[..length]);
        let head = text.lines().next().filter(|line| line.ends_with(" HTTP/1.1"));
        match head.map_or(Fate::Pass, |head| hook.lock().unwrap()(head)) {
            Fate::Pass => {}
            Fate::Refuse => return Err(io::ErrorKind::ConnectionRefused.into()),
            Fate::LoseAnswer => {
                *back.lock().unwrap() = None;
                client.set_read_timeout(Some(Duration::from_millis(300)))?;
            }
        }
        server.write_all(&bytes[..length])?;
    }
}
