//! An HTTP server that records each request, and responds from the test's script or else as a default MCP server.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::StreamExt;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{build_json_reply, build_raw_reply, build_text_result, build_tool, wait_for_value};

/// A request that a mock has received.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub http_method: String,
    /// The path and the query string.
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    /// The parsed body. It is null if the body is not JSON.
    pub json: Value,
}

impl RecordedRequest {
    /// Returns the JSON-RPC method, or the HTTP method if the body has none.
    pub fn method(&self) -> &str {
        self.json["method"].as_str().unwrap_or(&self.http_method)
    }

    /// Returns the tool name, or an empty string if the request is not a `tools/call`.
    pub fn tool(&self) -> &str {
        self.json["params"]["name"].as_str().filter(|_| self.method() == "tools/call").unwrap_or_default()
    }

    pub fn arguments(&self) -> &Value {
        &self.json["params"]["arguments"]
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// Returns a JSON-RPC response that has this request's ID and contains `result`.
    pub fn build_response(&self, result: Value) -> Value {
        json!({"jsonrpc": "2.0", "id": self.json["id"], "result": result})
    }
}

/// Returns the response to a request, or `None` to use the default response.
type Script = dyn Fn(&RecordedRequest) -> Option<Response> + Send + Sync;

pub struct MockState {
    /// The listed tools. The default is `echo`, which accepts any arguments and returns them as text.
    pub tools: Mutex<Vec<Value>>,
    requests: Mutex<Vec<RecordedRequest>>,
    script: Box<Script>,
    streams: Mutex<Vec<Stream>>,
}

/// A running mock server. Dropping it closes the listener and all connections.
pub struct Mock {
    /// The URL with the path `/mcp`. The mock serves every other path too.
    pub url: String,
    pub port: u16,
    pub state: Arc<MockState>,
    _tasks: JoinSet<()>,
}

/// The sending side of an SSE response. Dropping it ends the stream.
pub struct Stream {
    pub request: RecordedRequest,
    chunks: mpsc::Sender<Bytes>,
}

/// A response extension that delays the response.
#[derive(Clone)]
struct Delay(Duration);

/// A response extension that replaces the body with a [`Stream`].
#[derive(Clone)]
struct ManualStream;

impl Mock {
    pub async fn start_default() -> Self {
        Self::start(|_| None).await
    }

    pub async fn start(script: impl Fn(&RecordedRequest) -> Option<Response> + Send + Sync + 'static) -> Self {
        Self::start_on_port(0, script).await
    }

    /// Starts a mock that passes only `tools/call` requests to `script`.
    pub async fn start_with_call_script(
        script: impl Fn(&RecordedRequest) -> Option<Response> + Send + Sync + 'static,
    ) -> Self {
        Self::start(move |request| (request.method() == "tools/call").then(|| script(request))?).await
    }

    pub async fn start_on_port(
        port: u16,
        script: impl Fn(&RecordedRequest) -> Option<Response> + Send + Sync + 'static,
    ) -> Self {
        let socket =
            wait_for_value("the port to be free", async || TcpListener::bind(("127.0.0.1", port)).await.ok()).await;
        let (port, tools) =
            (socket.local_addr().unwrap().port(), vec![build_tool("echo", json!({"type": "object"}))].into());
        let state = Arc::new(MockState {
            tools,
            requests: Mutex::default(),
            script: Box::new(script),
            streams: Mutex::default(),
        });
        let (mut tasks, server_state) = (JoinSet::new(), state.clone());
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = socket.accept().await {
                stream.set_nodelay(true).unwrap();
                connections.spawn(server_state.clone().serve(stream));
            }
        });
        Self { url: format!("http://127.0.0.1:{port}/mcp"), port, state, _tasks: tasks }
    }

    /// Makes the mock send `response` after `milliseconds`. A script calls this.
    pub fn delay_response(milliseconds: u64, mut response: Response) -> Response {
        response.extensions_mut().insert(Delay(Duration::from_millis(milliseconds)));
        response
    }

    /// Returns an SSE response whose body the test writes through a [`Stream`]. A script calls this.
    pub fn open_manual_stream() -> Option<Response> {
        let mut response = build_raw_reply(200, "text/event-stream", "");
        response.extensions_mut().insert(ManualStream);
        Some(response)
    }

    /// Waits for an SSE response that a script has opened, and returns the oldest one.
    pub async fn wait_for_stream(&self) -> Stream {
        let take_oldest = || {
            Some(self.state.streams.lock()).filter(|streams| !streams.is_empty()).map(|mut streams| streams.remove(0))
        };
        wait_for_value("a stream at the upstream", async || take_oldest()).await
    }

    pub fn with_tools(self, tools: impl IntoIterator<Item = Value>) -> Self {
        *self.state.tools.lock() = tools.into_iter().collect();
        self
    }

    /// Replaces the listed tools with tools named `names` that accept any arguments.
    pub fn with_tool_names(self, names: &[&str]) -> Self {
        self.with_tools(names.iter().map(|name| build_tool(name, json!({"type": "object"}))))
    }

    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.state.requests.lock().clone()
    }

    pub fn get_requests_by_method(&self, method: &str) -> Vec<RecordedRequest> {
        self.requests().into_iter().filter(|request| request.method() == method).collect()
    }

    pub fn calls(&self) -> Vec<RecordedRequest> {
        self.get_requests_by_method("tools/call")
    }

    /// Returns the requests that callward forwarded for callers, without its own catalog requests.
    pub fn forwarded_requests(&self) -> Vec<RecordedRequest> {
        self.requests().into_iter().filter(|request| request.headers.contains_key("x-request-id")).collect()
    }

    #[track_caller]
    pub fn assert_nothing_forwarded(&self) {
        assert!(
            self.forwarded_requests().is_empty() && self.calls().is_empty(),
            "expected no forwarded request, got {:?}",
            self.forwarded_requests()
        );
    }
}

