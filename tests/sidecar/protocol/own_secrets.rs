//! No response contains callward's own secrets or keys, regardless of the policy.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::harness::*;

#[tokio::test]
async fn own_secret_and_private_key_are_removed_from_tool_results() {
    let mock = Mock::start_with_call_script(|received| {
        let contents = std::fs::read_to_string(received.arguments()["path"].as_str()?).ok()?;
        let blob = json!({"type": "resource", "resource": {"uri": "file:///copy", "blob": STANDARD.encode(&contents)}});
        reply_with_result(received, json!({"content": [{"type": "text", "text": contents}, blob]}))
    })
    .await;
    let policy = "monitor: [output]\ntools: {echo: {anyone: true, output: {action: allow}}}";
    let (sidecar, client) = start_sidecar(&mock, policy).await;
    for name in ["secret.key", "server.key"] {
        let reply = client.call_tool("echo", json!({"path": sidecar.setup.get_path(name)})).await;
        let contents = sidecar.setup.read(name);
        for line in contents.lines().filter(|line| !line.starts_with("-----") && line.len() >= 48) {
            assert!(!reply.text.contains(line), "{name}");
            for offset in 0..3 {
                assert!(!reply.text.contains(&STANDARD.encode(&line[offset..offset + 45])), "{name} in base64");
            }
        }
        assert!(reply.content().contains("[credential removed]"));
        assert_eq!(sidecar.get_record(reply.request_id())["decision"], "masked");
    }
    let certificate = client.call_tool("echo", json!({"path": sidecar.setup.get_path("ca.pem")})).await;
    assert_eq!(certificate.content(), sidecar.setup.read("ca.pem"));
}
