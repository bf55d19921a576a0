//! `when` conditions: evaluation results, limits and error messages.
#![cfg(test)]

use std::sync::OnceLock;
use std::time::SystemTime;

use callward::policy::Condition;
use callward::protocol::json::Document;
use callward::types::{Caller, Claims, Peer};

const TOKEN: &str = r#"{"sub": "user-1", "accounts": ["A-1", "A-2"], "tier": "gold", "limit": 100,
    "scope": "read write", "ids": [9007199254740992, 9007199254740993], "https://example.com/org": {"id": 7}}"#;

fn parse_json(json: &str) -> Document {
    Document::parse(json.to_owned()).unwrap()
}

/// Compiles and evaluates `source`, and returns an error as its message. Empty `arguments` mean a call without any.
fn evaluate_condition(source: &str, arguments: &str) -> Result<bool, String> {
    let caller = Caller::for_offline_evaluation(Claims {
        issuer: "https://idp.example.com".into(),
        user: "user-1".into(),
        scopes: Vec::new(),
        roles: Vec::new(),
        token_id: None,
        expires_at: SystemTime::now(),
        payload: parse_json(TOKEN),
    });
    let peer = Peer {
        address: "[::ffff:192.0.2.7]:5000".parse().unwrap(),
        names: vec!["agent.example.com".into(), "spiffe://example.com/agent".into()],
        thumbprint: "abc".into(),
        expires_at: SystemTime::now(),
        audit_fields: OnceLock::new(),
    };
    let arguments = if arguments.is_empty() { None } else { Some(parse_json(arguments)) };
    let condition = Condition::compile(source).unwrap();
    condition.evaluate(arguments.as_ref().map(Document::root), &caller, &peer).map_err(|error| error.to_string())
}

