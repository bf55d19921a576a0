//! State in the store across restarts, secret rotations and failovers.

mod clock_steps;
mod ended_sessions;
mod redis_durability;
mod released_data;
mod restarts;
mod rotation;

use crate::harness::*;

const ALLOWED: &str = "allowed";
const LIMITED: &str = "rate_limit_exceeded";

/// The phases of the documented rotation, in order.
#[derive(Clone, Copy, Debug)]
enum Phase {
    OldOnly,
    OldThenNew,
    NewThenOld,
    NewOnly,
}

/// Returns `setup` with the secrets of `phase`. The old secret is the one that `setup` was created with.
fn configure_phase(setup: Setup, phase: Phase) -> Setup {
    setup.write("new.key", "the new secret, which is only for tests");
    let (current, previous) = match phase {
        Phase::OldOnly => ("secret.key", json!([])),
        Phase::OldThenNew => ("secret.key", json!(["new.key"])),
        Phase::NewThenOld => ("new.key", json!(["secret.key"])),
        Phase::NewOnly => ("new.key", json!([])),
    };
    setup.with_config("secret_file", json!(current)).with_config("previous_secret_files", previous)
}

async fn call_with_key(sidecar: &Sidecar, key: &str) -> Reply {
    sidecar.create_client("u", "").with_header("idempotency-key", key).call_tool("echo", json!({"key": key})).await
}

async fn get_outcome(sidecar: &Sidecar, tool: &str) -> String {
    sidecar.create_client("u", "").call_tool(tool, json!({})).await.outcome().to_owned()
}

/// Returns how often the upstream ran the call of [`call_with_key`] for `key`.
fn count_runs(mock: &Mock, key: &str) -> usize {
    mock.calls().iter().filter(|request| request.arguments()["key"] == key).count()
}

/// Starts an upstream whose tools `echo` and `limited` return their arguments as structured content.
async fn start_upstream() -> Mock {
    let mock = Mock::start_with_call_script(|request| {
        reply_with_result(request, json!({"content": [], "structuredContent": request.arguments()}))
    })
    .await;
    mock.with_tool_names(&["echo", "limited"])
}

async fn save_result(sidecar: &Sidecar, value: &str) {
    let body = json!({"tool_id": "echo", "context_id": "c", "save_as": "saved", "arguments": {"value": value}});
    let reply = sidecar.create_client("u", "").with_path("/mcp/invoke").send(body).await;
    assert_eq!((reply.status, &reply.json["save_error"]), (200, &Value::Null));
}

/// Returns the value of the last [`save_result`], or null.
async fn load_result(sidecar: &Sidecar) -> Value {
    let body = json!({"tool_id": "echo", "context_id": "c", "arguments": {"value": "{{saved.value}}"}});
    sidecar.create_client("u", "").with_path("/mcp/invoke").send(body).await.json["result"]["value"].clone()
}
