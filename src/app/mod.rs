//! Starts the components of a running process, reloads them, and shuts them down.

mod error;
mod health;
mod recording;
mod reload;
mod server_registry;
mod shutdown;
mod store;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;

pub use error::{BuildError, StartError};
pub use server_registry::create_upstream;
pub use shutdown::MAX_SHUTDOWN_OVERHEAD;

use self::health::AppState;
use self::server_registry::{ServerRegistry, ServerUpdate};
use crate::api::Api;
use crate::config::{Config, StaticConfig};
use crate::file_watch::{FileWatcher, Fingerprint, has_write_events};
use crate::listener::{Listener, Workers, serve_admin};
use crate::own_secrets::OwnSecrets;
use crate::pipeline::Services;
use crate::telemetry::log::ProcessLog;

const LISTEN_BACKLOG: u32 = 4096;

/// A running instance of callward. It installs a global tracing subscriber, so a process can have only one.
pub struct App {
    pub address: SocketAddr,
    config_path: PathBuf,
    watcher: FileWatcher,
    /// The SHA-256 of the configuration file that was last applied.
    file_hash: [u8; 32],
    static_config: StaticConfig,
    registry: ServerRegistry,
    status: Arc<AppState>,
    log: ProcessLog,
    workers: Workers,
    accepting: JoinHandle<()>,
    hangups: Signal,
}

impl App {
    /// Starts all components and begins to accept connections. `files` has the versions of the files that `config` was
    /// read from. The calling Tokio runtime runs the background tasks; requests run on the worker threads.
    pub async fn start(config_path: &Path, config: Config, files: Fingerprint) -> Result<Self, StartError> {
        let Config { static_config, tls, issuers, servers, own_secrets, file_hash } = config;
        let hangups = signal(SignalKind::hangup()).map_err(StartError::SignalHandler)?;
        // With a SIGXFSZ handler, a write past the file size limit fails instead of terminating the process.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())));
        let (socket, address) = bind_listener(static_config.listen)?;
        let admin = static_config.admin.map(bind_listener).transpose()?;
        let (recorder, log, had_truncated_line) = recording::start_recording(&static_config)?;

        let store = store::open_store(&static_config, &servers).await?;
        let secrets = (&static_config.audit.secret, static_config.audit.previous_secrets.as_slice());
        let services = Arc::new(Services::new(
            recorder.clone(),
            store,
            static_config.limits_fail_open,
            secrets,
            static_config.limits.reply,
            OwnSecrets::new(own_secrets),
        ));
        let api = Api::new(recorder.clone());
        let listener = Listener::new(
            tls.watch().map_err(BuildError::Tls)?,
            api.clone(),
            recorder.clone(),
            static_config.limits.connection,
            services.shutdown_barrier.clone(),
        );
        let status = Arc::new(AppState::new(services, api, Arc::new(listener)));
        let mut registry = ServerRegistry::new(status.clone(), &static_config, tls.clone());
        let updates = servers.into_iter().map(|config| ServerUpdate::Replace(Box::new(config)));
        registry.publish(Some((tls, issuers)), updates.collect())?;

        recorder.write_event("start", |fields| {
            fields.add_trusted("version", env!("CARGO_PKG_VERSION"));
            registry.add_hashes(fields);
            fields.add_json("after_torn_line", if had_truncated_line { b"true" } else { b"" });
        });
        log.write_line(recorder.audit.create_checkpoint().await.ok_or(StartError::AuditLog)?);
        if let Some((admin_socket, address)) = admin {
            tracing::info!(%address, "admin listening");
            tokio::spawn(serve_admin(admin_socket, status.clone()));
        }
        if cfg!(target_os = "linux") && !has_write_events() {
            tracing::warn!(
                "inotify is not available, so writes by other users are not detected; raise fs.inotify.max_user_instances"
            );
        }
        let workers = Workers::start(static_config.workers).map_err(StartError::Workers)?;
        let accepting = tokio::spawn(status.listener.clone().accept(socket, workers.clone()));
        tracing::info!(%address, "listening");
        Ok(Self {
            address,
            config_path: config_path.to_owned(),
            watcher: FileWatcher::new(files),
            file_hash,
            static_config,
            registry,
            status,
            log,
            workers,
            accepting,
            hangups,
        })
    }
}

/// Returns the listener and its bound address, which differs from `address` if that has port 0.
fn bind_listener(address: SocketAddr) -> Result<(TcpListener, SocketAddr), StartError> {
    let listen = || -> std::io::Result<_> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let bound_address = socket.local_addr()?;
        Ok((socket.listen(LISTEN_BACKLOG)?, bound_address))
    };
    listen().map_err(|cause| StartError::Listen { address, cause })
}