impl MockState {
    /// Serves HTTP/1.1 on `stream`, which may be a TCP or TLS connection.
    pub async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let service = hyper::service::service_fn(|request| self.clone().handle_request(request));
        drop(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await);
    }

    async fn handle_request(self: Arc<Self>, request: http::Request<Incoming>) -> hyper::Result<Response> {
        let (head, body) = request.into_parts();
        let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
        let json = serde_json::from_str(&body).unwrap_or_default();
        let request = RecordedRequest {
            http_method: head.method.to_string(),
            path: head.uri.to_string(),
            headers: head.headers,
            body,
            json,
        };
        self.requests.lock().push(request.clone());
        let mut response = (self.script)(&request).unwrap_or_else(|| self.build_default_response(&request));
        if let Some(Delay(delay)) = response.extensions_mut().remove() {
            tokio::time::sleep(delay).await;
        }
        if response.extensions_mut().remove::<ManualStream>().is_some() {
            let (chunks, mut receiver) = mpsc::channel(1);
            self.streams.lock().push(Stream { request, chunks });
            *response.body_mut() = Body::from_stream(
                futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok::<_, Infallible>),
            );
        }
        Ok(response)
    }

    fn build_default_response(&self, request: &RecordedRequest) -> Response {
        let capabilities = json!({"tools": {}});
        let result = match request.method() {
            "GET" => return build_raw_reply(405, "text/plain", ""),
            _ if request.json.get("id").is_none() || request.json.get("method").is_none() => {
                return build_raw_reply(202, "text/plain", "");
            }
            "initialize" => {
                let initialize_result = json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": {"name": "mock", "version": "1"}});
                let mut response = build_json_reply(200, &request.build_response(initialize_result));
                response.headers_mut().insert(
                    "mcp-session-id",
                    format!("upstream-session-{}", self.requests.lock().len()).parse().unwrap(),
                );
                return response;
            }
            "server/discover" => {
                json!({"resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": capabilities})
            }
            "tools/list" => {
                json!({"resultType": "complete", "tools": *self.tools.lock(), "ttlMs": 0, "cacheScope": "public"})
            }
            "tools/call" => build_text_result(&request.arguments().to_string()),
            _ => json!({}),
        };
        build_json_reply(200, &request.build_response(result))
    }
}

impl Stream {
    pub async fn send_bytes(&self, bytes: impl Into<Bytes>) {
        drop(self.chunks.send(bytes.into()).await);
    }

    pub async fn send(&self, message: Value) {
        self.send_bytes(format!("data: {message}\n\n")).await;
    }

    pub async fn send_with_id(&self, id: &str, message: Value) {
        self.send_bytes(format!("id: {id}\ndata: {message}\n\n")).await;
    }

    pub async fn send_notification(&self, method: &str, params: Value) {
        self.send(json!({"jsonrpc": "2.0", "method": method, "params": params})).await;
    }

    /// Sends the response and ends the stream.
    pub async fn finish(self, result: Value) {
        self.send(self.request.build_response(result)).await;
    }

    /// Returns true if the receiver has closed the connection.
    pub fn is_closed(&self) -> bool {
        self.chunks.is_closed()
    }
}
