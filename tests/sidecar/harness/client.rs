//! An HTTPS client that sends requests unmodified. It opens one connection per request, unless keep-alive is enabled.

use std::sync::Arc;

use bytes::Bytes;
use callward::dev::IssuedCertificate;
use callward::protocol::sse::{Event, Reader};
use http::{HeaderMap, HeaderValue, Request};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

use super::{Setup, TEST_TIMEOUT, build_call, build_request};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

#[derive(Clone)]
pub struct Client {
    port: u16,
    path: String,
    /// The CA certificates that the client trusts, as PEM.
    pub trusted_ca_pem: String,
    identity: Option<IssuedCertificate>,
    headers: HeaderMap,
    is_http2: bool,
    shared_sender: Option<Arc<Mutex<Sender>>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// The parsed body, or the last message of an SSE stream. It is null if that is not JSON.
    pub json: Value,
}

/// A response whose body has not been read yet.
pub struct ResponseStream {
    pub status: u16,
    pub headers: HeaderMap,
    body: Incoming,
    reader: Reader,
}

impl Client {
    pub fn new(setup: &Setup, port: u16) -> Self {
        let (trusted, identity) = (setup.authority.pem(), Some(setup.identity.clone()));
        Self {
            port,
            path: "/mcp".into(),
            trusted_ca_pem: trusted,
            identity,
            headers: HeaderMap::new(),
            is_http2: false,
            shared_sender: None,
        }
        .with_header("content-type", "application/json")
        .with_header("accept", "application/json, text/event-stream")
    }

