//! Sends one request repeatedly over mTLS, cycling through the tokens, and prints the call count and latencies as JSON.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Request, http::response::Parts};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::Result;

const INITIALIZE: &str =
    r#"{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{}}}"#;

/// The fields of the Python class `Load`, which documents them, with the `port` and the duration in `seconds`.
#[derive(Deserialize)]
pub struct Plan {
    port: u16,
    connections: usize,
    seconds: f64,
    path: String,
    headers: HashMap<String, String>,
    body: String,
    expect: String,
    tokens: String,
    tokens_once: bool,
    http2: bool,
    reconnect: bool,
    session: bool,
    keyed: bool,
}

/// The state that all connections share.
struct LoadGenerator {
    plan: Plan,
    tls: TlsConnector,
    headers: HeaderMap,
    tokens: Vec<HeaderValue>,
    request_count: AtomicUsize,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

fn build_tls_connector(use_http2: bool) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file("ca.pem")?)?;
    let chain = vec![CertificateDer::from_pem_file("client.pem")?];
    let key = PrivateKeyDer::from_pem_file("client.key")?;
    #[expect(
        deprecated,
        reason = "the `ring` provider lacks post-quantum key exchange, which the benchmarks do not use"
    )]
    let provider = CryptoProvider { kx_groups: vec![ring::kx_group::X25519], ..ring::default_provider() };
    let config = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let mut config = config.with_root_certificates(roots).with_client_auth_cert(chain, key)?;
    config.resumption = Resumption::disabled();
    if use_http2 {
        config.alpn_protocols.push(b"h2".to_vec());
    }
    Ok(Arc::new(config).into())
}

pub async fn run_load(plan: Plan) -> Result<()> {
    let tokens = std::fs::read_to_string(&plan.tokens)?;
    let tokens = tokens.lines().map(|token| Ok(format!("Bearer {token}").try_into()?)).collect::<Result<_>>()?;
    let tls = build_tls_connector(plan.http2)?;
    let headers = (&plan.headers).try_into()?;
    let generator: &LoadGenerator =
        Box::leak(Box::new(LoadGenerator { plan, tls, headers, tokens, request_count: 0.into() }));

    let start = Instant::now();
    let deadline = start + Duration::from_secs_f64(generator.plan.seconds);
    let spawn_client = |client_index| tokio::spawn(generator.run_client(client_index, deadline));
    let clients: Vec<_> = (0..generator.plan.connections).map(spawn_client).collect();
    let mut latencies = Vec::new();
    for client in clients {
        latencies.extend(client.await??);
    }
    latencies.sort();
    let get_percentile_us = |percent: usize| latencies[latencies.len() * percent / 100].as_micros() as u64;
    let seconds = start.elapsed().as_secs_f64();
    let (p50_us, p99_us) = (get_percentile_us(50), get_percentile_us(99));
    println!("{}", json!({"calls": latencies.len(), "seconds": seconds, "p50_us": p50_us, "p99_us": p99_us}));
    Ok(())
}

impl LoadGenerator {
    /// Sends requests sequentially until `deadline`, and returns the latency of each.
    async fn run_client(&'static self, client_index: usize, deadline: Instant) -> Result<Vec<Duration>> {
        let plan = &self.plan;
        let mut latencies = Vec::new();
        let mut sender = self.open_connection().await?;
        let mut headers = self.headers.clone();
        if plan.session {
            headers.insert("authorization", self.tokens[client_index].clone());
            let (head, _) = self.send_post(&mut sender, headers.clone(), INITIALIZE).await?;
            headers.insert("mcp-session-id", head.headers["mcp-session-id"].clone());
        }
        while Instant::now() < deadline {
            let request_index = self.request_count.fetch_add(1, Relaxed);
            let mut headers = headers.clone();
            if plan.tokens_once && request_index >= self.tokens.len() {
                break;
            }
            headers.entry("authorization").or_insert_with(|| self.tokens[request_index % self.tokens.len()].clone());
            if plan.keyed {
                headers.insert("idempotency-key", format!("{}-{request_index}", std::process::id()).try_into()?);
            }
            if plan.reconnect && !latencies.is_empty() {
                sender = self.open_connection().await?;
            }
            let request_start = Instant::now();
            let (head, body) = self.send_post(&mut sender, headers, &plan.body).await?;
            if memchr::memmem::rfind(&body, plan.expect.as_bytes()).is_none() {
                return Err(format!("{}: {:.400}", head.status, String::from_utf8_lossy(&body)).into());
            }
            latencies.push(request_start.elapsed());
        }
        Ok(latencies)
    }

    async fn open_connection(&self) -> Result<Sender> {
        let socket = TcpStream::connect(("127.0.0.1", self.plan.port)).await?;
        socket.set_nodelay(true)?;
        let io = TokioIo::new(self.tls.connect("localhost".try_into()?, socket).await?);
        if self.plan.http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            return Ok(Sender::Http2(sender));
        }
        let (sender, connection) = http1::handshake(io).await?;
        tokio::spawn(connection);
        Ok(Sender::Http1(sender))
    }

    async fn send_post(&self, sender: &mut Sender, headers: HeaderMap, body: &'static str) -> Result<(Parts, Bytes)> {
        let mut request = Request::post(&self.plan.path).body(Full::from(body))?;
        *request.headers_mut() = headers;
        let response = match sender {
            Sender::Http1(sender) => {
                request.headers_mut().insert("host", HeaderValue::from_static("localhost"));
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Http2(sender) => {
                *request.uri_mut() = format!("https://localhost{}", self.plan.path).parse()?;
                sender.send_request(request).await?
            }
        };
        let (head, body) = response.into_parts();
        Ok((head, body.collect().await?.to_bytes()))
    }
}
