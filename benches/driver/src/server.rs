//! A tool server that also receives OTLP traces. `replies.json` maps each tool name to its result, and each URL path to
//! its tool list or REST response.

use std::collections::HashMap;
use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::server::conn::http1;
use hyper::{Request, Response, body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::Value;
use tokio::net::TcpListener;

use crate::Result;

/// The result of both `initialize` and `server/discover`.
const HANDSHAKE_RESULT: &str = r#"{"resultType":"complete","protocolVersion":"2025-11-25","supportedVersions":["2026-07-28"],"capabilities":{"tools":{}},"serverInfo":{"name":"bench","version":"1"},"ttlMs":0,"cacheScope":"private"}"#;

static REPLIES: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    let contents = std::fs::read("replies.json").expect("cannot read replies.json");
    serde_json::from_slice(&contents).expect("replies.json is not an object of strings")
});

/// The number of server spans received from callward.
static SPAN_COUNT: AtomicUsize = AtomicUsize::new(0);

#[derive(Deserialize)]
struct Message {
    id: Option<Value>,
    method: String,
    #[serde(default)]
    params: Params,
}

#[derive(Default, Deserialize)]
struct Params {
    name: Option<String>,
}

/// Returns the JSON-RPC response to a message that was sent to `path`, or `None` for a notification.
fn build_rpc_response(Message { id, method, params }: &Message, path: &str) -> Option<String> {
    let result = match &params.name {
        Some(tool) => &REPLIES[tool],
        None if method == "tools/list" => REPLIES.get(path).unwrap_or(&REPLIES["/mcp"]),
        None => HANDSHAKE_RESULT,
    };
    Some(format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, id.as_ref()?))
}

pub fn serve_stdio() -> Result<()> {
    for line in std::io::stdin().lines() {
        if let Some(response) = build_rpc_response(&serde_json::from_str(&line?)?, "/mcp") {
            std::io::stdout().write_all((response + "\n").as_bytes())?;
        }
    }
    Ok(())
}

pub async fn serve_http(port: u16) -> Result<()> {
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(handle_request)));
    }
}

async fn handle_request(request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    let build_empty_response = |status| Ok(Response::builder().status(status).body(Full::default())?);
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let path = head.uri.path();
    let start_response = |content_type| Response::builder().header("content-type", content_type);
    match path {
        "/v1/traces" => {
            SPAN_COUNT.fetch_add(memchr::memmem::find_iter(&body, b"callward.decision").count(), Relaxed);
            return build_empty_response(200);
        }
        "/traced" => return Ok(Response::new(SPAN_COUNT.load(Relaxed).to_string().into())),
        _ if head.method != "POST" => return build_empty_response(405),
        _ if path.starts_with("/api/") => {
            return Ok(start_response("application/json").body(REPLIES[path].as_str().into())?);
        }
        _ => {}
    }
    let message: Message = serde_json::from_slice(&body)?;
    let Some(response) = build_rpc_response(&message, path) else { return build_empty_response(202) };
    let (mut builder, body) = match path {
        "/sse" => (start_response("text/event-stream"), format!("event: message\ndata: {response}\n\n")),
        _ => (start_response("application/json"), response),
    };
    if message.method == "initialize" {
        builder = builder.header("mcp-session-id", format!("session-{:?}", std::time::Instant::now()).replace(' ', ""));
    }
    if path == "/sse" {
        builder = builder.header("transfer-encoding", "chunked");
    }
    Ok(builder.body(body.into())?)
}
