//! One running server process: writes callers' messages to it, and delivers its messages to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{OnceCell, mpsc};
use tokio_util::sync::CancellationToken;

use super::multiplexer::{Action, Delivery, Multiplexer, PendingRequest, RoutedMessage};
use super::process_group::{Line, ProcessGroup, log_stderr, read_line};
use super::session::Session;
use super::{CallerMessage, ProcessMode, StdioSettings};
use crate::net::MemoryBudget;
use crate::protocol::handshake;
use crate::protocol::json::{Document, Edits, JsonError};
use crate::protocol::mcp::Method;
use crate::protocol::rpc::{self, Envelope, canonicalize_id};
use crate::protocol::sse::Event;
use crate::types::{Executed, RequestError};
use crate::upstream::{Events, ReplyBody, UpstreamReply, UpstreamRequest, upstream_error};

const QUEUE_CAPACITY: usize = 16;
const READ_BUFFER_BYTES: usize = 64 * 1024;
/// A request fails if its caller reads no message for this long, so that one caller cannot block the process.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// A process that does not respond to `initialize` is stopped. Otherwise it would count against `max_processes`
/// indefinitely.
const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long standard output is read after the child has exited. A grandchild can keep the pipe open indefinitely.
const EXIT_READ_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Process {
    settings: Arc<StdioSettings>,
    stdin_queue: mpsc::Sender<Bytes>,
    pub multiplexer: Mutex<Multiplexer>,
    initialize_response: OnceCell<Document>,
    pub started_at: Instant,
    /// Cancelled when the process must stop or has begun to exit.
    stopping: CancellationToken,
    /// Cancelled when the child has been reaped.
    exited: CancellationToken,
    /// Set if the process ended without a call of `stop`, until `take_crash` clears it.
    has_crashed: AtomicBool,
}

/// Why a line on standard output is not a message. The text completes the sentence "The line …".
#[derive(Debug, thiserror::Error)]
enum LineError {
    #[error("is larger than the response_bytes limit of {0} bytes")]
    TooLong(usize),
    #[error("has {0}")]
    InvalidJson(JsonError),
    #[error("is not JSON-RPC")]
    NotJsonRpc,
}

