//! The admin listener serves health, readiness and metrics over plain HTTP. It does not run on the worker threads.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 256;
/// The maximum lifetime of a connection, which carries one request.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const OPEN_METRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The reason for which `/readyz` returns 503.
#[derive(Debug, thiserror::Error)]
pub enum NotReady {
    #[error("shutting down")]
    ShuttingDown,
    #[error("the audit log cannot be written")]
    AuditLog,
    #[error("no issuer has keys")]
    NoKeys,
    #[error("the store is not available")]
    Store,
}

#[async_trait]
pub trait Health: Send + Sync {
    async fn readiness(&self) -> Result<(), NotReady>;

    fn metrics(&self) -> String;
}

pub async fn serve_admin(socket: TcpListener, health: Arc<dyn Health>) {
    type Shared = State<Arc<dyn Health>>;
    let ready = async |State(health): Shared| match health.readiness().await {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n")),
    };
    let router = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route(
            "/metrics",
            get(async |State(health): Shared| ([(CONTENT_TYPE, OPEN_METRICS_CONTENT_TYPE)], health.metrics())),
        )
        .with_state(health);
    let semaphore = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = semaphore.clone().acquire_owned().await {
        let Ok((stream, _)) = socket.accept().await else {
            tokio::time::sleep(super::ACCEPT_BACKOFF).await;
            continue;
        };
        let service = TowerToHyperService::new(router.clone());
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { drop((tokio::time::timeout(CONNECTION_TIMEOUT, connection).await, permit)) });
    }
}
