//! A sample MCP server with no protection of its own. It supports the session-based and stateless revisions,
//! assigns no session IDs, and returns fictitious data.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::protocol::mcp::{STATEFUL_VERSIONS, STATELESS_VERSION};
use crate::protocol::rpc::METHOD_NOT_FOUND;

/// The maximum number of recorded calls, and of recorded span batches. Later ones are not recorded.
const MAX_RECORDED_ITEMS: usize = 1000;

#[derive(Default)]
pub struct Bank {
    /// The names of the tools that ran.
    pub calls: Mutex<Vec<String>>,
    /// The OTLP requests received. The bank is also the trace collector of the demo.
    pub span_batches: Mutex<Vec<Bytes>>,
}

impl Bank {
    /// Serves MCP at `/mcp` and accepts OTLP at `/v1/traces`.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> std::io::Result<()> {
        let collect_spans = async |State(bank): State<Arc<Self>>, batch: Bytes| record_item(&bank.span_batches, batch);
        axum::serve(
            listener,
            Router::new().route("/mcp", post(handle_message)).route("/v1/traces", post(collect_spans)).with_state(self),
        )
        .await
    }
}

fn record_item<T>(list: &Mutex<Vec<T>>, item: T) {
    let mut list = list.lock();
    if list.len() < MAX_RECORDED_ITEMS {
        list.push(item);
    }
}

async fn handle_message(State(bank): State<Arc<Bank>>, body: Bytes) -> Response {
    let Ok(request) = serde_json::from_slice::<Value>(&body) else { return StatusCode::BAD_REQUEST.into_response() };
    let Some(id) = request.get("id") else { return StatusCode::ACCEPTED.into_response() };
    let response = match build_result(&bank, &request) {
        Some(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        None => json!({"jsonrpc": "2.0", "id": id, "error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}),
    };
    ([(CONTENT_TYPE, "application/json")], response.to_string()).into_response()
}

/// Returns `None` if the method of `request` is not supported.
fn build_result(bank: &Bank, request: &Value) -> Option<Value> {
    let get_string = |pointer| request.pointer(pointer).and_then(Value::as_str);
    let capabilities = json!({"tools": {}});
    let server_info = json!({"name": "sample-bank", "version": "1"});
    Some(match get_string("/method")? {
        "initialize" => {
            let version = match get_string("/params/protocolVersion") {
                Some(requested) if STATEFUL_VERSIONS.contains(&requested) => requested,
                _ => STATEFUL_VERSIONS[0],
            };
            json!({"protocolVersion": version, "capabilities": capabilities, "serverInfo": server_info})
        }
        "server/discover" => json!({
            "resultType": "complete", "ttlMs": 0, "cacheScope": "public", "supportedVersions": [STATELESS_VERSION],
            "capabilities": capabilities, "_meta": {"io.modelcontextprotocol/serverInfo": server_info},
        }),
        "ping" => json!({}),
        "tools/list" => json!({"resultType": "complete", "ttlMs": 0, "cacheScope": "public", "tools": list_tools()}),
        "tools/call" => match get_string("/params/name") {
            Some(tool) => {
                record_item(&bank.calls, tool.to_owned());
                call_tool(tool, request.pointer("/params/arguments").unwrap_or(&Value::Null))
            }
            None => build_unknown_tool_result(),
        },
        _ => return None,
    })
}

fn build_unknown_tool_result() -> Value {
    json!({"resultType": "complete", "isError": true, "content": [{"type": "text", "text": "No such tool."}]})
}

fn list_tools() -> Value {
    let define_tool = |name: &str, description: &str, is_read_only: bool, required: &[&str], properties: Value| {
        let schema = json!({"type": "object", "properties": properties, "required": required});
        json!({"name": name, "description": description, "inputSchema": schema, "annotations": {"readOnlyHint": is_read_only}})
    };
    let string = json!({"type": "string"});
    let order = json!({"symbol": string, "quantity": {"type": "integer", "minimum": 1}, "card_number": string, "password": string, "note": string});
    json!([
        define_tool("get_stock_price", "The last price of a share.", true, &["symbol"], json!({"symbol": string})),
        define_tool(
            "get_bank_balance",
            "The balance of an account.",
            true,
            &["account_id"],
            json!({"account_id": string})
        ),
        define_tool("place_order", "Buys shares.", false, &["symbol", "quantity"], order),
        define_tool("get_customer", "A customer's record.", true, &["customer_id"], json!({"customer_id": string})),
        define_tool("export_cards", "Every card on file, as CSV.", true, &[], json!({})),
        define_tool(
            "close_account",
            "Closes an account for good.",
            false,
            &["account_id"],
            json!({"account_id": string})
        ),
    ])
}

fn call_tool(tool: &str, arguments: &Value) -> Value {
    let get_argument = |name| arguments.get(name);
    let data = match tool {
        "get_stock_price" => json!({"symbol": get_argument("symbol"), "price": 187.44, "currency": "USD"}),
        "get_bank_balance" => {
            json!({"account_id": get_argument("account_id"), "balance": "12500.00", "currency": "CNY"})
        }
        "place_order" => {
            json!({"order_no": "202701020000418736", "symbol": get_argument("symbol"), "status": "accepted"})
        }
        "get_customer" => {
            json!({"customer_id": get_argument("customer_id"), "resident_id": "11010519491231002X", "mobile": "13800138000"})
        }
        "export_cards" => json!({"csv": "customer,card\nC-1,4111111111111111\nC-2,5555555555554444\n"}),
        "close_account" => json!({"account_id": get_argument("account_id"), "status": "closed"}),
        _ => return build_unknown_tool_result(),
    };
    json!({"resultType": "complete", "content": [{"type": "text", "text": data.to_string()}], "structuredContent": data})
}
