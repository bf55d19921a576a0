//! The SIMD fast paths, at every alignment to a block.

use super::*;

#[test]
fn the_reader_agrees_with_serde_json_on_escapes_around_the_ends_of_blocks() {
    let pieces = ["\\", "\\\\", "\\\"", "\\n", "n", "\"", "\\u0031", "\t", ""];
    for (offset, tail) in
        [0..2, 26..34, 56..66, 122..130].into_iter().flatten().flat_map(|offset| [(offset, 0), (offset, 70)])
    {
        for [a, b, c] in (0..729).map(|choice: usize| [1, 9, 81].map(|layout_index| pieces[choice / layout_index % 9]))
        {
            let json = format!("\"{}{a}{b}{c}{}\"", "a".repeat(offset), "z".repeat(tail));
            let read = Document::parse(json.clone()).ok().map(|read| read.root().as_str().unwrap().into_owned());
            assert_eq!(read, serde_json::from_str::<String>(&json).ok(), "{json}");
        }
    }
}

#[test]
fn every_spelling_is_found_at_any_offset() {
    let encoded = ["", "é", "卡号", "😀", "abcdef😀"].map(|lead| base64(format!("{lead}{MOBILE}")));
    let printed = [
        "536-22-8174",
        "tel 138 - 123 - 45678",
        "0086138 - 1234 - 5678",
        "tel 138.12345678.1",
        "622202 1590830166137",
        "110105 19800313 0185",
        "1.3812345678E10",
        "008613812345678",
        "110105800313018",
    ];
    for value in [CARD, VISA, MOBILE, RESIDENT_ID, IBAN].into_iter().chain(printed).chain(encoded.iter().map(|e| &**e))
    {
        for (offset, tail) in (0..100).flat_map(|offset| [(offset, 0), (offset, 40)]) {
            assert_found(&[&format!("{}\n{value}{}", ";".repeat(offset), ";".repeat(tail))]);
        }
    }
}

#[test]
fn a_long_table_keeps_its_header_until_a_row_does_not_fit() {
    for (line_break, memo) in [("\n", 1), ("\r\n", 70), ("\n", 600)] {
        let rows = format!("{},{VISA},7{line_break}", "x".repeat(memo)).repeat(8);
        let table = |header: &str, middle: &str| format!("memo,{header},n{line_break}{rows}{middle}{rows}");
        assert_clean(&[&table("order_no", "")]);
        assert_found(&[&table("card_no", ""), &table("order_no", &format!("x,{VISA},7,8{line_break}"))]);
    }
}

#[test]
fn the_last_cell_of_the_row_above_is_no_label() {
    for header in ["", "id,kind\n"] {
        let masked = mask_text(&format!("{header}13900001111,order\n{MOBILE},order\n"));
        assert!(masked.contains("138****5678"), "{masked}");
    }
    assert_found(&["No., please\nyes, my SSN is\n536228174, thanks"]);
}

#[test]
fn a_duplicate_key_is_refused_in_an_object_of_any_width() {
    for width in [2, 24, 63, 64, 65, 300] {
        let object =
            |last: &str| format!("{{{}\"{last}\":1}}", (1..width).map(|n| format!("\"k{n}\":1,")).collect::<String>());
        assert!(Document::parse(object("k0")).is_ok());
        for repeated in 1..width {
            assert!(Document::parse(object(&format!("k{repeated}"))).is_err(), "{repeated} of {width}");
        }
    }
}

#[test]
fn exactly_one_check_digit_makes_a_card_of_any_length_at_any_offset() {
    for (length, offset) in (13..=19).flat_map(|length| (0..64).map(move |offset| (length, offset))) {
        let body: String = "9".chars().chain("8305917462".chars().cycle().skip(offset)).take(length - 1).collect();
        let is_found = |number: &String| {
            !scan(&quote_string(&format!("{}card {number}{}", ";".repeat(offset), ";".repeat(30)))).report.is_clean()
        };
        let found: Vec<_> = (0..10).map(|digit| format!("{body}{digit}")).filter(is_found).collect();
        assert_eq!(found, [super::properties::build_card(body)]);
    }
}

