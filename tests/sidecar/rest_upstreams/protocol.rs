//! The MCP methods that the adapter implements.

use callward::protocol::mcp::Method;
use callward::protocol::rpc;
use callward::types::Executed;
use callward::upstream::SessionState::{Stateful, Stateless};
use callward::upstream::{Payload, UpstreamAction};
use serde_json::json;

use super::adapter::TestAdapter;

#[test]
fn handshake_and_error_codes_follow_the_protocol_revision() {
    let (server, backend) = TestAdapter::with_route(&[], json!({"request": "GET /"}));
    let ask = |era, method, params: &str| server.request(era, method, params).unwrap();

    for (requested, negotiated) in [("2025-06-18", "2025-06-18"), ("2024-01-01", "2025-11-25")] {
        let (_, reply) = ask(Stateful(None), Method::Initialize, &json!({"protocolVersion": requested}).to_string());
        assert_eq!(reply["result"]["protocolVersion"], negotiated);
    }
    assert_eq!(ask(Stateful(None), Method::Ping, "{}").1["result"], json!({}));
    for method in [Method::Discover, Method::ListTools] {
        let result = &ask(Stateless, method, "{}").1["result"];
        assert_eq!(
            json!([result["resultType"], result["ttlMs"], result["cacheScope"]]),
            json!(["complete", 0, "private"])
        );
    }
    for (era, method, params, status, code) in [
        (Stateless, Method::Ping, "{}", 404, -32601),
        (Stateless, Method::Initialize, "{}", 404, -32601),
        (Stateless, Method::ListPrompts, "{}", 404, -32601),
        (Stateful(None), Method::ListPrompts, "{}", 200, -32601),
        (Stateless, Method::ListTools, r#"{"cursor":"2"}"#, 200, -32602),
        (
            Stateless,
            Method::Discover,
            r#"{"_meta":{"io.modelcontextprotocol/protocolVersion":"2099-01-01"}}"#,
            400,
            -32022,
        ),
    ] {
        let (actual, reply) = ask(era, method, params);
        assert_eq!((actual, &reply["error"]["code"]), (status, &json!(code)), "{method:?} {params}");
    }
    for params in [r#"{"name":"other"}"#, r#"{"name":"t","arguments":[]}"#] {
        assert_eq!(server.request(Stateless, Method::CallTool, params).unwrap_err().executed, Executed::No);
    }

    let body = rpc::build_notification(Method::Initialized.name(), "{}");
    let notification = UpstreamAction::Post(Payload { method: Some(Method::Initialized), body });
    for (verb, status) in [(notification, 202), (UpstreamAction::Listen, 405), (UpstreamAction::EndSession, 405)] {
        assert_eq!(server.send(verb, Stateful(None)).unwrap(), (status, String::new()));
    }
    backend.assert_no_requests();
}
