//! A placeholder that cannot work is an error, and never an empty success.

use crate::harness::*;

fn create_setup(backend_url: &str, placeholder: &str) -> Setup {
    let routes = json!({"list": {"request": "GET /items", "result": {"ids": placeholder}}});
    let upstream = json!({"kind": "rest", "url": backend_url, "specs": "list.json", "routes": routes});
    let setup = Setup::new(backend_url, OPEN_POLICY).with_config("servers.bank.upstream", upstream);
    setup.write("list.json", r#"{"tool_id": "list"}"#);
    setup
}

#[tokio::test]
async fn check_refuses_wildcards_slices_filters_and_operators() {
    let check = async |placeholder| {
        run_binary(&["check", "-c", &create_setup("http://127.0.0.1:3001", placeholder).save_config()]).await
    };
    for placeholder in [
        "{body[*].id}",
        "{body.*.id}",
        "{body[-1]}",
        "{body[0:2]}",
        "{body[0..2]}",
        "{body[0,1]}",
        "{body['a','b']}",
        "{body[?(@.id)]}",
        "{body.a?.b}",
        "{body.id | upper}",
        "{body.a || body.b}",
        "{body.items.size()}",
        "{body.amount:.2f}",
        "{body.a + 1}",
        "id {token.groups[*]}",
    ] {
        let output = check(placeholder).await;
        assert!(output.code == 2 && output.stderr.contains("placeholders do not support"), "{placeholder}");
    }
    for placeholder in
        ["{body[0].id}", "{body['*']}", "{body.first name}", "{body.x-id}", "{token.cognito:groups}", "{body.@id}"]
    {
        let output = check(placeholder).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
    }
}

#[tokio::test]
async fn field_access_on_an_array_fails_with_executed_yes() {
    let backend = Mock::start(|_| Some(build_json_reply(200, &json!({"items": [{"id": 1}]})))).await;
    let sidecar = create_setup(&backend.url, "{body.items.id}").start().await;
    let reply = sidecar.create_client("u", "").invoke_tool("list", json!({})).await;
    assert_eq!(reply.outcome(), "upstream_error");
    let record = sidecar.get_record(reply.request_id());
    assert!(
        record["reason"].to_string().contains("the field `id` of a list") && record["executed"] == "yes",
        "{record}"
    );
}