    /// Sets the header `name`. An empty `value` removes it.
    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        match value {
            "" => client.headers.remove(name),
            value => client.headers.insert(name, HeaderValue::from_bytes(value.as_bytes()).unwrap()),
        };
        client
    }

    /// Appends the header `name`, and keeps its existing values.
    pub fn with_appended_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.append(name, value.parse().unwrap());
        client
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    pub fn with_identity(&self, identity: Option<IssuedCertificate>) -> Self {
        Self { identity, ..self.clone() }
    }

    pub fn with_path(&self, path: &str) -> Self {
        Self { path: path.into(), ..self.clone() }
    }

    pub fn with_port(&self, port: u16) -> Self {
        Self { port, shared_sender: None, ..self.clone() }
    }

    pub fn with_http2(&self) -> Self {
        Self { is_http2: true, ..self.clone() }
    }

    /// Returns a client that sends all requests on one connection.
    pub async fn with_keep_alive(&self) -> Self {
        Self { shared_sender: Some(Arc::new(Mutex::new(self.connect().await.unwrap()))), ..self.clone() }
    }

    pub fn tls_config(&self) -> rustls::ClientConfig {
        let certificates =
            |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::unwrap).collect::<Vec<_>>();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&self.trusted_ca_pem));
        let builder = rustls::ClientConfig::builder_with_provider(callward::net::get_crypto_provider())
            .with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(roots);
        let mut config = match &self.identity {
            Some(IssuedCertificate { certificate, key }) => builder
                .with_client_auth_cert(
                    certificates(certificate),
                    PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap(),
                )
                .unwrap(),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![if self.is_http2 { b"h2".to_vec() } else { b"http/1.1".to_vec() }];
        config
    }

    /// Opens a TLS connection, and sends no request on it.
    pub async fn connect_tls(&self) -> std::io::Result<TlsStream<TcpStream>> {
        let socket = TcpStream::connect(("127.0.0.1", self.port)).await?;
        socket.set_nodelay(true)?;
        tokio_rustls::TlsConnector::from(Arc::new(self.tls_config()))
            .connect("localhost".try_into().unwrap(), socket)
            .await
    }

    /// Returns the request line and headers of an HTTP/1.1 POST, for tests that write to a socket directly.
    pub fn format_request_head(&self, body_length: usize) -> String {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap())).collect();
        format!("POST {} HTTP/1.1\r\nhost: tools.test\r\n{headers}content-length: {body_length}\r\n\r\n", self.path)
    }

    async fn connect(&self) -> Result<Sender, BoxError> {
        let io = TokioIo::new(self.connect_tls().await?);
        if self.is_http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            return Ok(Sender::Http2(sender));
        }
        let (sender, connection) = http1::handshake(io).await?;
        tokio::spawn(connection);
        Ok(Sender::Http1(sender))
    }

    /// Sends a request, and returns as soon as the response headers have arrived.
    pub async fn try_open(&self, method: &str, body: impl Into<Bytes>) -> Result<ResponseStream, BoxError> {
        let uri = if self.is_http2 { format!("https://tools.test{}", self.path) } else { self.path.clone() };
        let mut request = Request::builder().method(method).uri(uri).body(Full::new(body.into()))?;
        *request.headers_mut() = self.headers.clone();
        let sender = match &self.shared_sender {
            Some(sender) => sender.clone(),
            None => Arc::new(Mutex::new(self.connect().await?)),
        };
        let response = match &mut *sender.lock().await {
            Sender::Http2(sender) => futures_util::future::Either::Left(sender.send_request(request)),
            Sender::Http1(sender) => {
                request.headers_mut().entry("host").or_insert("tools.test".parse()?);
                sender.ready().await?;
                futures_util::future::Either::Right(sender.send_request(request))
            }
        };
        let (head, body) =
            timeout(TEST_TIMEOUT, response).await.expect("timed out waiting for the response headers")?.into_parts();
        Ok(ResponseStream { status: head.status.as_u16(), headers: head.headers, body, reader: Reader::new(1 << 30) })
    }

    pub async fn try_post(&self, body: impl Into<Bytes>) -> Result<Reply, BoxError> {
        self.try_open("POST", body).await?.try_collect().await
    }

    /// Sends `body` unmodified in a POST request.
    pub async fn post(&self, body: impl Into<Bytes>) -> Reply {
        self.try_post(body).await.unwrap()
    }

    pub async fn send_empty_request(&self, method: &str) -> Reply {
        self.try_open(method, "").await.unwrap().try_collect().await.unwrap()
    }

    /// Adds the `Mcp-*` headers that the stateless revision requires for `message`, unless they are already set.
    fn with_mcp_headers(&self, message: &Value) -> Self {
        let (mut client, params) = (self.clone(), &message["params"]);
        if let Some(version) = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str() {
            let name = ["name", "uri", "taskId"].iter().find_map(|key| params[key].as_str());
            for (header, value) in [
                ("mcp-protocol-version", Some(version)),
                ("mcp-method", message["method"].as_str()),
                ("mcp-name", name),
            ] {
                if let Some(value) = value {
                    client.headers.entry(header).or_insert(callward::protocol::headers::encode_mcp_header(value));
                }
            }
        }
        client
    }

    pub async fn send(&self, message: Value) -> Reply {
        self.with_mcp_headers(&message).post(message.to_string()).await
    }

    pub async fn open_stream(&self, message: Value) -> ResponseStream {
        self.with_mcp_headers(&message).try_open("POST", message.to_string()).await.unwrap()
    }

    pub async fn open_get_stream(&self) -> ResponseStream {
        self.try_open("GET", "").await.unwrap()
    }

    pub async fn call_tool(&self, tool: &str, arguments: Value) -> Reply {
        self.send(build_call(tool, arguments)).await
    }

    /// Calls `tool` through the REST API.
    pub async fn invoke_tool(&self, tool: &str, arguments: Value) -> Reply {
        self.with_path(&format!("{}/invoke", self.path)).send(json!({"tool_id": tool, "arguments": arguments})).await
    }

    pub async fn list_tool_names(&self) -> Vec<String> {
        self.send(build_request("tools/list", json!({}))).await.get_list_values("tools", "name")
    }

    /// Opens a session at revision 2025-11-25, and returns a client that sends its session ID.
    pub async fn initialize(&self) -> Self {
        let capabilities = json!({"elicitation": {}, "sampling": {}, "roots": {}});
        let params = json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": {"name": "test", "version": "1"}});
        let reply = self.send(build_request("initialize", params)).await;
        assert!(reply.json["result"]["protocolVersion"].is_string(), "{reply:?}");
        let client = self
            .with_header("mcp-session-id", reply.get_header("mcp-session-id"))
            .with_header("mcp-protocol-version", "2025-11-25");
        assert_eq!(client.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await.status, 202);
        client
    }

    pub fn session_id(&self) -> &str {
        self.headers["mcp-session-id"].to_str().unwrap()
    }
}

