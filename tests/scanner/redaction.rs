//! Secrets in logs, the truncation of arguments, and the rules that a policy adds.

use callward::scan::{PemBodyFilter, RedactionRules};
use serde_json::{Value, json};

use super::logs::{create_masker, log_arguments};
use super::*;

const MAX_BYTES: usize = 8192;

fn redact_json(arguments: &Value) -> Value {
    let line = log_arguments(&arguments.to_string(), &[], None, MAX_BYTES);
    assert!(line.len() < MAX_BYTES + 150, "{} bytes", line.len());
    serde_json::from_str(&line).unwrap()
}

/// Every secret in these tests consists of `Q`, `Z` and `7`, and no other part of a case has those characters.
fn contains_secret(text: &str) -> bool {
    text.contains(['Q', 'Z', '7'])
}

#[test]
fn a_value_that_a_sibling_names_is_hidden_in_json_and_in_json_inside_a_string() {
    for arguments in [
        json!({"Key": "password", "Value": "QQ ZZ"}),
        json!({"Value": "QQ ZZ", "name": "X-Api-Key"}),
        json!({"ParameterKey": "DbPassword", "ParameterValue": "QQ"}),
        json!({"field": "pin", "values": [7777]}),
        json!({"element": "Password box", "text": "QQ"}),
        json!([{"op": "replace", "path": "/user/password", "value": "QQ"}]),
        json!({"password": ["QQ", {"old": "ZZ"}]}),
        json!(["--password", "QQ ZZ"]),
        json!(["--no-token", "--api-key", "QQ"]),
        json!(["--password=QQ ZZ"]),
        json!([["Authorization", "Basic QQ"]]),
        json!([["db.password", "=", "QQ"]]),
        json!([["user", "password"], ["li", "QQ"], ["wu", "ZZ"]]),
        json!({"columns": ["pin", "user"], "rows": [[7777, "li"]]}),
        json!({"params": ["li", "QQ"], "sql": "insert into users (name, password) values (?, ?)"}),
        json!(["curl", "-u", "li:QQ"]),
        json!(["mysql", "-pQQ"]),
        json!(["docker", "login", "-p", "QQ"]),
    ] {
        let in_string = json!({"body": arguments.to_string()});
        let in_two_strings = json!({"body": in_string.to_string()});
        let in_base64 = json!({"body": base64(format!("{arguments:<40}      "))});
        for form in [&arguments, &in_string, &in_two_strings] {
            let line = redact_json(form).to_string();
            assert!(!contains_secret(&line) && line.contains(" #"), "{form} gives {line}");
        }
        assert_ne!(redact_json(&in_base64), in_base64);
    }
}

