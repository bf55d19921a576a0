//! Spec diagnostics, reloading and spec URLs.

use std::fs;

use callward::types::{ErrorType, Executed};
use callward::upstream::Upstream;
use callward::upstream::rest_adapter::{BackendKind, RestAdapter, RestAdapterSettings, SpecSource};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::adapter::{TestAdapter, build_spec, create_settings};
use super::backend::{Backend, JSON};

/// Starts a backend, and returns settings whose directory contains `spec` as `t.json`.
fn create_settings_with_spec(dialect: BackendKind, spec: impl AsRef<[u8]>) -> (RestAdapterSettings, TempDir, Backend) {
    let (directory, backend) = (TempDir::new().unwrap(), Backend::start());
    let settings = create_settings(directory.path(), &backend.url, dialect);
    fs::write(directory.path().join("specs/t.json"), spec).unwrap();
    (settings, directory, backend)
}

fn list_diagnostics(dialect: BackendKind, spec: impl AsRef<[u8]>) -> Vec<String> {
    let (settings, _directory, _backend) = create_settings_with_spec(dialect, spec);
    assert!(RestAdapter::new(settings.clone()).is_err());
    let list_diagnostics = settings.check().err().unwrap();
    list_diagnostics
        .iter()
        .map(|diagnostic| format!("{}: {} | {}", diagnostic.path.join("."), diagnostic.message, diagnostic.help))
        .collect()
}

