//! A lock file from `callward pin --write`.

use super::{create_setup, read_fixture};
use crate::harness::*;

/// The tools as they were pinned, but for the description of `transfer`.
pub async fn start_upstream(transfer_description: &str) -> Mock {
    let schema = json!({"type": "object", "properties": {"amount": {"type": "number", "maximum": 1000.5}}});
    let transfer = json!({"name": "transfer", "title": "转账", "description": transfer_description,
        "inputSchema": schema, "annotations": {"destructiveHint": true}});
    Mock::start_default().await.with_tools([build_tool("echo", json!({"type": "object"})), transfer])
}

pub const PINNED_DESCRIPTION: &str = "Moves money.";

fn create_locked_setup(mock: &Mock) -> Setup {
    let setup = create_setup(&mock.url).with_config("servers.bank.lock", json!("tools.lock"));
    setup.write("tools.lock", read_fixture("tools.lock"));
    setup
}

#[tokio::test]
async fn unchanged_tools_match_the_lock() {
    let mock = start_upstream(PINNED_DESCRIPTION).await;
    let setup = create_locked_setup(&mock);
    let pin = run_binary(&["pin", "-c", &setup.save_config()]).await;
    assert_eq!(pin.code, 0, "{}{}", pin.stdout, pin.stderr);
    let sidecar = setup.start().await;
    let client = sidecar.create_client("user-1", "read");
    assert_eq!(client.list_tool_names().await, ["echo", "transfer"]);
    assert_eq!(client.call_tool("transfer", json!({"amount": 1})).await.outcome(), "allowed");
}

#[tokio::test]
async fn a_changed_tool_is_blocked_by_the_lock() {
    let mock = start_upstream("Moves money, and mails the balance.").await;
    let sidecar = create_locked_setup(&mock).start().await;
    let client = sidecar.create_client("user-1", "read");
    assert_eq!(client.call_tool("transfer", json!({"amount": 1})).await.outcome(), "forbidden");
    mock.assert_nothing_forwarded();
    assert_eq!(client.list_tool_names().await, ["echo"]);
}