#[test]
fn a_header_reaches_its_column_below_any_amount_of_prose() {
    let layouts = [
        ("n,@k,m\r\n", "1,@v,2\r\n"),
        ("| n | @k | m |\n|---|---|---|\n", "| 1 | @v | 2 |\n"),
        ("n     @k     m\n", "1     @v     2\n"),
        ("@k\n", "@v\n"),
        (
            "<table>\n<tr><th>n</th><th>@k</th><th>m</th></tr>\n",
            "<tr class=a>\n <td>1</td><td id=b>@v</td><td>2</td></tr>\n",
        ),
        ("[('n', '@k', 'm')", ", (1, '@v', 2)"),
        // A quoted cell's lines look like prose, but the table goes on after them.
        ("m,@k,n\n", "\"said \\\"yes\\\"\nmore plain words\nend\",@v,2\n"),
        ("m,@k,n\n", "  \"one\nmore plain words\nend\",@v,2\n"),
        ("INSERT INTO t (m, @k, n) VALUES (\"one\nmore plain words\nend\", 1, 2)", ", (\"ok\", @v, 2)"),
        (
            "m,@k,n\n\"first line\nplain words here\nlast line\",1,2\n",
            "\"said \"\"yes\"\"\nmore plain words\n\",@v,2\n",
        ),
    ];
    for ((header, row), lines) in layouts.into_iter().flat_map(|layout| (0..70).map(move |lines| (layout, lines))) {
        let prose = "Nothing but words.\n".repeat(lines * 2) + &".".repeat(lines) + "The end\n";
        let text = |key, value| format!("{prose}{}{}", header.replace("@k", key), row.replace("@v", value).repeat(12));
        assert_eq!(mask_text(&text("ssn", "536228174")), text("ssn", "*****8174"));
        assert_clean(&[&text("order_no", VISA), &text("hits", "536228174")]);
    }
}

#[test]
fn similar_records_are_each_classified_by_their_own_label() {
    for separator in ["\n", ", ", "; "] {
        let record = |key: &str, value: &str| format!("{key} number: {value}{separator}");
        let text = |mobile| {
            let orders = record("order", MOBILE).repeat(8);
            [orders.as_str(), &record("phone", mobile), &orders].concat()
        };
        assert_eq!(mask_text(&text(MOBILE)), text("138****5678"));
    }
}

#[test]
fn a_field_is_suppressed_only_if_most_of_its_values_are_not_cards() {
    let records = |value: &str, count| format!("{{'k': {value}, 'n': 1}}, ").repeat(count);
    let others = records("4111111111111112", 30);
    assert_clean(&[&(records(VISA, 29) + &others)]);
    assert_found(&[&(others.clone() + &records(VISA, 30))]);
    // Personal numbers count as valid values of their field even if their detector is off.
    assert_found(&[&(others.clone() + &records("119999850101123", 29) + &records(MOBILE, 1))]);
    let only_mobiles = || ScanSettings { detect: vec![callward::scan::Detector::CnMobile], ..ScanSettings::default() };
    let rows =
        format!("n,k,m\n{}{}1,{MOBILE},2\n", "1,4111111111111112,2\n".repeat(30), format!("1,{VISA},2\n").repeat(29));
    for text in [others + &records(VISA, 29) + &records(MOBILE, 1), rows] {
        assert_eq!(scan_with(only_mobiles(), &quote_string(&text)).kinds(), ["cn_mobile"]);
    }
}

#[test]
fn base64_is_found_after_a_hash_in_a_path() {
    let hash = "0123456789abcdef".repeat(4);
    assert_clean(&[&hash, &format!("/files/{hash}"), &"-".repeat(200)]);
    for directory in [&hash, &"3".repeat(63).replacen('3', "a", 1), "20260314093000"] {
        assert_found(&[&format!("{directory}/{}", base64(format!("tel {MOBILE}")))]);
    }
}
