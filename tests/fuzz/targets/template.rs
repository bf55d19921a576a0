//! An argument never leaves its path segment, query value or JSON string, and no template panics.
#![no_main]

use std::sync::LazyLock;

use callward::protocol::json::Document;
use callward::upstream::rest_adapter::diagnostic::DiagnosticSink;
use callward::upstream::rest_adapter::rest::json_template::JsonTemplate;
use callward::upstream::rest_adapter::rest::target::UriTemplate;
use callward::upstream::rest_adapter::rest::template::{Template, TemplateScope, TemplateValues};
use callward_fuzz::input::lines;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use url::Url;

static BASE: LazyLock<Url> = LazyLock::new(|| "http://backend.test/api".parse().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [a, b, written] = lines(text);
    let arguments = Document::parse(json!({"a": a, "b": b}).to_string()).unwrap();
    let values = TemplateValues::new(arguments.root(), None);

    for allows_slashes in [false, true] {
        let route = target("/x/{args.a}/{args.b}{args.a}/y?p={args.a}&q={args.b}", allows_slashes).unwrap();
        let Ok(uri) = route.render(&values) else { continue };
        let url = BASE.join(&uri.to_string()).unwrap();
        let segments: Vec<_> = url.path_segments().unwrap().map(decoded).collect();
        assert_eq!(segments, ["api", "x", a, &[b, a].concat(), "y"]);
        assert!(url.query_pairs().eq([("p".into(), a.into()), ("q".into(), b.into())]));
        // What a server sees that decodes the path, once or more, before it routes.
        for path in std::iter::successors(Some(decoded(url.path())), |path| Some(decoded(path))).take(3) {
            let parts: Vec<_> = path.split(['/', '\\']).skip(1).collect();
            assert!(allows_slashes || parts.len() == 5, "{path}");
            assert!(parts.iter().all(|part| !matches!(*part, "" | "." | "..")), "{path}");
        }
    }

    let body = fill_body(&json!({"a": "{args.a}", "b": ["<{args.b}>", "{args.none}"]}), &values);
    assert_eq!(body, Some(json!({"a": a, "b": [format!("<{b}>")]})));

    let _ = target(&format!("/{written}"), false).map(|route| route.render(&values));
    fill_body(&serde_json::from_str(written).unwrap_or_else(|_| json!([written])), &values);
});

fn scope() -> TemplateScope<'static> {
    TemplateScope { arguments: None, has_body: false, references: Vec::new() }
}

fn target(written: &str, allows_slashes: bool) -> Option<UriTemplate> {
    let mut faults = Vec::new();
    let mut report = DiagnosticSink::new(&mut faults);
    let template = Template::parse(written, &mut scope(), &mut report);
    let target = template.and_then(|template| UriTemplate::parse(&BASE, &template, allows_slashes, &mut report));
    assert_eq!(target.is_some(), faults.is_empty());
    target
}

/// Whatever the template, the body must be valid JSON.
fn fill_body(written: &Value, values: &TemplateValues<'_>) -> Option<Value> {
    let template = JsonTemplate::parse(written, &mut scope(), &mut DiagnosticSink::new(&mut Vec::new()))?;
    Some(Document::parse(template.render(values)?).unwrap().root().to_value())
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