impl Process {
    pub fn spawn(
        settings: Arc<StdioSettings>,
        invalid_line_count: Counter,
        now: Instant,
    ) -> Result<Arc<Self>, RequestError> {
        let mut group = ProcessGroup::spawn(&settings).map_err(|error| {
            let program = settings.command.first().map_or("an empty command", String::as_str);
            upstream_error(Executed::No, format!("cannot start {program}: {error}"))
        })?;
        let child = &mut group.child;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(upstream_error(Executed::No, "the server's process has no stdio pipes"));
        };
        let (stdin_queue, queued_messages) = mpsc::channel(QUEUE_CAPACITY);
        let process = Arc::new(Self {
            settings: settings.clone(),
            stdin_queue,
            multiplexer: Mutex::new(Multiplexer::new(settings.mode == ProcessMode::Shared, now)),
            initialize_response: OnceCell::new(),
            started_at: now,
            stopping: CancellationToken::new(),
            exited: CancellationToken::new(),
            has_crashed: AtomicBool::new(false),
        });
        tokio::spawn(async move { log_stderr(stderr, &settings.name, &settings.secrets()).await });
        let writer = write_messages(queued_messages, stdin);
        tokio::spawn(process.clone().supervise_child(group, writer, stdout, invalid_line_count));
        Ok(process)
    }

    pub fn is_running(&self) -> bool {
        !self.stopping.is_cancelled()
    }

    pub fn is_initialized(&self) -> bool {
        self.initialize_response.initialized()
    }

    pub fn has_exited(&self) -> bool {
        self.exited.is_cancelled()
    }

    /// Returns true once if the process ended without a call of `stop`.
    pub fn take_crash(&self) -> bool {
        self.has_crashed.swap(false, Relaxed)
    }

    pub fn stop(&self) {
        self.stopping.cancel();
    }

    pub async fn stop_and_wait(&self) {
        self.stop();
        self.exited.cancelled().await;
    }

    /// Runs `writer` and reads `stdout` until the child ends or must stop, then terminates its process group.
    async fn supervise_child(
        self: Arc<Self>,
        mut group: ProcessGroup,
        writer: impl Future<Output = ()>,
        mut stdout: ChildStdout,
        invalid_line_count: Counter,
    ) {
        let child_exit = async {
            drop(group.child.wait().await);
            tokio::time::sleep(EXIT_READ_TIMEOUT).await;
        };
        // Leaving this `select!` drops `writer`, which closes the child's standard input.
        tokio::select! {
            () = self.stopping.cancelled() => {}
            () = writer => {}
            () = self.read_messages(&mut stdout, &invalid_line_count) => {}
            () = child_exit => {}
        }
        let has_crashed = self.is_running();
        self.has_crashed.store(has_crashed, Relaxed);
        self.stop();
        self.multiplexer.lock().close();
        // The output is drained, because a child that writes during its shutdown would crash on a closed pipe.
        let drain_task = tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
        let exit_status = group.terminate().await;
        drain_task.abort();
        if has_crashed {
            tracing::warn!("{}: its process ended ({exit_status})", self.settings.name);
        }
        self.exited.cancel();
    }

    /// Routes each line of `stdout` until the end of the stream.
    async fn read_messages(&self, stdout: &mut ChildStdout, invalid_line_count: &Counter) {
        let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, stdout);
        let max_bytes = self.settings.limits.response_bytes;
        while let Some(line) = read_line(&mut reader, max_bytes).await {
            let (line, result) = match line {
                Line::Complete(line) if line.is_empty() => continue,
                Line::Complete(line) => {
                    let line = Bytes::from(line);
                    (line.clone(), self.route_line(line))
                }
                Line::Truncated(prefix) => (prefix.into(), Err(LineError::TooLong(max_bytes))),
            };
            let action = result.unwrap_or_else(|error| {
                invalid_line_count.inc();
                tracing::warn!("{}: skipped a line on standard output that {error}", self.settings.name);
                self.multiplexer.lock().fail_pending_request(&line, error)
            });
            match action {
                Action::Nothing => {}
                // The reader must not wait for the writer, because the child may itself be blocked on its output.
                Action::Respond(response) => drop(self.stdin_queue.try_send(response)),
                Action::Deliver { wire_id, sender, memory_budget, delivery } => {
                    let delivery = reserve_memory(delivery, line.len(), &memory_budget).await;
                    if sender.send_timeout(delivery, DELIVERY_TIMEOUT).await.is_err() {
                        self.multiplexer.lock().remove_request(wire_id, Instant::now());
                    }
                }
            }
        }
    }

    fn route_line(&self, line: Bytes) -> Result<Action, LineError> {
        let message =
            Document::parse_with_max_depth(line, self.settings.limits.json_depth).map_err(LineError::InvalidJson)?;
        let envelope = Envelope::parse(message.root()).map_err(|_| LineError::NotJsonRpc)?;
        Ok(self.multiplexer.lock().route_message(&message, envelope, Instant::now()))
    }

    /// Returns the process's response to `initialize`. Only the first call runs the handshake, with its `params`.
    pub async fn initialize_once(
        self: &Arc<Self>,
        params: &str,
        upstream_request: &UpstreamRequest,
    ) -> Result<Document, RequestError> {
        if let Some(response) = self.initialize_response.get() {
            return Ok(response.clone());
        }
        let request = Document::parse(rpc::build_request("0", Method::Initialize.name(), params))
            .map_err(|error| upstream_error(Executed::No, format!("the initialize request has {error}")))?;
        let process = self.clone();
        let memory_budget = upstream_request.memory_budget.clone();
        // The handshake has its own task, so that it survives its caller: a process accepts only one `initialize`.
        let task = tokio::spawn(async move {
            let handshake =
                process.initialize_response.get_or_try_init(|| process.run_handshake(&request, &memory_budget));
            let Ok(result) = tokio::time::timeout(INITIALIZE_TIMEOUT, handshake).await else {
                process.stop();
                let reason =
                    format!("the server's process did not respond to initialize within {INITIALIZE_TIMEOUT:?}");
                return Err(upstream_error(Executed::No, reason));
            };
            result.cloned()
        });
        match task.await {
            Ok(result) => result.map_err(|refusal| refusal.with_executed(Executed::No)),
            Err(error) => Err(upstream_error(Executed::No, error.to_string())),
        }
    }

    /// Sends the `initialize` in `request` and, if it succeeds, `notifications/initialized`.
    async fn run_handshake(
        self: &Arc<Self>,
        request: &Document,
        memory_budget: &MemoryBudget,
    ) -> Result<Document, RequestError> {
        let mut pending = self.send_request(request, None, memory_budget, &AtomicBool::new(false)).await?;
        let mut message = pending.receive_message().await?;
        while !message.is_response {
            message = pending.receive_message().await?;
        }
        // The copy releases the memory reservation, which would otherwise last as long as the process.
        let response = Document::parse(Bytes::copy_from_slice(&message.bytes))
            .map_err(|error| upstream_error(Executed::No, format!("the response to initialize has {error}")))?;
        if response.root().get("result").is_some() {
            self.write_message(handshake::build_initialized_notification()).await?;
        }
        Ok(response)
    }

    /// Forwards a caller's `message`, and returns the reply that a Streamable HTTP server would send. `session` is
    /// `None` in the stateless revision.
    pub async fn forward_message(
        self: &Arc<Self>,
        message: &CallerMessage,
        session: Option<&Arc<Session>>,
        upstream_request: &UpstreamRequest,
    ) -> Result<UpstreamReply, RequestError> {
        let Some(id) = message.request_id() else {
            if let Some(session) = session {
                self.forward_one_way(message, session).await?;
            }
            return Ok(UpstreamReply::from_status(StatusCode::ACCEPTED));
        };
        if let Some(session) = session
            && self.multiplexer.lock().intercept_request(message, session)
        {
            return Ok(UpstreamReply::from_json(StatusCode::OK, rpc::build_result(id.raw_json(), "{}")));
        }
        let mut pending = self
            .send_request(&message.document, session, &upstream_request.memory_budget, &upstream_request.sent)
            .await?;
        pending.cancels_on_drop = session.is_none();
        let first_message = pending.receive_message().await?;
        // A response with no message before it is returned as JSON, because some clients reject large events.
        if first_message.is_response {
            return Ok(UpstreamReply::from_json(StatusCode::OK, first_message.bytes));
        }
        Ok(UpstreamReply::new(StatusCode::OK, ReplyBody::Events(pending.into_events(first_message.bytes))))
    }

    async fn forward_one_way(&self, message: &CallerMessage, session: &Session) -> Result<(), RequestError> {
        let translated = self.multiplexer.lock().translate_one_way(message, session);
        match translated {
            Some(bytes) => self.write_message(bytes).await,
            None => Ok(()),
        }
    }

    /// Queues `request` with a wire ID as its ID and progress token, and sets `is_sent`.
    async fn send_request(
        self: &Arc<Self>,
        request: &Document,
        session: Option<&Arc<Session>>,
        memory_budget: &MemoryBudget,
        is_sent: &AtomicBool,
    ) -> Result<PendingResponse, RequestError> {
        let queue_permit = self.stdin_queue.reserve().await.map_err(|_| build_exit_error(Executed::No))?;
        let id = request.root().get("id").ok_or_else(|| upstream_error(Executed::No, "the request has no ID"))?;
        let progress_token = request.root().get_path(&["params", "_meta", "progressToken"]);
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        let pending = PendingRequest {
            caller_id: canonicalize_id(id),
            progress_token: progress_token.map(|token| token.raw_json().to_owned()),
            session: session.cloned(),
            sender,
            memory_budget: memory_budget.clone(),
        };
        let Some(wire_id) = self.multiplexer.lock().register_request(pending, Instant::now()) else {
            return Err(build_exit_error(Executed::No));
        };
        let mut edits = Edits::default();
        edits.replace(id, wire_id.to_string());
        if let Some(token) = progress_token {
            edits.replace(token, wire_id.to_string());
        }
        is_sent.store(true, Relaxed);
        queue_permit.send(edits.apply(request.bytes()));
        Ok(PendingResponse { process: self.clone(), wire_id, cancels_on_drop: false, receiver })
    }

    async fn write_message(&self, message: Bytes) -> Result<(), RequestError> {
        self.stdin_queue.send(message).await.map_err(|_| build_exit_error(Executed::No))
    }
}