#[test]
fn the_whole_of_a_secret_in_text_is_hidden() {
    let cases = [
        "password: QQ ZZ",
        "login failed, password = QQ ZZ",
        "host: db\r\napi_key: QQ ZZ\r\nport: 1",
        "password: |\n  QQ\n\n  ZZ\nport: 1",
        "password=QQ&ZZ",
        r"token=QQ\ZZ<77",
        "Server=db;Password=QQ ZZ;Port=1",
        "**Password:** QQ ZZ",
        "my password is QQ ZZ",
        "CREATE USER li WITH PASSWORD 'QQ ''ZZ'",
        "create user li identified by 'QQ ZZ'",
        "ALTER USER li IDENTIFIED WITH native BY \"QQ\"",
        "SET PASSWORD FOR li = 'QQ'",
        "user.setPassword(\"QQ ZZ\")",
        "headers=[('Authorization', 'Basic QQ')]",
        "{'Key': 'password', 'Value': 'QQ ZZ'}",
        "{'tokens': ['QQ', 'ZZ']}",
        "- name: DB_PASSWORD\n  value: QQ ZZ",
        "<input name=\"password\" value=\"QQ ZZ\">",
        "<token>QQ ZZ</token>",
        "postgres://u:QQ/ZZ@db",
        "postgres://u:77/ZZ@db",
        "https://u:QQ@Z#Z?7@host/path",
        "amqp://li@corp.example:QQ@host",
        "http://proxy:80/?to=redis://u:QQ@db",
        "cvv 777",
        "CVV2 777",
        "cvv777",
        "security code is 777",
        "PIN 77 77",
        "验证码777777",
        "machine db login li password QQZZ77",
        "tool --secret-key QQ",
        "tool -password 'QQ ZZ'",
        "curl -u li:QQ host",
        "mysql -u li -pQQ",
        "Authorization: Digest nonce=QQ, response=ZZ",
        "invalid token: password: QQ ZZ",
    ];
    let leaks: Vec<_> =
        cases.iter().map(|case| create_masker().mask_text(case)).filter(|text| contains_secret(text)).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[test]
fn what_surrounds_a_secret_is_kept() {
    for (text, expected) in [
        ("password=QQ&user=li", "password=**&user=li"),
        ("Password=QQ ZZ;Port=1", "Password=** **;Port=1"),
        ("password: QQ ZZ\nport: 1", "password: ** **\nport: 1"),
        ("WITH PASSWORD 'QQ' VALID", "WITH PASSWORD '**' VALID"),
        ("postgres://u:Q/Z@db/app", "postgres://u:***@db/app"),
        ("cvv 777 for the order", "cvv *** for the order"),
    ] {
        assert_eq!(create_masker().mask_text(text).split(" #").next(), Some(expected));
    }
    for text in ["http://host:8080/users/@li", "mkdir -p build", "reset the password today", "pin 2 items"] {
        assert_eq!(create_masker().mask_text(text), text);
    }
    for arguments in [json!(["src/token.rs", "token.rs", "main.rs"]), json!({"path": "token.md", "content": "notes"})] {
        assert_eq!(redact_json(&arguments), arguments);
    }
}

#[test]
fn an_iban_gets_its_own_mask_and_one_tag() {
    for (iban, expected) in [
        (IBAN, "DE89**************3000"),
        ("DE89 3704 0044 0532 0130 00", "DE89 **** **** **** **30 00"),
        ("BE68539007547034", "BE68********7034"),
        ("GB29NWBK60161331926819", "GB29**************6819"),
        ("ES9121000418450200051332", "ES91****************1332"),
        ("PL61109010140000071219812874", "PL61********************2874"),
    ] {
        let masked = create_masker().mask_text(iban);
        assert_eq!(masked.split(" #").collect::<Vec<_>>()[..1], [expected]);
        assert_eq!(masked.matches('#').count(), 1, "{masked}");
    }
}

#[test]
fn short_arguments_survive_long_ones() {
    let long = "word ".repeat(4000);
    let file = json!({"content": long, "path": "a.txt"});
    let record =
        redact_json(&json!({"a": long, "b": vec![1; 9000], "files": [file, file], long.clone(): 1, "z": "end"}));
    assert_eq!((&record["z"], &record["files"][1]["path"]), (&json!("end"), &json!("a.txt")));
    assert!(record["a"].as_str().is_some_and(|text| text.len() > 1000 && text.ends_with("…[cut]")));
    assert_eq!(record["b"].as_array().unwrap().last().unwrap(), "…[cut]");

    let mut members: serde_json::Map<_, _> = (0..500).map(|index| (format!("k{index}"), json!(long))).collect();
    members.insert("path".into(), json!("a.txt"));
    assert_eq!(redact_json(&members.into())["path"], "a.txt");
}

#[test]
fn a_value_across_the_truncation_point_is_masked() {
    let token = format!("eyJ{0}.{1}.{0}", "Q".repeat(12), "Z".repeat(6000));
    let url = format!("redis://u:{}@db", "Q".repeat(6000));
    let shrinking = format!("token={} redis://u:QQ@db", "%51".repeat(3000));
    for secret in [&token, &url, &shrinking, "password: QQ ZZ\n", "4111 1111 1111 1111"] {
        for offset in (150..210).step_by(3) {
            let text = format!("{} {secret} {}", "a".repeat(offset), "tail ".repeat(2000));
            let line = log_arguments(&quote_string(&text), &[], None, 200);
            assert!(!contains_secret(&line) && !line.contains("4111 111"), "{line}");
        }
    }
}

#[test]
fn the_rules_of_a_whole_policy_combine() {
    let build_scanner = |source: String| {
        Scanner::new(ScanSettings { patterns: vec![("staff".into(), source)], ..ScanSettings::default() }).unwrap()
    };
    let scanners = [build_scanner("EMP-[A-Z]+".into()), build_scanner("ORD-[A-Z]+".into())];
    let rules = RedactionRules::new(["Note", "card.holder"], scanners.iter().cycle().take(10_000));
    assert!(rules.hides_argument("note") && rules.hides_argument("payment_token") && !rules.hides_argument("holder"));
    assert!(!contains_secret(&create_masker().redact_text("db://EMP-QQ/ORD-ZZ", &rules)));
    assert_eq!(create_masker().hide_text("li wei"), format!("*** {}", create_masker().get_search_tags("Li Wei")[0]));

    let redact_arguments = |rules| {
        let json = json!({"a": "kept", "b": "ORD-ZZ", "card": {"holder": "QQ"}, "body": r#"{"note": "QQ"}"#});
        let mut line = Vec::new();
        create_masker().redact_arguments(
            Document::parse(json.to_string()).unwrap().root(),
            rules,
            MAX_BYTES,
            &mut line,
        );
        String::from_utf8(line).unwrap()
    };
    let line = redact_arguments(&rules);
    assert!(line.contains("kept") && !contains_secret(&line), "{line}");
    let many_scanners: Vec<_> = (0..257).map(|index| build_scanner(format!("P{index}"))).collect();
    let many_rules = RedactionRules::new([], &many_scanners);
    assert!(redact_arguments(&many_rules).starts_with("\"*** #"));
}

#[test]
fn a_log_entry_may_be_written_with_wildcards() {
    for entry in ["items.note", "items[*].note", "$.items[*].note", "items[*]", "items.*"] {
        let line = log_arguments(r#"{"items": [{"note": "QQ"}], "city": "Harbin"}"#, &[entry], None, MAX_BYTES);
        assert!(!contains_secret(&line) && line.contains("Harbin"), "{entry}: {line}");
    }
}

#[test]
fn only_the_body_of_a_private_key_is_removed_from_a_stream_of_lines() {
    let [begin, end] = ["BEGIN", "END"].map(|word| format!("-----{word} RSA {} KEY-----", "PRIVATE"));
    let body = "QZ7/".repeat(16);
    let filter_lines = |text: &str| {
        let mut filter = PemBodyFilter::default();
        text.lines().map(|line| filter.filter_line(line)).collect::<Vec<_>>().join("\n")
    };
    for prefix in ["", "  ", "INFO key: "] {
        let key = [&begin, &body, "retrying now", &body, "QZ==", &end].map(|line| format!("{prefix}{line}\n")).concat();
        let filtered = filter_lines(&format!("{key}Listening on 8080"));
        assert!(!contains_secret(&filtered), "{filtered}");
        assert!(filtered.contains("retrying now") && filtered.ends_with("Listening on 8080"), "{filtered}");
    }
    let mention = format!("expected {begin}\nready\nListening on 8080\n{}{body}", "line\n".repeat(70));
    assert_eq!(filter_lines(&mention), mention);
}

#[test]
fn rows_with_a_secret_column_are_hidden() {
    for text in [
        "insert into u(name,password) values('li','QQ')",
        "INSERT INTO u (\"api_key\", name)\nVALUES ('Q);Q', 'li'),\n('Z''Z', 'wu');",
        "insert into u (name, pin) select 'li', 7777",
        "COPY u (name, password) FROM stdin;\nli\tQQ\n",
        "name,password\nli,QQ",
        "\u{feff}\"Password\";\"Name\"\r\n\"QQ\";\"li\"\r\n\r\n\"ZZ\";\"wu\"\r\n",
        "Import these.\nname\t密码\nli\tQQ",
        "| name | API key |\n|---|---|\n| li | QQ |",
    ] {
        let line = redact_json(&json!({"text": text})).to_string();
        assert!(!contains_secret(&line), "{text} gives {line}");
    }
}

#[test]
fn rows_without_a_secret_column_and_later_statements_are_logged() {
    for arguments in [
        json!({"text": "insert into u (name, city) values ('li', 'Xian'); -- no password"}),
        json!({"text": "name,note\nli,ok"}),
        json!({"text": "Hello, I have forgotten the password again\nThanks, Li"}),
        json!({"sql": "select name from users where city = ?", "params": ["Xian"]}),
        json!([["user", "city"], ["li", "Xian"]]),
    ] {
        assert_eq!(redact_json(&arguments), arguments);
    }
    let line = redact_json(&json!({"text": "insert into u (password) values ('QQ'); drop table t"})).to_string();
    assert!(!contains_secret(&line) && line.contains("; drop table t"), "{line}");
}
