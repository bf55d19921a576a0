//! Compares the JSON Schemas for editors with the loader. For an unknown key or enum value, the loader's help text
//! lists the valid ones.

use std::collections::{BTreeMap, BTreeSet};

use callward::config::{Diagnostic, Loader};

use super::helpers::*;
use crate::harness::*;

const UNKNOWN: &str = "nothing_like_any_name";

/// Keys or enum values, by the JSON pointer of their subschema.
type NamesByPointer = BTreeMap<String, BTreeSet<String>>;

/// A kind of file, with samples that together contain every key.
struct FileKind {
    schema: Value,
    file: &'static str,
    samples: Vec<Value>,
    setup: Setup,
}

async fn create_file_kinds() -> [FileKind; 2] {
    let config = parse_yaml(include_str!("every_key.config.yaml"));
    let single = json!({
        "url": "rediss://127.0.0.1", "username": "callward", "password": "an example", "tls": {"ca": "ca.pem"},
        "on_failure": "allow", "unsafe_plaintext": false,
    });
    let sentinel = json!({"sentinel": {"urls": ["redis://127.0.0.1:26379"], "master": "main"}});
    let stores = [single, sentinel, json!({"cluster": ["redis://127.0.0.1:7000"]})];
    let setup = Setup::new(UPSTREAM, OPEN_POLICY);
    write_placeholder_files(&setup, &config);
    let configs =
        stores.map(|redis| setup.clone().with_config("redis", redis).config).into_iter().chain([config]).collect();
    let policies = vec![parse_yaml(include_str!("every_key.policy.yaml"))];
    [
        FileKind { schema: fetch_schema("config").await, file: "callward.yaml", samples: configs, setup },
        FileKind {
            schema: fetch_schema("policy").await,
            file: "policy.yaml",
            samples: policies,
            setup: create_bank_setup(""),
        },
    ]
}

impl FileKind {
    fn load_errors(&self, contents: &Value) -> Vec<Diagnostic> {
        self.setup.write(self.file, format!("{contents:#}"));
        let diagnostics = Loader::default().load_config(&self.setup.get_path("callward.yaml")).err();
        diagnostics.unwrap_or_default().errors().cloned().collect()
    }

    /// Returns the pointers into `sample` and into the schema of each closed mapping and each enum value.
    fn list_schema_matches(&self, sample: &Value, pointer: String, schema_pointer: String) -> Vec<(String, String)> {
        let (value, schema) =
            (sample.pointer(&pointer).unwrap(), self.schema.pointer(&schema_pointer).unwrap_or(&Value::Null));
        if let Some(reference) = schema["$ref"].as_str() {
            return self.list_schema_matches(sample, pointer, reference[1..].into());
        }
        let count = |list: &Value| 0..list.as_array().map_or(0, Vec::len);
        let mut next: Vec<_> =
            count(&schema["anyOf"]).map(|n| (pointer.clone(), format!("{schema_pointer}/anyOf/{n}"))).collect();
        next.extend(count(value).map(|n| (format!("{pointer}/{n}"), format!("{schema_pointer}/items"))));
        for key in value.as_object().into_iter().flat_map(|members| members.keys()) {
            let rule = match schema["properties"].get(key) {
                Some(_) => format!("{schema_pointer}/properties/{key}"),
                None => format!("{schema_pointer}/additionalProperties"),
            };
            next.push((pointer.clone() + &encode_pointer_segment(key), rule));
        }
        let is_closed = value.is_object() && schema["additionalProperties"] == false;
        let own = (is_closed || (value.is_string() && schema["enum"].is_array())).then_some((pointer, schema_pointer));
        own.into_iter()
            .chain(
                next.into_iter()
                    .flat_map(|(pointer, schema_pointer)| self.list_schema_matches(sample, pointer, schema_pointer)),
            )
            .collect()
    }

    /// Calls `find` on each closed mapping and enum value of the samples, and groups the results by subschema.
    fn collect_names(&self, find: impl Fn(&Value, &str) -> Vec<String>) -> NamesByPointer {
        let mut names = NamesByPointer::new();
        for sample in &self.samples {
            for (pointer, schema_pointer) in self.list_schema_matches(sample, String::new(), String::new()) {
                names.entry(schema_pointer).or_default().extend(find(sample, &pointer));
            }
        }
        names
    }

    /// Returns the names under each occurrence of `keyword`, which is `properties` or `enum`.
    fn list_declared_names(&self, keyword: &str) -> NamesByPointer {
        let names = |listed: &Value| match listed {
            Value::Object(keys) => keys.keys().cloned().collect(),
            choices => serde_json::from_value(choices.clone()).unwrap(),
        };
        let all = list_json_pointers(&self.schema).into_iter();
        all.filter_map(|(pointer, schema)| Some((pointer, names(schema.get(keyword)?)))).collect()
    }
}