/// Writes each of `messages` to `stdin` as one line.
async fn write_messages(mut messages: mpsc::Receiver<Bytes>, mut stdin: ChildStdin) {
    while let Some(message) = messages.recv().await {
        // In valid JSON, a line break can only be whitespace between tokens.
        let replace_line_break = |byte: &u8| if matches!(byte, b'\n' | b'\r') { b' ' } else { *byte };
        let line: Vec<u8> = message.iter().map(replace_line_break).chain(*b"\n").collect();
        if stdin.write_all(&line).await.is_err() {
            // Returning would stop the reader, although the child's last output may still be in the pipe.
            std::future::pending::<()>().await;
        }
    }
}

/// Counts `byte_count` against `memory_budget` until the message in `delivery` is dropped.
async fn reserve_memory(delivery: Delivery, byte_count: usize, memory_budget: &MemoryBudget) -> Delivery {
    let RoutedMessage { bytes, is_response } = delivery?;
    let mut reservation = memory_budget.create_reservation();
    reservation.grow_to(byte_count).await.map_err(|refusal| refusal.with_executed(Executed::Unknown))?;
    Ok(RoutedMessage { bytes: reservation.attach_to(bytes), is_response })
}

fn build_exit_error(executed: Executed) -> RequestError {
    upstream_error(executed, "the server's process ended; its standard error is in the process log")
}

