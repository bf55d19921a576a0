//! Serves a mock over TLS.

use std::sync::Arc;

use callward::net::{get_crypto_provider, pem};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;

use crate::harness::{Mock, Setup};

/// Serves `mock` with the server certificate of `setup`, and returns the port.
pub async fn serve_tls(mock: &Mock, setup: &Setup) -> u16 {
    start_listener(mock, setup, false).await
}

/// Serves `mock` only to clients that have a certificate from the CA of `setup`, and returns the port.
pub async fn serve_mutual_tls(mock: &Mock, setup: &Setup) -> u16 {
    start_listener(mock, setup, true).await
}

async fn start_listener(mock: &Mock, setup: &Setup, requires_client_certificate: bool) -> u16 {
    let verifier = WebPkiClientVerifier::builder_with_provider(
        pem::read_root_store(&setup.get_path("ca.pem")).unwrap().into(),
        get_crypto_provider(),
    );
    let verifier =
        if requires_client_certificate { verifier } else { verifier.allow_unauthenticated() }.build().unwrap();
    let (chain, key) = (
        pem::read_certificates(&setup.get_path("server.pem")).unwrap(),
        pem::read_private_key(&setup.get_path("server.key")).unwrap(),
    );
    let builder =
        ServerConfig::builder_with_provider(get_crypto_provider()).with_safe_default_protocol_versions().unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(
        builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).unwrap(),
    ));
    let (socket, state) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), mock.state.clone());
    let port = socket.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                tokio::spawn(state.clone().serve(stream));
            }
        }
    });
    port
}
