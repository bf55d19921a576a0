//! A login from `callward login`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::read_fixture;
use crate::harness::*;

pub fn get_login_file_name(gateway_url: &str) -> String {
    format!("login-{}.json", hex::encode(callward::crypto::sha256(gateway_url.as_bytes())))
}

#[tokio::test]
async fn connect_uses_the_access_token_and_then_the_refresh_token() {
    // One server is both callward and the identity provider.
    let mock = Mock::start(|seen| match (seen.path.as_str(), seen.get_header("authorization")) {
        ("/token", _) => Some(build_json_reply(200, &json!({"token_type": "Bearer", "access_token": "renewed"}))),
        (_, "Bearer renewed") => None,
        _ => Some(build_raw_reply(401, "text/plain", "")),
    })
    .await;
    // The stored port may be in use today, so the port is replaced in the content and in the file name.
    let stored_origin = "http://127.0.0.1:28641";
    let stored = read_fixture(&get_login_file_name(&format!("{stored_origin}/mcp")));
    let state_directory = tempfile::tempdir().unwrap();
    let login_path = state_directory.path().join("callward").join(get_login_file_name(&mock.url));
    fs::create_dir(login_path.parent().unwrap()).unwrap();
    fs::write(&login_path, stored.replace(stored_origin, &format!("http://127.0.0.1:{}", mock.port))).unwrap();
    fs::set_permissions(&login_path, Permissions::from_mode(0o600)).unwrap();

    let mut command = tokio::process::Command::new(get_binary_path());
    command.args(["connect", &mock.url]).env("XDG_STATE_HOME", state_directory.path());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let ping = format!("{}\n", build_request("ping", json!({})));
    child.stdin.as_mut().unwrap().write_all(ping.as_bytes()).await.unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let response = tokio::time::timeout(TEST_TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap();
    assert_eq!(serde_json::from_str::<Value>(&response).unwrap()["result"], json!({}), "{response}");

    let seen = mock.requests();
    assert_eq!(seen[0].get_header("authorization"), "Bearer fake-access-token");
    for field in ["refresh_token=fake-refresh-token", "client_id=desktop", "resource=https%3A%2F%2Ftools.test%2Fmcp"] {
        assert!(seen[1].body.contains(field), "{}", seen[1].body);
    }
}
