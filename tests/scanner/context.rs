//! Labels, headers and columns.

use callward::scan::LabelPolicy;

use super::*;

#[test]
fn a_specific_label_suppresses_a_candidate() {
    assert_clean(&[
        r#"{"order_no":"<visa>"}"#,
        r#"{"OUTTRADENO":"<visa>"}"#,
        r#"{"widget_id":"<visa>"}"#,
        r#"{"cardTransactionId":<visa>}"#,
        r#"{"訂單編號":"<visa>"}"#,
        r#"{"invoice":{"id":"<visa>"}}"#,
        r#"[{"name":"amount","value":<mobile>}]"#,
        r#"{"columns":["n","order_no"],"rows":[[1,"<visa>"]]}"#,
        r#"[["n","order_no"],[1,"<visa>"]]"#,
        "Card payment for transaction <visa> settled.",
        "银行卡支付订单号：<visa>",
        "Orders 4111111111111112, 4111111111111113 and <visa>",
        "<mobile> bytes",
        r#"{"item_no":"<visa>"}"#,
        "Job <mobile> failed",
        "a total of <mobile>",
        "memo,n,order_no\n\"two\nlines\",1,<visa>",
        "本期<mobile>元",
        "https://shop.example/?phone=none&order=<visa>",
        "<order_no><visa></order_no>",
        "n,order_no,m\r\n1,2,3\r\n4,5,6\r\n7,8,9\r\n1,<visa>,2",
        "Title\n\nn,order_no,memo\n\n1,<visa>,\"a, b\"",
        "| n | order |\n|---|---|\n| 1 | <visa> |",
        "     n   order_no\n0    7   <visa>",
        "<table><tr><th>order</th><th>n</th></tr><tr><td><visa></td><td>1</td></tr></table>",
        "INSERT INTO t (n, order_no, m) VALUES (1, '<visa>', 2)",
    ]);
}

#[test]
fn a_generic_distant_or_contradicted_label_suppresses_nothing() {
    assert_found(&[
        r#"{"id":"<visa>"}"#,
        r#"{"customer_id":"<visa>"}"#,
        r#"{"widget_id":"<mobile>"}"#,
        r#"{"编号":<mobile>}"#,
        r#"{"order_phone":"<mobile>"}"#,
        r#"{"order_note":"<mobile>"}"#,
        r#"{"order":"leave it with <mobile> please"}"#,
        r#"{"order":{"x":"<mobile>"}}"#,
        r#"{"order_no":"110105198003130185"}"#,
        r#"{"order_no":"4111 1111 1111 1111"}"#,
        "Please check <visa>",
        "Phone on file <mobile>",
        r#"{"item":"<visa>"}"#,
        "Social Security statement: 536-22-8174",
        "For booking changes: <mobile>",
        "Send the invoice to <mobile>",
        "发票寄给<mobile>",
        "Zhang Wei <mobile> Yuan Li",
        "Ms Zhao <mobile>",
        "The phone number on the invoice is <mobile>",
        "Order 20260102123456 <mobile>",
        "Your order has shipped, <mobile>",
        "订单收件人李女士<mobile>",
        "type=refund x=<mobile>",
        "{'type': 'refund', 'x': <mobile>}",
        "n,kind,x\n1,refund,<mobile>",
        "| Type | Order |\n| Phone | <mobile> |",
        "n,order,m\n1,tel <mobile>,2",
        "n,order_no,m\n1,2,3\n\nnr,x,y\n1,<visa>,2",
        "n,order_no,m\n1,2,3\n4,5,6\nnr,x\n1,<visa>,2",
    ]);
}

#[test]
fn some_numbers_count_only_under_their_own_label() {
    assert_clean(&[
        "536228174",
        "119999800313018",
        r#"{"social_spending":536228174}"#,
        r#"{"imei":110105800313018}"#,
        "9999999999999995",
        "SSN check took 536228174 ns",
        "{'ssn': None, 'x': 536228174}",
    ]);
    assert_found(&[
        r#"{"employeeSSN":536228174}"#,
        r#"{"ssn":{"value":"536 22 8174"}}"#,
        r#"{"type":"SSN","number":"536228174"}"#,
        r#"[["ssn","536228174"]]"#,
        "Soc. Sec. # 536228174",
        "536228174 is her social security number",
        "SSN:\n536228174",
        "name,社安號,x\nAnn,,1\nBob,536228174,2",
        r#"{"sfzh":"119999800313018"}"#,
        r#"{"emp_ss":536228174}"#,
        r#"<input name="ssn" value="536228174">"#,
        r#"{"card":"9999999999999995"}"#,
    ]);
}

