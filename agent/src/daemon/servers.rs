//! The three listeners: the port, the control socket and the job socket.

use std::rc::Rc;

use gpuwarden_config::{Config, ServerSettings};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::job_socket;
use super::engine_channel::{Message, Post};
use crate::export::{
    self, Access, Callers, ControlReply, ControlRequest, ExtraExporter, LedgerApi, Listener,
    ListenerKind, PhaseMarks, Router, SharedSnapshot,
};

const MAX_CONTROL_CONNECTIONS: usize = 128;
const MAX_JOB_CONNECTIONS: usize = 256;

pub(super) struct Servers {
    site: Router,
    archive: Rc<LedgerApi>,
    callers: Rc<Callers>,
}

impl Servers {
    /// Serves the port and the job socket.
    pub(super) fn start(
        config: &Config,
        port: TcpListener,
        access: Access,
        annex: Option<Rc<dyn ExtraExporter>>,
        board: SharedSnapshot,
        post: &Post,
    ) -> Self {
        let saver = post.clone();
        let archive =
            Rc::new(LedgerApi::new(config, move |saved| saver.send(Message::Save(saved))));
        let callers = Rc::new(Callers::new(config));
        spawn_local(access.clone().follow());
        let site = Router::of_port(board, access, archive.clone(), annex);
        spawn_local(export::serve(Listener::Tcp(port), site.clone(), config.server.clone()));
        if let Some(path) = config.server.job_socket.clone() {
            let marks = Rc::new(PhaseMarks::new(post.marks.clone()));
            let site = site.of_socket(ListenerKind::Jobs { marks, callers: callers.clone() });
            spawn_local(async move {
                if let Some(socket) = job_socket::listen(path).await {
                    serve_socket(socket, site, MAX_JOB_CONNECTIONS).await;
                }
            });
        }
        Self { site, archive, callers }
    }

    /// The control socket comes later than the others if the state folder cannot be used at first.
    pub(super) fn serve_control(
        &self,
        socket: UnixListener,
        orders: UnboundedSender<(ControlRequest, oneshot::Sender<ControlReply>)>,
    ) {
        let site = self.site.of_socket(ListenerKind::Control(orders));
        spawn_local(serve_socket(socket, site, MAX_CONTROL_CONNECTIONS));
    }

    pub(super) fn reload(&self, config: &Config) {
        self.archive.reload(config);
        self.callers.reload(config);
    }
}

async fn serve_socket(socket: UnixListener, site: Router, max_connections: usize) {
    let limits = ServerSettings { max_connections, ..ServerSettings::default() };
    export::serve(Listener::Unix(socket), site, limits).await;
}
