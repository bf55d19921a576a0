//! Runs each message from the client in its own task, and handles ordering, cancellation and the end of input.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use super::error_response::build_invalid_message_response;
use super::request::ClientRequest;
use super::{Bridge, parse_message};
use crate::protocol::json::{Document, Node};
use crate::protocol::mcp::{Method, ProtocolMode};
use crate::protocol::rpc::{self, Envelope};

pub struct Dispatcher<'a> {
    bridge: &'a Arc<Bridge>,
    tasks: JoinSet<()>,
    /// The client's requests that have no response yet, by ID.
    in_flight: HashMap<String, InFlightRequest>,
    /// Cancelled when all handshake messages so far are complete. Messages use separate connections, so without
    /// this a later message could arrive before the handshake.
    handshake_done: CancellationToken,
}

struct InFlightRequest {
    protocol_mode: ProtocolMode,
    method: Option<Method>,
    task: AbortHandle,
}

impl<'a> Dispatcher<'a> {
    pub fn new(bridge: &'a Arc<Bridge>) -> Self {
        let handshake_done = CancellationToken::new();
        handshake_done.cancel();
        Self { bridge, tasks: JoinSet::new(), in_flight: HashMap::new(), handshake_done }
    }

    /// Dispatches `lines` until the channel closes, then waits for the remaining tasks.
    pub async fn run(mut self, mut lines: mpsc::Receiver<Bytes>) {
        while let Some(line) = lines.recv().await {
            while self.tasks.try_join_next().is_some() {}
            self.in_flight.retain(|_, request| !request.task.is_finished());
            match parse_message(line.clone()) {
                Ok(message) => match Envelope::parse(message.root()) {
                    Ok(envelope) => self.dispatch_message(&message, envelope),
                    Err(reason) => self.reject_line(&line, rpc::INVALID_REQUEST, &reason.to_string()),
                },
                Err(error) => self.reject_line(&line, rpc::PARSE_ERROR, &format!("is not acceptable JSON: {error}")),
            }
        }
        self.drain_tasks().await;
    }

    fn reject_line(&mut self, line: &[u8], code: i32, reason: &str) {
        let bridge = Arc::clone(self.bridge);
        let response = build_invalid_message_response(line, code, reason);
        self.tasks.spawn(async move { bridge.transport.stdout.write_message(response).await });
    }

    fn dispatch_message(&mut self, message: &Document, envelope: Envelope<'_>) {
        let bridge = Arc::clone(self.bridge);
        let body = message.bytes().clone();
        match envelope {
            Envelope::Request { id, .. } => {
                let id = rpc::canonicalize_id(id);
                let request = Arc::new(ClientRequest { id: id.clone(), message: message.clone() });
                let protocol_mode = request.protocol_mode();
                let method = request.method();
                let future = async move { bridge.handle_request(request).await };
                let task = match method {
                    Some(Method::Initialize) => self.spawn_handshake_step(future),
                    _ => self.spawn_after_handshake(future),
                };
                self.in_flight.insert(id, InFlightRequest { protocol_mode, method, task });
            }
            Envelope::Notification { method, params } if method.eq_str(Method::Cancelled.name()) => {
                self.cancel_request(params, body);
            }
            Envelope::Notification { method, .. } if method.eq_str(Method::Initialized.name()) => {
                self.spawn_handshake_step(async move { bridge.session.complete_handshake(body).await });
            }
            Envelope::Notification { .. } => {
                self.spawn_after_handshake(async move { bridge.session.send_one_way(body).await });
            }
            Envelope::Result { .. } | Envelope::Error { .. } => {
                if let Some(id) = envelope.id() {
                    bridge
                        .transport
                        .pending_server_requests
                        .send_if_modified(|ids| ids.remove(&rpc::canonicalize_id(id)));
                }
                // A response does not wait for the handshake, because the server can send a request during it.
                self.tasks.spawn(async move { bridge.session.send_one_way(body).await });
            }
        }
    }

    /// Runs `future` once all earlier handshake messages are complete.
    fn spawn_after_handshake(&mut self, future: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let handshake_done = self.handshake_done.clone();
        self.tasks.spawn(async move {
            handshake_done.cancelled().await;
            future.await;
        })
    }

    /// Runs `future` after the earlier handshake messages. Later messages wait until it completes or is aborted.
    fn spawn_handshake_step(&mut self, future: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        let step_done = CancellationToken::new();
        let guard = step_done.clone().drop_guard();
        let task = self.spawn_after_handshake(async move {
            let _guard = guard;
            future.await;
        });
        self.handshake_done = step_done;
        task
    }

    /// Aborts the request in `params.requestId`, which closes its connection. That cancels it in the stateless
    /// revision. A session-based server also needs `notification`.
    fn cancel_request(&mut self, params: Option<Node<'_>>, notification: Bytes) {
        let Some(id) = params.and_then(|params| params.get("requestId")) else { return };
        let Some(request) = self.in_flight.remove(&rpc::canonicalize_id(id)) else { return };
        request.task.abort();
        if request.protocol_mode == ProtocolMode::Stateful {
            let bridge = Arc::clone(self.bridge);
            self.spawn_after_handshake(async move { bridge.session.send_one_way(notification).await });
        }
    }

    /// Waits for all tasks after the end of input. It aborts subscriptions, which never end, and rejects the server's
    /// requests, to which the client can no longer respond.
    async fn drain_tasks(&mut self) {
        for request in self.in_flight.values() {
            if request.method == Some(Method::Listen) {
                request.task.abort();
            }
        }
        let pending_server_requests = &self.bridge.transport.pending_server_requests;
        let mut changes = pending_server_requests.subscribe();
        loop {
            for id in pending_server_requests.send_replace(HashSet::new()) {
                let bridge = Arc::clone(self.bridge);
                let response = rpc::build_error(&id, rpc::REFUSED, "The client has disconnected.", None);
                self.tasks.spawn(async move { bridge.session.send_one_way(response).await });
            }
            if self.tasks.is_empty() {
                return;
            }
            tokio::select! {
                _ = self.tasks.join_next() => {}
                _ = changes.wait_for(|ids| !ids.is_empty()) => {}
            }
        }
    }
}