#[test]
fn markup_neither_hides_a_label_nor_is_one() {
    let layouts = [
        "<@k><![CDATA[@v]]></@k>",
        "<dl><dt>@k</dt>\n  <dd>@v</dd></dl>",
        "<p>@k: <span>@v</span></p>",
        r#"<div><label>@k</label><div class="form-text"><em>@v</em></div></div>"#,
        "env:\n  - name: @k\n    value: '@v'",
        "{'@k': Decimal('@v')}",
        r#"{"@k":{"$numberLong":"@v"}}"#,
        r#"{"fieldName":"@k","fieldValue":"@v"}"#,
        "INSERT INTO t(n,@k,m)VALUES(1,'@v',2);",
        "INSERT INTO t (n, m, @k, x) VALUES ('Doe, J', 'O''Neil, A, B', '@v', 2);",
    ];
    for layout in layouts {
        let fill = |key, value| layout.replace("@k", key).replace("@v", value);
        assert_found(&[&fill("ssn", "536228174"), &fill("xq", MOBILE), &fill("No", MOBILE)]);
        assert_clean(&[&fill("orderNo", VISA), &fill("xq", "536228174")]);
    }
    assert_found(&[
        "<list><item><mobile></item></list>",
        r#"Order <span class="tel"><mobile></span>"#,
        "<div><span>Refund</span></div><div><mobile></div>",
        "Duplicate entry '<mobile>' for key 'uk_1'",
    ]);
    assert_clean(&["Job <b><mobile></b> failed", "raised $<mobile>", r#"{"endToEndId":"<visa>"}"#]);
}

#[test]
fn column_statistics_decide_where_no_label_does() {
    let layouts = [
        r#"[{"k":"@a"},{"k":"@b"},{"k":"@c"}]"#,
        r#"{"a":{"k":@a},"b":{"k":@b},"c":{"k":@c},"d":{},"e":{},"f":{},"g":{},"h":{}}"#,
        "[[1,@a],[2,@b],[3,@c]]",
        "[@a,@b,@c]",
        "n,k,m\n1,@a,x\n2,@b,x\n3,@c,x",
        "@a\n@b\n@c",
        "1. @a\n2. @b\n3. @c",
        "Log\nNew ids @a\n@b\n@c",
        "[{'k': @a}, {'k': @b}, {'k': @c}]",
        "[(1, '@a', 1), (2, '@b', 1), (3, '@c', 1)]",
    ];
    for layout in layouts {
        let fill = |[a, b, c]: [&str; 3]| layout.replace("@a", a).replace("@b", b).replace("@c", c);
        let orders = fill([VISA, "4111111111111112", "4111111111111113"]);
        assert_clean(&[&orders]);
        assert_found(&[&fill([VISA, "5555555555554444", "4111111111111113"])]);
        assert_found(&[&fill(["110105800313018", "310115751102334", "440305691230127"])]);
        if layout.contains('k') {
            assert_found(&[&orders.replace('k', "card")]);
        }
    }
    assert_found(&[r#"["202601021234","1799874791770","<visa>"]"#]);
}

#[test]
fn a_label_from_the_arguments_suppresses_nothing() {
    let is_clean = |labels, arguments: Option<&str>| {
        let context = ScanContext {
            arguments: arguments.map(str::as_bytes),
            arguments_unknown: arguments.is_none(),
            skipped_spans: &[],
        };
        scan_in(ScanSettings { labels, ..ScanSettings::default() }, &context, &format!(r#"{{"orderNo":"{CARD}"}}"#))
            .report
            .is_clean()
    };
    let (aliased, innocent) =
        (Some(r#"{"q":"select card as \u004fRDER_NO"}"#), Some(r#"{"q":"select * from orders order by 1"}"#));
    assert!(is_clean(LabelPolicy::Auto, innocent));
    assert!(!is_clean(LabelPolicy::Auto, aliased));
    assert!(!is_clean(LabelPolicy::Auto, None));
    assert!(is_clean(LabelPolicy::Trust, aliased));
    assert!(is_clean(LabelPolicy::Trust, None));
    assert!(!is_clean(LabelPolicy::Ignore, innocent));
}