/// Evaluates `source` with `args.n` set to `json`.
fn evaluate_with_argument(source: &str, json: &str) -> Result<bool, String> {
    evaluate_condition(source, &format!(r#"{{"n": {json}}}"#))
}

#[test]
fn each_construct_accepts_a_matching_argument_and_rejects_another() {
    for (source, accepted, rejected) in [
        ("args.n in token.accounts", r#""A\u002d2""#, r#""A-3""#),
        ("args.n == token.sub", r#""user-1""#, "null"),
        ("args.n != token.sub", r#""user-2""#, r#""user-1""#),
        ("args.n > 0 && args.n <= token.limit", "100", "100.01"),
        ("args.n < -1.5 || args.n >= 5u", "-2", "-1.5"),
        ("-args.n == 3", "-3", "3"),
        ("!args.n", "false", "true"),
        ("args.n.price * args.n.count <= 30", r#"{"price": 9.99, "count": 3}"#, r#"{"price": 9.99, "count": 4}"#),
        ("args.n % 100 == 0", "300", "350"),
        ("args.n + 1 - 3 == 0", "2", "3"),
        ("args.n <= (token.tier == 'gold' ? 10 : 1000)", "10", "11"),
        ("args.n <= {'basic': 1000, 'gold': 10}[token.tier]", "10", "11"),
        ("args.n == token['https://example.com/org'].id", "7", "8"),
        ("args.n[1] == 'b'", r#"["a", "b"]"#, r#"["b", "a"]"#),
        ("args.n + [3] == [1, 2, 3]", "[1, 2.0]", "[1, 2, 3]"),
        ("has(args.n.note)", r#"{"note": null}"#, "{}"),
        ("'note' in args.n", r#"{"note": 1}"#, r#"{"other": 1}"#),
        ("size(args.n) == 2", r#""你好""#, r#""abc""#),
        ("args.n.size() == 2", "[1, [2, 3]]", r#"{"a": 1}"#),
        ("args.n.startsWith('/home/' + token.sub + '/')", r#""/home/user-1/a""#, r#""/home/user-10/a""#),
        ("args.n.lowerAscii().endsWith('@example.com')", r#""a@Example.COM""#, r#""a@example.com.test""#),
        ("!args.n.contains('..')", r#""a.b""#, r#""a/../b""#),
        ("args.n.matches('^[a-z]+$')", r#""abc""#, r#""abc\n""#),
        ("args.n in token.scope.split(' ')", r#""write""#, r#""rite""#),
        ("int(args.n) == 7 && double(args.n) < 7.5", r#""7""#, r#""8""#),
        ("'A-' + string(args.n) in token.accounts", "2.0", "3"),
        ("args.n.all(id, id in token.accounts)", r#"["A-1", "A-2"]"#, r#"["A-1", "B"]"#),
        ("args.n.exists(id, token.accounts.exists(own, own == id))", r#"["B", "A-2"]"#, r#"["B"]"#),
        ("args.n.exists_one(x, x > 1)", "[1, 2]", "[2, 3]"),
        ("args.n.filter(x, x > 1).map(x, x * 2) == [4]", "[1, 2]", "[1, 3]"),
        ("args.n.all(key, key in ['a', 'b'])", r#"{"a": 1}"#, r#"{"c": 1}"#),
        ("args.n.all(client, client.ok)", r#"[{"ok": true}]"#, r#"[{"ok": false}]"#),
        ("args.n == client.name", r#""agent.example.com""#, r#""spiffe://example.com/agent""#),
        ("args.n in client.names", r#""spiffe://example.com/agent""#, r#""other""#),
        ("args.n == client.thumbprint", r#""abc""#, r#""abd""#),
        ("args.n == client.address", r#""192.0.2.7""#, r#""192.0.2.8""#),
    ] {
        assert_eq!(evaluate_with_argument(source, accepted), Ok(true), "{source} on {accepted}");
        assert_eq!(evaluate_with_argument(source, rejected), Ok(false), "{source} on {rejected}");
    }
}

#[test]
fn absent_arguments_are_an_empty_map() {
    assert_eq!(evaluate_condition("size(args) == 0 && !has(args.id)", ""), Ok(true));
    assert_eq!(evaluate_condition("args.id == 1", ""), Err("`args.id` is missing".into()));
}

#[test]
fn evaluation_error_names_the_cause_without_argument_values() {
    let arguments = r#"{"id": "SECRET", "order": {"account": "A-1", "Account": "SECRET"}}"#;
    for (source, expected_message) in [
        ("args.id in token.branches", "`token.branches` is missing"),
        ("!(args.id in token.branches)", "`token.branches` is missing"),
        ("token[args.id] == 1", "`token[args.id]` is missing"),
        ("args.id.x == 1", "`args.id.x`: expected a map, found a string"),
        ("args.id != 7", "cannot compare a string with a number"),
        ("!(args.id in [7])", "cannot compare a string with a number"),
        ("args.id in token.sub", "expected a list or a map, found a string"),
        ("int(args.id) == 1", "`int`: the string is not a number"),
        ("int(100.9) <= 100", "`int`: expected an integer"),
        ("1 % 0 == 0", "a divisor is zero"),
        ("args.id", "expected a boolean, found a string"),
        ("args.order.account in token.accounts", "only by case"),
        ("!has(args.ID)", "only by case"),
    ] {
        let message = evaluate_condition(source, arguments).unwrap_err();
        assert!(message.contains(expected_message) && !message.contains("SECRET"), "{source}: {message}");
    }
}

#[test]
fn error_is_overridden_only_by_a_decisive_operand() {
    assert_eq!(evaluate_condition("token.admin || token.tier == 'gold'", ""), Ok(true));
    assert_eq!(evaluate_condition("token.admin && token.tier == 'basic'", ""), Ok(false));
    assert!(evaluate_condition("token.admin || token.tier == 'basic'", "").is_err());
    assert!(evaluate_condition("token.tier == 'gold' && token.admin", "").is_err());
    assert!(evaluate_with_argument("args.n.all(x, x > 0)", r#"[1, "2", 3]"#).is_err());
}

#[test]
fn equivalent_number_literals_are_equal() {
    for literal in ["100", "100.0", "1e2", "1E+2", "0.1e3", "10000e-2", "100.000000000000000000000000000000000000000"] {
        for source in ["args.n == 100", "args.n == 100.0", "args.n in [100u]", "args.n <= token.limit"] {
            assert_eq!(evaluate_with_argument(source, literal), Ok(true), "{source} on {literal}");
        }
    }
    assert_eq!(evaluate_with_argument("args.n == 0", "-0.0"), Ok(true));
}

#[test]
fn comparison_fails_if_decimal_and_double_results_differ() {
    for (source, literal) in [
        ("args.n <= 100", "100.000000000000000000000000001"),
        ("args.n < 100", "99.9999999999999999999999999999"),
        ("args.n > 0", "1e-400"),
        ("args.n == 0", "1e-400"),
        ("args.n <= 18446744073709551615u", "18446744073709551616"),
        ("args.n == 9007199254740992", "9007199254740993.0"),
        ("args.n == 9007199254740993", "9007199254740993.0"),
        ("args.n == 9007199254740992", "9007199254740993"),
        ("args.n != 9007199254740992", "9007199254740993"),
        ("args.n + 0.2 <= 0.3", "0.1"),
        ("args.n - 100 <= 0", "100.000000000000000000000000001"),
        ("int(args.n) == 100", "100.000000000000000000000000001"),
    ] {
        assert!(evaluate_with_argument(source, literal).is_err(), "{source} on {literal}");
    }
    assert_eq!(evaluate_with_argument("args.n <= 100", "0.1000000000000000055511151231257827"), Ok(true));
    assert_eq!(evaluate_with_argument("args.n <= 100", "1e300"), Ok(false));
    assert_eq!(evaluate_with_argument("args.n in token.ids", "9007199254740993"), Ok(true));
}

#[test]
fn step_limit_bounds_evaluation_of_large_arguments() {
    let numbers: Vec<_> = (0..300_000).collect();
    let large_arguments =
        serde_json::json!({"id": "A-1", "all": numbers, "some": numbers[..2000], "text": "x".repeat(1 << 20)});
    let large_arguments = large_arguments.to_string();
    assert_eq!(evaluate_condition("args.id in token.accounts && args.some.all(x, x >= 0)", &large_arguments), Ok(true));
    for source in [
        "args.all.all(x, x >= 0)",
        "args.some.all(x, x in args.some)",
        "args.some.all(x, args.some[x] == x)",
        "args.some.all(x, !args.text.contains('y'))",
        "[args.text].all(text, args.some.all(x, text == text))",
        "args.text.matches('x$')",
        "size(args.all) > 0 || true",
    ] {
        let message = evaluate_condition(source, &large_arguments).unwrap_err();
        assert!(message.contains("limit of 200000 steps"), "{source}: {message}");
    }
}

#[test]
fn invalid_condition_fails_to_compile_with_a_one_line_message() {
    for (source, expected_message) in [
        ("arg.id == 1", "did you mean `args`?"),
        ("request.id == 1", "use one of: args, token, client"),
        ("args.a.all(x, x > 0) && x > 0", "`x` is not a known variable"),
        ("args.id.startswith('a')", "did you mean `startsWith`?"),
        ("args.id.startsWith()", "wrong number of operands"),
        ("client.adress == 'a'", "did you mean `address`?"),
        ("client['name'] == 'a'", "by field"),
        ("args.id.matches('(')", "unclosed group"),
        ("args.id.matches(token.pattern)", "one string literal"),
        ("args.a / 2 < 1", "multiply"),
        ("args.a.all(1, true)", "takes a variable name"),
        ("has(args)", "one field"),
        ("{'a': 1, 'a': 2}.a == 1", "unique string literals"),
        ("args.id = 1", "not valid CEL at column 9"),
        ("args.id ==\n", "not valid CEL"),
        ("args.id == 'a\nb", "not valid CEL"),
        ("[?args.a] == []", "not valid CEL"),
        (" ", "empty"),
        (&"true && ".repeat(600), "4800 bytes, above the limit of 4096"),
        (&format!("{}true{}", "(".repeat(1000), ")".repeat(1000)), "limit"),
        (&format!("args{}", ".a".repeat(2000)), "limit"),
        (&format!("1{} > 0", "+1".repeat(2000)), "limit"),
    ] {
        let message = Condition::compile(source).unwrap_err().to_string();
        assert!(message.contains(expected_message) && !message.contains('\n'), "{source}: {message}");
    }
}

#[test]
fn argument_names_lists_referenced_top_level_arguments() {
    let source = "args.b.inner == args['a'] && has(args.c) && 'd' in args && token.list.all(args, args.e)";
    assert_eq!(Condition::compile(source).unwrap().argument_names(), ["a", "b", "c", "d"]);
}
