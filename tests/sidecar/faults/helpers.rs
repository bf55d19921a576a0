//! Helpers that the fault tests share.

use axum::response::Response;
use callward::dev::IssuedCertificate;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::harness::*;

pub const MIB: usize = 1 << 20;

/// Longer than any test runs.
pub const FOREVER_MS: u64 = 3_600_000;

/// A policy with no rate limit, and with a timeout that no test reaches.
pub const UNLIMITED_POLICY: &str = "{defaults: {rate_limit: none, timeout: 10m}, tools: {'*': {anyone: true}}}";

/// `echo` responds at once, `stuck` never, `stream` under the test's control, and `large` with about `bytes` bytes.
pub async fn start_upstream() -> Mock {
    let mock = Mock::start_with_call_script(|seen| match seen.tool() {
        "stuck" => Some(Mock::delay_response(FOREVER_MS, build_raw_reply(500, "text/plain", ""))),
        "stream" => Mock::open_manual_stream(),
        "large" => Some(create_padded_response(seen, "done")),
        _ => None,
    });
    mock.await.with_tool_names(&["echo", "stuck", "stream", "large"])
}

/// Pads the response with white space, which a debug build scans quickly.
pub fn create_padded_response(seen: &RecordedRequest, text: &str) -> Response {
    let padding = " ".repeat(seen.arguments()["bytes"].as_u64().unwrap() as usize);
    build_raw_reply(200, "application/json", format!("{}{padding}", seen.build_response(build_text_result(text))))
}

/// Limits memory and CPU time, so that a broken limit in callward kills the process and does not exhaust the machine.
pub async fn start_with_resource_limits(setup: Setup) -> Sidecar {
    Sidecar::start(setup, &["prlimit", &format!("--data={}", 512 * MIB), "--cpu=60"]).await
}

pub async fn start_with_limits(mock: &Mock, limits: Value) -> (Sidecar, Client) {
    let sidecar =
        start_with_resource_limits(Setup::new(&mock.url, UNLIMITED_POLICY).with_config("limits", limits)).await;
    let client = sidecar.create_client("user-1", "read");
    (sidecar, client)
}

/// Returns a client with a different user and a different certificate.
pub fn create_other_client(sidecar: &Sidecar) -> Client {
    let identity: IssuedCertificate =
        sidecar.setup.authority.issue_certificate(&["other-client.test"], |_| {}).unwrap();
    sidecar.create_client("other-user", "read").with_identity(Some(identity))
}

/// Spawns a call in `calls`. Dropping `calls` closes the connection.
pub fn spawn_call(calls: &mut tokio::task::JoinSet<Option<Reply>>, client: &Client, tool: &str) {
    let (client, body) = (client.clone(), build_call(tool, json!({})).to_string());
    calls.spawn(async move { client.try_post(body).await.ok() });
}

pub async fn call_echo(client: &Client) -> Reply {
    client.call_tool("echo", json!({})).await
}

pub async fn assert_serves(client: &Client) {
    let reply = call_echo(client).await;
    assert_eq!(reply.outcome(), "allowed", "{}", reply.text);
}

pub async fn wait_until_serving(client: &Client) {
    let body = build_call("echo", json!({})).to_string();
    wait_until("a call to pass", async || {
        client.try_post(body.clone()).await.is_ok_and(|it| it.outcome() == "allowed")
    })
    .await;
}

pub async fn wait_for_gauge(sidecar: &Sidecar, name: &str, value: usize) {
    let sample = format!("callward_{name} ");
    wait_until(&format!("{name} to be {value}"), async || sidecar.sum_metric(&[&sample]).await == value as f64).await;
}

/// Asserts that both the response and the audit record have `error_type` and `executed`.
#[track_caller]
pub fn assert_refused(sidecar: &Sidecar, reply: &Reply, error_type: &str, executed: &str) {
    assert_eq!((reply.outcome(), reply.refusal()["executed"].as_str()), (error_type, Some(executed)), "{reply:?}");
    let record = sidecar.get_record(reply.request_id());
    assert_eq!((&record["error_type"], &record["executed"]), (&json!(error_type), &json!(executed)), "{record}");
}

pub async fn assert_log_verifies(setup: &Setup) {
    assert_logs_verify(setup, &["audit.jsonl"]).await;
}

pub async fn assert_logs_verify(setup: &Setup, names: &[&str]) {
    let (config, logs) = (setup.save_config(), names.iter().map(|name| setup.get_path(name)).collect::<Vec<_>>());
    let arguments = ["audit", "verify", "-c", &config].into_iter().chain(logs.iter().map(|log| log.to_str().unwrap()));
    let output = run_binary(&arguments.collect::<Vec<_>>()).await;
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
}

/// Returns what was read until the peer closed or reset the connection.
pub async fn read_until_closed(mut socket: impl AsyncRead + Unpin) -> String {
    let mut bytes = Vec::new();
    drop(tokio::time::timeout(TEST_TIMEOUT, socket.read_to_end(&mut bytes)).await.expect("the connection stays open"));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Changes a resource limit of the running process. `limit` is a `prlimit` option, such as `--fsize=1000:`.
pub fn set_resource_limit(sidecar: &Sidecar, limit: &str) {
    let status = std::process::Command::new("prlimit").args([&format!("--pid={}", sidecar.child.id()), limit]).status();
    assert!(status.unwrap().success());
}
