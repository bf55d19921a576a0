//! The HTTP API: routes each request to its server and endpoint, and renders the pipeline's output.

mod body;
mod cors;
mod endpoint;
mod error_response;
mod handler;
mod mcp;
mod rest;
mod throttle;
mod virtual_server;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use async_trait::async_trait;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use axum::routing::any;
use tower_service::Service;

pub use endpoint::list_paths;
pub use virtual_server::{BodyLimits, ScopeRefusal, VirtualServer, VirtualServerSettings};

use crate::audit::Recorder;
use crate::authn::unauthenticated_error;
use crate::pipeline::{Reauthenticator, Server};
use crate::types::{Caller, ErrorType, Malformed, Peer, RequestError};

pub struct Api {
    recorder: Arc<Recorder>,
    routes: ArcSwap<Routes>,
    is_shutting_down: AtomicBool,
}

#[derive(Default)]
struct Routes {
    router: Router,
    virtual_servers: HashMap<Arc<str>, Arc<VirtualServer>>,
}

impl Routes {
    fn get_virtual_server(&self, name: &str) -> Result<&Arc<VirtualServer>, RequestError> {
        self.virtual_servers.get(name).ok_or_else(|| ErrorType::Forbidden.to_error("This server is no longer served."))
    }
}

impl Api {
    pub fn new(recorder: Arc<Recorder>) -> Arc<Self> {
        Arc::new(Self { recorder, routes: ArcSwap::default(), is_shutting_down: AtomicBool::new(false) })
    }

    /// Serves `servers` from the next request on, also on open connections. The configuration has checked that their
    /// paths do not overlap.
    pub fn publish_servers(self: &Arc<Self>, servers: Vec<VirtualServer>) {
        let is_only_server = servers.len() == 1;
        let mut router = Router::new().without_v07_checks();
        let mut virtual_servers = HashMap::new();
        for virtual_server in servers.into_iter().map(Arc::new) {
            for (path, endpoint) in endpoint::list_routes(&virtual_server.settings, is_only_server) {
                let api = self.clone();
                let virtual_server = virtual_server.clone();
                let handler = move |request| handler::handle_request(endpoint, api, virtual_server, request);
                router = router.route(&path, any(handler));
            }
            virtual_servers.insert(virtual_server.server.name.clone(), virtual_server);
        }
        let api = self.clone();
        let router = router.fallback(async move |request: Request| {
            let peer = request.extensions().get().cloned();
            api.handle_unknown_path(peer).await
        });
        self.routes.store(Arc::new(Routes { router: router.with_state(()), virtual_servers }));
    }

    pub fn handle_request(
        &self,
        peer: Arc<Peer>,
        mut request: Request<hyper::body::Incoming>,
    ) -> impl Future<Output = Response> + use<> {
        request.extensions_mut().insert(peer);
        let future = self.routes.load().router.clone().call(request.map(Body::new));
        async {
            let Ok(response) = future.await;
            response
        }
    }

    async fn handle_unknown_path(&self, peer: Option<Arc<Peer>>) -> Response {
        let response =
            self.reject_request(peer.clone(), Malformed::Path.to_error("There is no server at this path.")).await;
        // All servers share one authenticator, which holds the counters of the throttle.
        let any_server = self.routes.load().virtual_servers.values().next().cloned();
        if let (Some(virtual_server), Some(peer)) = (any_server, peer) {
            throttle::throttle_refusal(&virtual_server, &peer, None).await;
        }
        response
    }

    /// Records and renders `error` for a request that reaches no server.
    pub async fn reject_request(&self, peer: Option<Arc<Peer>>, error: RequestError) -> Response {
        handler::reject_unrouted(&self.recorder, peer, error).await
    }

    pub fn begin_shutdown(&self) {
        self.is_shutting_down.store(true, Relaxed);
    }
}

#[async_trait]
impl Reauthenticator for Api {
    async fn reauthenticate(&self, server_name: &str, caller: &Caller, peer: &Peer) -> Result<(), RequestError> {
        let virtual_server = self.routes.load().get_virtual_server(server_name)?.clone();
        let audience = &virtual_server.settings.audience;
        virtual_server
            .authenticator
            .validate_token(&caller.authorization, audience, peer)
            .await
            .map_err(|error| unauthenticated_error(error.to_string()))?;
        Ok(())
    }

    fn get_server(&self, server_name: &str) -> Result<Arc<Server>, RequestError> {
        Ok(self.routes.load().get_virtual_server(server_name)?.server.clone())
    }

    fn is_shutting_down(&self) -> bool {
        self.is_shutting_down.load(Relaxed)
    }
}