fn modify_sample(sample: &Value, pointer: &str, change: impl FnOnce(&mut Value)) -> Value {
    let mut sample = sample.clone();
    change(sample.pointer_mut(pointer).unwrap());
    sample
}

#[tokio::test]
async fn schemas_and_loader_accept_the_same_keys_and_enum_values() {
    for kind in create_file_kinds().await {
        let validator = jsonschema::validator_for(&kind.schema).unwrap();
        let accepted = kind.collect_names(|sample, pointer| {
            let probe = modify_sample(sample, pointer, |value| match value {
                Value::Object(_) => value[UNKNOWN] = json!(1),
                _ => *value = json!(UNKNOWN),
            });
            assert!(!validator.is_valid(&probe), "the schema accepts any name at {pointer}");
            let error = kind.load_errors(&probe).into_iter().find(|error| error.message.contains(UNKNOWN));
            let help = error.unwrap_or_else(|| panic!("the loader accepts any name at {pointer}")).help;
            help.split_once("one of: ").unwrap().1.split(", ").map(str::to_owned).collect()
        });
        let declared: NamesByPointer =
            kind.list_declared_names("properties").into_iter().chain(kind.list_declared_names("enum")).collect();
        for (pointer, names) in &declared {
            assert_eq!(accepted.get(pointer), Some(names), "{}: the loader, and the schema at {pointer}", kind.file);
        }
    }
}

#[tokio::test]
async fn schemas_require_only_keys_that_the_loader_requires() {
    for kind in create_file_kinds().await {
        let validator = jsonschema::validator_for(&kind.schema).unwrap();
        for sample in &kind.samples {
            assert_eq!(Vec::from_iter(kind.load_errors(sample).iter().map(Diagnostic::to_string)), [""; 0]);
            validator.validate(sample).unwrap();
        }
        let mut tested_keys = kind.collect_names(|sample, pointer| {
            let keys: Vec<_> = sample.pointer(pointer).unwrap().as_object().into_iter().flatten().collect();
            for (key, _) in &keys {
                let without = modify_sample(sample, pointer, |value| drop(value.as_object_mut().unwrap().remove(*key)));
                let is_needed = || !kind.load_errors(&without).is_empty();
                assert!(validator.is_valid(&without) || is_needed(), "only the schema needs {pointer}/{key}");
            }
            keys.into_iter().map(|(key, _)| key.clone()).collect()
        });
        tested_keys.retain(|_, keys| !keys.is_empty());
        assert_eq!(
            tested_keys,
            kind.list_declared_names("properties"),
            "the samples must have every key of {}",
            kind.file
        );
    }
}

#[tokio::test]
async fn every_key_has_a_description_and_is_in_the_manual() {
    let manual: String = super::doc_examples::read_pages().into_iter().map(|(_, text)| text).collect();
    for kind in create_file_kinds().await {
        jsonschema::draft7::meta::validate(&kind.schema).unwrap();
        for (pointer, keys) in kind.list_declared_names("properties") {
            for key in keys {
                let own = kind.schema.pointer(&format!("{pointer}/properties/{key}")).unwrap();
                let referred = own["$ref"].as_str().and_then(|reference| kind.schema.pointer(&reference[1..]));
                let is_described = [own].into_iter().chain(referred).any(|schema| schema["description"].is_string());
                assert!(is_described, "{pointer}: {key} has no description");
                let is_named = [format!("`{key}`"), format!("{key}: ")].iter().any(|form| manual.contains(form));
                assert!(is_named, "{pointer}: {key} is not in the manual");
            }
        }
    }
}

#[tokio::test]
async fn example_files_match_the_schemas() {
    let configs = ["compose", "kubernetes", "systemd"].map(|name| format!("deploy/{name}/callward.yaml"));
    let configs =
        [&configs[..], &["weather", "expenses"].map(|name| format!("policies/{name}/callward.yaml"))].concat();
    let policies = [
        "policies/bank.yaml",
        "policies/weather/policy.yaml",
        "policies/expenses/policy.yaml",
        "deploy/kubernetes/policy.yaml",
    ];
    for (kind, files) in [("config", configs), ("policy", policies.map(str::to_owned).into())] {
        let validator = jsonschema::validator_for(&fetch_schema(kind).await).unwrap();
        for file in files {
            validator
                .validate(&parse_yaml(&read_repository_file(&file)))
                .unwrap_or_else(|error| panic!("{file}: {error}"));
        }
    }
}
