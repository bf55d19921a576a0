//! Saved results: `context_id`, `save_as` and `{{name.path}}` placeholders.

use crate::harness::redis::Redis;
use crate::harness::*;

#[tokio::test]
async fn placeholders_resolve_from_the_same_user_saved_results_before_validation() {
    for redis in [None, Some(Redis::start())] {
        let mock = Mock::start_with_call_script(|received| {
            reply_with_result(received, json!({"content": [], "structuredContent": received.arguments()}))
        })
        .await;
        let policy =
            "tools: {echo: {anyone: true, output: {action: mask}, input_schema: {properties: {sum: {maximum: 100}}}}}";
        let setup = Setup::new(&mock.url, policy)
            .with_config("redis", redis.as_ref().map_or(Value::Null, |redis| json!({"url": redis.url()})));
        let sidecar = setup.start().await;
        let invoke = async |user, context: Value, save_as: Value, arguments: Value| {
            let body = json!({"tool_id": "echo", "context_id": context, "save_as": save_as, "arguments": arguments});
            sidecar.create_client(user, "").with_path("/mcp/invoke").send(body).await
        };
        let data = json!({"rows": [{"n": 7, "city": "哈尔滨"}], "large": 900, "mobile": MOBILE});
        assert_eq!(invoke("u", Value::Null, json!("first"), data.clone()).await.json["details"]["field"], "context_id");
        assert_eq!(invoke("u", json!("c"), json!("first"), data).await.status, 200);

        let templated = json!({"sum": "{{first.rows[0].n}}", "text": ["{{ first.rows.0.city }} x{{first.rows.0.n}}"], "row": "{{first.rows.0}}"});
        let expected = json!({"sum": 7, "text": ["哈尔滨 x7"], "row": {"n": 7, "city": "哈尔滨"}});
        assert_eq!(invoke("u", json!("c"), Value::Null, templated.clone()).await.json["result"], expected);
        assert_eq!(
            invoke("u", Value::Null, Value::Null, json!({"a": "{{first.large}}"})).await.json["result"]["a"],
            "{{first.large}}"
        );

        let call_count = mock.calls().len();
        assert_eq!(
            invoke("u", json!("c"), Value::Null, json!({"sum": "{{first.large}}"})).await.outcome(),
            "schema_validation_failed"
        );
        for (user, context, placeholder) in [
            ("v", "c", "first.large"),
            ("u", "d", "first.large"),
            ("u", "c", "first.absent"),
            ("u", "c", "first.mobile"),
            ("u", "c", "first"),
        ] {
            let reply = invoke(user, json!(context), Value::Null, json!({"a": format!("{{{{{placeholder}}}}}")})).await;
            assert_eq!(
                (reply.outcome(), &reply.json["details"]["field"]),
                ("invalid_request", &json!("a")),
                "{user} {context} {placeholder}"
            );
        }
        assert_eq!(mock.calls().len(), call_count);

        let oversized =
            invoke("u", json!("c"), json!("first"), json!({"large": 1, "text": "word ".repeat(60_000)})).await;
        assert!(oversized.status == 200 && oversized.json["save_error"].is_string());
        assert_eq!(
            invoke("u", json!("c"), Value::Null, json!({"a": "{{first.large}}"})).await.status,
            400,
            "expected the older saved result to be deleted"
        );
    }
}