impl ResponseStream {
    pub fn request_id(&self) -> String {
        self.headers["x-request-id"].to_str().unwrap().to_owned()
    }

    /// Returns the next SSE event, or `None` if the stream has ended or failed.
    pub async fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.reader.next_event().unwrap() {
                return Some(event);
            }
            let frame =
                timeout(TEST_TIMEOUT, self.body.frame()).await.expect("timed out waiting for an SSE event")?.ok()?;
            self.reader.push(frame.into_data().unwrap_or_default());
        }
    }

    /// Returns the next JSON-RPC message, and skips events without data.
    pub async fn next_message(&mut self) -> Option<Value> {
        let next = async {
            loop {
                if let Some(data) = self.next_event().await?.data.filter(|data| !data.is_empty()) {
                    return Some(serde_json::from_slice(&data).unwrap());
                }
            }
        };
        timeout(TEST_TIMEOUT, next).await.expect("timed out waiting for an SSE event with data")
    }

    pub async fn try_collect(self) -> Result<Reply, BoxError> {
        let body =
            timeout(TEST_TIMEOUT, self.body.collect()).await.expect("timed out reading the response body")?.to_bytes();
        let mut reader = self.reader;
        reader.push(body.clone());
        let last = std::iter::from_fn(|| reader.next_event().unwrap()).filter_map(|event| event.data).last();
        let is_stream =
            self.headers.get("content-type").is_some_and(|content_type| content_type == "text/event-stream");
        let json = serde_json::from_slice(&if is_stream { last.unwrap_or_default() } else { body.clone() })
            .unwrap_or_default();
        Ok(Reply { status: self.status, headers: self.headers, text: String::from_utf8(body.to_vec())?, json })
    }
}

impl Reply {
    /// Returns the value of the header `name`, or an empty string if it is absent.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn request_id(&self) -> &str {
        self.get_header("x-request-id")
    }

    /// Returns callward's error object from a tool result, a JSON-RPC error or a REST error, or null if there is none.
    pub fn refusal(&self) -> &Value {
        let candidates = [&self.json["result"]["_meta"]["callward/refusal"], &self.json["error"]["data"], &self.json];
        candidates.into_iter().find(|error| error["error_type"].is_string()).unwrap_or(&Value::Null)
    }

    /// Returns callward's error type, or `allowed` for a success. Panics on any other response.
    #[track_caller]
    pub fn outcome(&self) -> &str {
        self.refusal()["error_type"].as_str().unwrap_or_else(|| {
            assert!(
                self.status / 100 == 2 && self.json["error"].is_null(),
                "neither a success nor a refusal: {self:?}"
            );
            "allowed"
        })
    }

    /// Returns the text of the first content block of a tool result.
    #[track_caller]
    pub fn content(&self) -> &str {
        self.json["result"]["content"][0]["text"]
            .as_str()
            .unwrap_or_else(|| panic!("expected a text block, got {self:?}"))
    }

    /// Returns the field `key` of each item of the array `list` in the result.
    #[track_caller]
    pub fn get_list_values(&self, list: &str, key: &str) -> Vec<String> {
        let items = self.json["result"][list]
            .as_array()
            .unwrap_or_else(|| panic!("expected the array `result.{list}`, got {self:?}"));
        items.iter().map(|item| item[key].as_str().unwrap().to_owned()).collect()
    }
}