/// Receives the messages for one request. Dropping it removes the request from the multiplexer.
struct PendingResponse {
    process: Arc<Process>,
    wire_id: u64,
    /// In the stateless revision, a caller cancels a request by disconnecting.
    cancels_on_drop: bool,
    receiver: mpsc::Receiver<Delivery>,
}

impl PendingResponse {
    async fn receive_message(&mut self) -> Delivery {
        match self.receiver.recv().await {
            Some(delivery) => delivery,
            None => Err(build_exit_error(Executed::Unknown)),
        }
    }

    /// Returns a stream of `first_message` and the following messages, which ends after the response or an error.
    fn into_events(self, first_message: Bytes) -> Events {
        let following = stream::unfold(Some(self), |pending| async move {
            let mut pending = pending?;
            Some(match pending.receive_message().await {
                Ok(RoutedMessage { bytes, is_response: false }) => (Ok(Event::from_message(bytes)), Some(pending)),
                Ok(RoutedMessage { bytes, is_response: true }) => (Ok(Event::from_message(bytes)), None),
                Err(refusal) => (Err(refusal), None),
            })
        });
        stream::iter([Ok(Event::from_message(first_message))]).chain(following).boxed()
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        let mut multiplexer = self.process.multiplexer.lock();
        if !self.cancels_on_drop {
            multiplexer.abandon_request(self.wire_id);
        } else if multiplexer.remove_request(self.wire_id, Instant::now()) {
            let params = format!(r#"{{"requestId":{}}}"#, self.wire_id);
            drop(self.process.stdin_queue.try_send(rpc::build_notification(Method::Cancelled.name(), &params)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::stdio::ProcessMode;
    use crate::upstream::{ReplyLimits, SessionState, UpstreamAction};

    #[tokio::test(start_paused = true)]
    async fn a_process_that_does_not_respond_to_initialize_is_stopped() {
        let settings = Arc::new(StdioSettings {
            name: "test".into(),
            command: vec!["sleep".into(), "30".into()],
            env: Vec::new(),
            directory: ".".into(),
            mode: ProcessMode::PerSession,
            max_processes: 1,
            idle_timeout: INITIALIZE_TIMEOUT * 2,
            limits: ReplyLimits { response_bytes: 1024, json_depth: 8 },
        });
        let process = Process::spawn(settings, Counter::default(), Instant::now()).unwrap();
        let request =
            UpstreamRequest::new(UpstreamAction::Listen, SessionState::Stateful(None), None, MemoryBudget::unlimited());
        let started_at = tokio::time::Instant::now();
        let error = process.initialize_once("{}", &request).await.err().unwrap();
        assert!(started_at.elapsed() >= INITIALIZE_TIMEOUT && error.cause().contains("did not respond to initialize"));
        assert!(!process.is_running());
        process.stop_and_wait().await;
    }
}
