//! Shared test infrastructure: configuration files, the callward process, a client, a mock upstream and real peers.
#![allow(dead_code, unused_imports, reason = "not every item has a user in every test")]

mod client;
mod collector;
mod messages;
mod mock;
mod peers;
#[path = "../../support/redis.rs"]
pub mod redis;
mod setup;
mod sidecar;

use std::time::{Duration, Instant};

pub use client::{Client, Reply, ResponseStream};
pub use collector::{Collector, Span};
pub use messages::{
    build_call, build_json_reply, build_raw_reply, build_request, build_sse_reply, build_text_result, build_tool,
    reply_with_result, to_stateless,
};
pub use mock::{Mock, RecordedRequest, Stream};
pub use peers::{Peer, SDKS, Sdk, get_launcher_path, get_peer_script_path};
pub use serde_json::{Value, json};
pub use setup::{AUDIENCE, ISSUER, Setup, get_unix_time};
pub use sidecar::{CommandOutput, Sidecar, get_binary_path, run_binary};

/// These numbers are synthetic. The card number and the resident ID have valid checksums.
pub const CARD: &str = "4111111111111111";
pub const RESIDENT_ID: &str = "11010519491231002X";
pub const MOBILE: &str = "13800138000";

/// A policy that allows every caller to call every tool.
pub const OPEN_POLICY: &str = "tools: {'*': {anyone: true}}";

/// The timeout after which a wait fails its test. It only detects hangs; no test asserts a duration.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `poll` every 50 ms until it returns a value. Panics with `description` after the test timeout.
pub async fn wait_for_value<T>(description: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = poll().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {description}");
        sleep_ms(50).await;
    }
}

/// Waits until `condition` returns true. Panics with `description` after the test timeout.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    wait_for_value(description, async || condition().await.then_some(())).await;
}

pub async fn sleep_ms(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Returns a loopback port that is unused at the time of the call.
pub fn find_free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Starts callward with `policy` and the upstream `mock`. The returned client's token has the subject `user-1` and the
/// scope `read`.
pub async fn start_sidecar(mock: &Mock, policy: &str) -> (Sidecar, Client) {
    let sidecar = Setup::new(&mock.url, policy).start().await;
    let client = sidecar.create_client("user-1", "read");
    (sidecar, client)
}
