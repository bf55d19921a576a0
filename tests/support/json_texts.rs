//! Generates valid JSON texts with varied white space, escape sequences and number literals.

use proptest::prelude::*;

/// Generates the contents of a string literal, without the quotes.
fn any_string_contents() -> impl Strategy<Value = String> {
    let fragment = prop_oneof![
        "[a-zA-Z0-9 ]{0,70}",
        "[^\"\\\\\\x00-\\x1f]{1,3}",
        r#"\\["\\/bfnrt]"#,
        r"\\u[0-9a-cA-CefEF][0-9a-fA-F]{3}",
        r"\\ud83d\\ude[0-9a-f]{2}",
    ];
    prop::collection::vec(fragment, 0..5).prop_map(|fragments| fragments.concat())
}

/// Generates a JSON text. Each key starts with its index, so an object has no duplicate keys.
pub fn any_json_text() -> impl Strategy<Value = String> {
    let any_white_space = || "[ \t\r\n]{0,2}";
    let number = r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?";
    let scalar = prop_oneof!["true|false|null", number, any_string_contents().prop_map(|text| format!("\"{text}\""))];
    scalar.prop_recursive(4, 40, 6, move |value| {
        let any_padded_value = move || {
            (any_white_space(), value.clone(), any_white_space())
                .prop_map(|(before, value, after)| before + &value + &after)
        };
        let format_member = |(index, (key, value)): (usize, (String, String))| format!("\"{index}:{key}\" :{value}");
        prop_oneof![
            prop::collection::vec(any_padded_value(), 0..6).prop_map(|items| format!("[{}]", items.join(","))),
            prop::collection::vec((any_string_contents(), any_padded_value()), 0..6).prop_map(move |members| format!(
                "{{{}}}",
                members.into_iter().enumerate().map(format_member).collect::<Vec<_>>().join(",")
            )),
        ]
    })
}
