//! The examples in the README and the manual.

use regex::Regex;

use super::helpers::*;
use crate::harness::*;

/// Returns the path and the text of each page.
pub fn read_pages() -> Vec<(String, String)> {
    let manual = std::fs::read_dir(get_repository_path("docs")).unwrap();
    let manual = manual.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let paths = manual.chain(["README.md", "certs/README.md", "policies/README.md"].map(str::to_owned));
    paths.filter(|path| path.ends_with(".md")).map(|path| (path.clone(), read_repository_file(&path))).collect()
}

/// Returns each code block in `language` as its page, the rest of the opening line, and the text.
fn find_code_blocks(language: &str) -> Vec<[String; 3]> {
    let block = Regex::new(&format!(r"(?ms)^ *```{language} ?(\w*)\n(.*?)^ *```")).unwrap();
    let in_page = |(page, text): (String, String)| {
        Vec::from_iter(
            block.captures_iter(&text).map(|captures| [page.clone(), captures[1].into(), captures[2].into()]),
        )
    };
    read_pages().into_iter().flat_map(in_page).collect()
}

/// Returns the page and text of each YAML example of `kind`. A block without a declared kind
/// is a policy if it has rules, and otherwise part of a configuration.
fn find_examples(kind: &str) -> Vec<(String, String)> {
    let has_kind = |[_, declared_kind, text]: &[String; 3]| match declared_kind.as_str() {
        "" => kind == if parse_yaml(text).get("tools").is_some() { "policy" } else { "config" },
        declared_kind => declared_kind == kind,
    };
    let examples: Vec<_> =
        find_code_blocks("yaml").into_iter().filter(has_kind).map(|[page, _, text]| (page, text)).collect();
    assert!(!examples.is_empty());
    examples
}

async fn assert_loads(setup: &Setup, page: &str, text: &str) {
    let errors: Vec<_> =
        run_check(setup).await.into_iter().filter(|diagnostic| diagnostic.starts_with("error")).collect();
    assert!(errors.is_empty(), "{page}:\n{text}\n{errors:#?}");
}

#[tokio::test]
async fn config_examples_load_and_match_the_schema() {
    let validator = jsonschema::validator_for(&fetch_schema("config").await).unwrap();
    let variable = Regex::new(r"\$\{(\w+)\}").unwrap();
    for (page, text) in find_examples("config") {
        let (mut setup, example) = (Setup::new(UPSTREAM, OPEN_POLICY), parse_yaml(&text));
        write_placeholder_files(&setup, &example);
        setup.env.extend(variable.captures_iter(&text).map(|captures| (captures[1].into(), "example".into())));
        // The example is used verbatim, followed by the required keys that it omits.
        let others = setup.config.as_object().unwrap().iter().filter(|(key, _)| example.get(key).is_none());
        let full_config =
            others.fold(text.clone(), |full_config, (key, value)| format!("{full_config}{key}: {value}\n"));
        setup.write("callward.yaml", &full_config);
        assert_loads(&setup, &page, &text).await;
        validator.validate(&parse_yaml(&full_config)).unwrap_or_else(|error| panic!("{page}: {error}"));
    }
}

#[tokio::test]
async fn policy_examples_load_and_match_the_schema() {
    let validator = jsonschema::validator_for(&fetch_schema("policy").await).unwrap();
    for (page, text) in find_examples("policy") {
        let setup = Setup::new(UPSTREAM, &text);
        setup.save_config();
        assert_loads(&setup, &page, &text).await;
        validator.validate(&parse_yaml(&text)).unwrap_or_else(|error| panic!("{page}: {error}"));
    }
}

#[tokio::test]
async fn every_case_passes_under_the_example_policy() {
    let setup = create_bank_setup(&read_repository_file("policies/bank.yaml"));
    for (page, text) in find_examples("cases") {
        setup.write("cases.yaml", text);
        let output = run_callward(&setup, &["test", "cases.yaml"]).await;
        assert_eq!(output.code, 0, "{page}: {}{}", output.stdout, output.stderr);
    }
}

#[tokio::test]
async fn explain_prints_what_the_manual_shows() {
    let [_, _, text] = find_code_blocks("console").into_iter().find(|[_, _, text]| text.contains(" explain ")).unwrap();
    let (line, expected_output) = text.split_once('\n').unwrap();
    assert_eq!(
        CommandOutput::from_command(&mut build_shell_command(
            &get_repository_path(""),
            line.strip_prefix("$ ").unwrap()
        ))
        .await
        .stdout,
        expected_output
    );
}