#[test]
fn invalid_spec_is_reported_with_its_file_and_cause() {
    let cases: [(&[u8], _); 9] = [
        ("\u{FEFF}{\r\n\"tool_id\": \"天气\",}".as_bytes(), "invalid JSON at line 2, column 17"),
        (br#"{"tool_id":"a","tool_id":"b"}"#, "a duplicate key"),
        (b"\xFF\xFE{\0}\0", "save the file as UTF-8"),
        (br#"{"name":"n","functions":[]}"#, "this describes no tool"),
        (br#"{"name":"n","functions":[{"name":"a"},{"name":"a"}]}"#, "`a` is already described"),
        (
            br#"{"tool_id":"a","input_schema":{"properties":{"x":{"type":"text"}}}}"#,
            "tool `a`: its inputSchema is broken",
        ),
        (br#"{"tool_id":"a","input_schema":{"$ref":"other.json"}}"#, "its inputSchema is broken"),
        (br#"{"tool_id":"a","input_schema":{"type":"array"}}"#, "input_schema: its `type` is not"),
        (br#"{"tool_id":"a","ouput_schema":{}}"#, "did you mean `output_schema`?"),
    ];
    for (spec, cause) in cases {
        let [diagnostic] = list_diagnostics(BackendKind::Invoke, spec).try_into().unwrap();
        assert!(
            diagnostic.starts_with("specs.0: ") && diagnostic.contains("t.json: ") && diagnostic.contains(cause),
            "{diagnostic}"
        );
    }
}

#[test]
fn every_route_diagnostic_has_its_configuration_path() {
    let route = json!({
        "request": "POST /a/{args.idd}", "reslt": {},
        "headers": {"Host": "h", "X_Api_Key": "k", "X-Forwarded-User": "u", "Cookie": "a={args.id}"},
        "body": {"a": "{body.x}", "b": {"args.id": null}, "c": ["{id}"], "d": "{args.id"},
        "errors": [{"status": 402, "code": "refusd"}, {"status": 42, "body_matches": "(", "code": "refused"}],
    });
    let cases = [
        (
            json!({"t": route}),
            vec![
                ("routes.t.reslt", "did you mean `result`?"),
                ("routes.t.request", "declares no argument `idd` | did you mean `id`?"),
                ("routes.t.headers.Cookie", "cannot hold a placeholder"),
                ("routes.t.headers.Host", "cannot set"),
                ("routes.t.headers.X-Forwarded-User", "cannot set"),
                ("routes.t.headers.X_Api_Key", "cannot set"),
                ("routes.t.body.a", "only `result` can use it"),
                ("routes.t.body.b.args.id", "not in quotes"),
                ("routes.t.body.c.0", "did you mean `{args.id}`?"),
                ("routes.t.body.d", "a brace is unmatched"),
                ("routes.t.errors.0.code", "did you mean `refused`?"),
                ("routes.t.errors.1", "no valid `status`"),
                ("routes.t.errors.1.body_matches", "unclosed group"),
            ],
        ),
        (json!({"tt": {"request": "GET /"}}), vec![("routes.tt", "did you mean `t`?"), ("routes", "`t` has no route")]),
        (json!({"t": {"request": "GET a"}}), vec![("routes.t.request", "not a method and a path")]),
        (json!({"t": {"request": "GET /?{args.id}=1"}}), vec![("routes.t.request", "a query name")]),
        (json!({"t": {"request": "GET /?ID={token.sub}"}}), vec![("routes.t.request", "already has that name")]),
    ];
    for (routes, expected) in cases {
        let found = list_diagnostics(BackendKind::Rest(routes), build_spec(&["id"]).to_string());
        assert_eq!(found.len(), expected.len(), "{found:#?}");
        for (diagnostic, (path, words)) in found.iter().zip(expected) {
            assert!(diagnostic.starts_with(&format!("{path}: ")) && diagnostic.contains(words), "{diagnostic}");
        }
    }
}

#[test]
fn spec_with_bom_and_crlf_defines_the_same_tools() {
    let clean = include_str!("../../../policies/weather/specs/get_weather.json");
    let [clean, windows] = [clean.to_owned(), format!("\u{FEFF}{}", clean.replace('\n', "\r\n"))]
        .map(|text| TestAdapter::new(create_settings_with_spec(BackendKind::Invoke, text).0).tools().unwrap());
    assert!(clean[0]["description"].as_str().unwrap().contains("北京"));
    assert_eq!(clean, windows);
}

#[test]
fn wrapped_schema_keeps_its_references() {
    let item = json!({"anyOf": [{"type": "integer"}, {"$ref": "#"}]});
    let returns = json!({"type": "array", "items": {"$ref": "#/$defs/item"}, "$defs": {"item": item}});
    let (settings, _directory, _backend) =
        create_settings_with_spec(BackendKind::Call, json!({"tool_id": "t", "output_schema": returns}).to_string());
    let [tool] = TestAdapter::new(settings).tools().unwrap().try_into().unwrap();
    assert_eq!(tool["_meta"], json!({"callward/wrapped": true}));
    assert!(jsonschema::is_valid(&tool["outputSchema"], &json!({"result": [1, [2]]})));
    assert!(!jsonschema::is_valid(&tool["outputSchema"], &json!({"result": [1, ["2"]]})));
}

#[test]
fn directory_reload_keeps_the_last_valid_tools() {
    let (settings, directory, _backend) = create_settings_with_spec(BackendKind::Call, build_spec(&[]).to_string());
    let (server, added) = (TestAdapter::new(settings), directory.path().join("specs/u.json"));
    let first = server.upstream.tools_revision();
    fs::write(directory.path().join("specs/.u.json"), "an editor's copy").unwrap();
    server.maintain().unwrap();
    assert_eq!(server.upstream.tools_revision(), first);

    // A file that is replaced by a rename is loaded at the next poll.
    let replace_spec = |text: &str| {
        fs::write(directory.path().join("draft"), text).unwrap();
        fs::rename(directory.path().join("draft"), &added).unwrap();
    };
    replace_spec(r#"{"name":"group","aliases":["组"],"functions":[{"name":"u"}]}"#);
    server.maintain().unwrap();
    assert_eq!(server.tool_names(), ["t", "u"]);
    assert_ne!(server.upstream.tools_revision(), first);
    assert_eq!(["group", "组", "u"].map(|name| server.upstream.has_alias(name)), [true, true, false]);

    replace_spec("{");
    assert!(server.maintain().unwrap_err().contains("u.json"));
    server.maintain().unwrap();
    assert_eq!(server.tool_names(), ["t", "u"]);

    fs::remove_file(&added).unwrap();
    server.maintain().unwrap();
    assert_eq!(server.tool_names(), ["t"]);
}

fn create_settings_with_url(host: &Backend, routes: Value) -> (RestAdapterSettings, TempDir) {
    let directory = TempDir::new().unwrap();
    let url = url::Url::parse(&format!("{}/t-v1.json?key=private", host.url)).unwrap();
    let settings = create_settings(directory.path(), &host.url, BackendKind::Rest(routes));
    (RestAdapterSettings { specs: vec![SpecSource::Url(url.into())], ..settings }, directory)
}

#[test]
fn url_is_fetched_without_credentials_and_cached_for_the_next_start() {
    let host = Backend::start();
    let (settings, _directory) = create_settings_with_url(&host, json!({"t": {"request": "GET /"}}));
    host.set_response(200, JSON, build_spec(&[]).to_string());
    assert!(settings.check().unwrap().is_none());
    let server = TestAdapter::new(settings.clone());
    host.assert_no_requests();

    assert_eq!(server.tool_names(), ["t"]);
    let seen = host.take_single_request();
    assert_eq!(seen.line, "GET /t-v1.json?key=private");
    assert!(!seen.headers.contains_key("x-api-key") && !seen.headers.contains_key("x-forwarded-user"));

    assert!(settings.check().unwrap().unwrap().contains_key("t"));
    assert_eq!(TestAdapter::new(settings.clone()).tool_names(), ["t"]);
    host.assert_no_requests();

    let copy = fs::read_dir(&settings.cache_dir).unwrap().next().unwrap().unwrap().path();
    fs::write(copy, "{").unwrap();
    assert_eq!(TestAdapter::new(settings).tool_names(), ["t"]);
    host.take_single_request();
}

#[test]
fn failed_spec_fetch_is_logged_and_not_cached() {
    for (status, body, cause) in [
        (302, r#"{"tool_id":"t"}"#, "no redirect is followed"),
        (404, r#"{"tool_id":"t"}"#, "404"),
        (200, "<html>", "invalid JSON at line 1, column 1"),
    ] {
        let host = Backend::start();
        let (settings, _directory) = create_settings_with_url(&host, json!({"t": {"request": "GET /"}}));
        host.set_response(status, JSON, body);
        let server = TestAdapter::new(settings.clone());
        let refusal = server.call("{}").unwrap_err();
        assert_eq!((refusal.kind, refusal.executed), (ErrorType::UpstreamError, Executed::No));
        host.take_single_request();
        let logged = server.maintain().unwrap_err();
        assert!(logged.contains("/t-v1.json") && logged.contains(cause) && !logged.contains("private"), "{logged}");
        server.maintain().unwrap();
        assert!(!settings.cache_dir.exists());
    }
}
