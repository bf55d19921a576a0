//! A loopback HTTP server for which the test writes each response, to produce cases that real servers cannot on demand.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

use super::process::TEST_TIMEOUT;

trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

pub struct ScriptedServer {
    pub origin: String,
    requests: Receiver<Request>,
}

/// Dropping this closes the connection.
pub struct Request {
    /// The method and path, such as `POST /mcp`.
    pub line: String,
    pub certificate: Option<Vec<u8>>,
    headers: HashMap<String, String>,
    body: Vec<u8>,
    socket: Box<dyn Socket>,
}

impl ScriptedServer {
    pub fn start_plaintext() -> Self {
        Self::start(None)
    }

    pub fn start(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let origin = format!("{scheme}://{}", listener.local_addr().unwrap());
        let (sender, requests) = channel();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (sender, tls) = (sender.clone(), tls.clone());
                std::thread::spawn(move || Request::accept(socket, tls).and_then(|request| sender.send(request).ok()));
            }
        });
        Self { origin, requests }
    }

    pub fn url(&self) -> String {
        format!("{}/mcp", self.origin)
    }

    /// The origin of this server with an IPv4-mapped address, which callward does not treat as loopback.
    pub fn non_loopback_origin(&self) -> String {
        self.origin.replace("127.0.0.1", "[::ffff:127.0.0.1]")
    }

    pub fn receive_request(&self) -> Request {
        self.requests.recv_timeout(TEST_TIMEOUT).expect("a request")
    }

    #[track_caller]
    pub fn expect_request(&self, line: &str) -> Request {
        let request = self.receive_request();
        assert_eq!(request.line, line);
        request
    }

    /// Returns the next request, which must be a JSON-RPC message with this method.
    #[track_caller]
    pub fn expect_message(&self, method: &str) -> Request {
        let request = self.expect_request("POST /mcp");
        assert_eq!(request.json()["method"], method);
        request
    }

    #[track_caller]
    pub fn assert_no_request(&self) {
        assert_eq!(self.requests.try_recv().ok().map(|request| request.line), None);
    }
}

impl Request {
    fn accept(mut socket: TcpStream, tls: Option<Arc<ServerConfig>>) -> Option<Self> {
        socket.set_read_timeout(Some(TEST_TIMEOUT)).ok()?;
        let Some(tls) = tls else { return Self::read(Box::new(socket), None) };
        let mut connection = ServerConnection::new(tls).ok()?;
        connection.complete_io(&mut socket).ok()?;
        let certificate = connection.peer_certificates().map(|chain| chain[0].to_vec());
        Self::read(Box::new(StreamOwned::new(connection, socket)), certificate)
    }

    fn read(socket: Box<dyn Socket>, certificate: Option<Vec<u8>>) -> Option<Self> {
        let mut reader = BufReader::new(socket);
        let mut head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let line = head.next()?.strip_suffix(" HTTP/1.1")?.to_owned();
        let parse_header =
            |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let headers: HashMap<_, _> = head.filter_map(parse_header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body).ok()?;
        Some(Self { line, certificate, headers, body, socket: reader.into_inner() })
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn get_form_field(&self, name: &str) -> Option<String> {
        url::form_urlencoded::parse(&self.body).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    /// `headers` are complete lines that end in CRLF.
    pub fn send_raw_response(mut self, status: u16, headers: &str, body: &str) {
        let length = body.len();
        self.write(&format!(
            "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n{body}"
        ));
    }

    /// Sends `body` on several lines. The bridge must remove the line breaks for stdio.
    pub fn send_json(self, status: u16, body: Value) {
        self.send_raw_response(status, "content-type: application/json\r\n", &format!("{body:#}"));
    }

    pub fn send_result(self, result: Value) {
        let id = self.json()["id"].clone();
        self.send_json(200, serde_json::json!({"jsonrpc": "2.0", "id": id, "result": result}));
    }

    pub fn start_stream(mut self, events: &str) -> Self {
        self.write(&format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\n\r\n{events}"));
        self
    }

    pub fn write(&mut self, text: &str) {
        self.socket.write_all(text.as_bytes()).and_then(|()| self.socket.flush()).unwrap();
    }

    pub fn wait_for_disconnect(mut self) {
        let outcome = self.socket.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{outcome:?}");
    }
}
