//! Handler errors and icons, as a server on the official Python SDK sends them.

use crate::harness::*;

#[tokio::test]
async fn handler_error_does_not_release_the_idempotency_key_for_any_status() {
    let server = Peer::start("python", "payments.py", &[]).await;
    let sidecar = Setup::new(&server.url(), OPEN_POLICY).start().await;
    let client = sidecar.create_client("u", "");
    let error_codes = [-32601, -32600, -32700, -32020, -32022, -32001, -32000];
    for error_code in error_codes {
        let client = client.with_header("idempotency-key", &error_code.to_string());
        let arguments = json!({"error_code": error_code});
        for _ in 0..2 {
            let reply = client.send(to_stateless(build_call("pay_and_fail", arguments.clone()))).await;
            assert_eq!(reply.json["error"]["code"], error_code);
            assert_eq!(reply.status == 404, error_code == -32601);
            assert_eq!(sidecar.get_record(reply.request_id())["executed"], "unknown");
        }
        assert_eq!(client.invoke_tool("pay_and_fail", arguments).await.json["executed"], "unknown");
    }
    assert_eq!(client.invoke_tool("count_payments", json!({})).await.json["result"]["result"], error_codes.len());
}

#[tokio::test]
async fn inline_icons_are_delivered_and_an_image_in_content_is_blocked() {
    let server = Peer::start("python", "payments.py", &[]).await;
    let sidecar = Setup::new(&server.url(), OPEN_POLICY).start().await;
    let steps = json!([
        {"op": "list_tools"},
        {"op": "call", "name": "count_payments"},
        {"op": "call", "name": "get_receipt_link"},
        {"op": "call", "name": "get_receipt_image"},
    ]);
    for sdk in SDKS.into_iter().filter(|sdk| sdk.name.starts_with("python")) {
        let outcomes = sdk.run(&sidecar, &sidecar.setup.issue_token("u", ""), steps.clone()).await;
        let is_png = |icons: &Value| icons[0]["src"].as_str().unwrap().starts_with("data:image/png;base64,iVBOR");
        assert!(is_png(&outcomes[0]["result"]["tools"][1]["icons"]), "{outcomes:?}");
        assert_eq!(outcomes[1]["result"]["structuredContent"]["result"], 0, "{outcomes:?}");
        assert!(is_png(&outcomes[2]["result"]["content"][0]["icons"]), "{outcomes:?}");
        assert_eq!(outcomes[3]["result"]["_meta"]["callward/refusal"]["error_type"], "output_sanitization_failed");
    }
}
