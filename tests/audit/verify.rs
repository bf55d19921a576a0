use callward::audit::verify::{Verification, verify};
use serde_json::json;

use crate::helpers::{Process, create_other_secret, create_secret, write_files};

fn verify_logs(logs: &[impl AsRef<[u8]>]) -> Verification {
    verify(&write_files(logs).paths, &[create_secret()], &[]).unwrap()
}

fn verify_with_checkpoints(log: &str, stderr: &str) -> Verification {
    verify(&write_files(&[log]).paths, &[create_secret()], &write_files(&[stderr]).paths).unwrap()
}

#[track_caller]
fn assert_intact(verification: &Verification, notes: &[&str]) {
    assert!(verification.is_intact(), "{verification}");
    assert_eq!(verification.notes.len(), notes.len(), "{verification}");
    assert!(
        verification.notes.iter().zip(notes).all(|(note, expected_text)| note.message.contains(expected_text)),
        "{verification}"
    );
}

/// `location` is the file index and the line number.
#[track_caller]
fn assert_first_problem(verification: &Verification, location: (usize, usize), expected_text: &str) {
    assert!(!verification.is_intact(), "{verification}");
    let first = &verification.problems[0];
    assert_eq!((first.location.file_index, first.location.line as usize), location, "{verification}");
    assert!(first.message.contains(expected_text), "{verification}");
}

fn create_sample_lines() -> Vec<String> {
    Process::new(&create_secret()).write_run(4)
}

/// Returns one chain in three files, as after two rotations.
fn create_rotated_logs() -> [String; 3] {
    let mut process = Process::new(&create_secret());
    [
        process.write_event("start") + &process.write_call(),
        process.write_reopen() + &process.write_call(),
        process.write_reopen() + &process.write_event("stop"),
    ]
}

#[test]
fn log_verifies_with_bom_crlf_and_blank_lines() {
    let log = create_sample_lines().concat();
    for saved in
        [&log, &format!("\u{FEFF}{log}"), &log.replace('\n', "\r\n"), &log.replace('\n', "\n\n"), log.trim_end()]
    {
        let verification = verify_logs(&[saved]);
        assert_intact(&verification, &[]);
        assert_eq!((verification.records, verification.chains), (6, 1));
    }
}

#[test]
fn a_change_to_any_byte_is_found_at_its_line() {
    let lines = create_sample_lines();
    for index in [0, 2] {
        let start = lines[..index].concat().len();
        for at in start..start + lines[index].len() - 1 {
            let mut log = lines.concat().into_bytes();
            log[at] ^= 1;
            assert_first_problem(&verify_logs(&[log]), (0, index + 1), "");
        }
    }
}

#[test]
fn edit_is_reported_only_at_its_line() {
    let mut lines = create_sample_lines();
    lines[2] = lines[2].replace("allowed", "blocked");
    let verification = verify_logs(&[lines.concat()]);
    assert_first_problem(&verification, (0, 3), "does not match its MAC");
    assert_eq!(verification.problem_count, 1);
}

#[test]
fn a_removed_record_is_found_even_the_first() {
    for index in 0..5 {
        let mut lines = create_sample_lines();
        lines.remove(index);
        assert_first_problem(&verify_logs(&[lines.concat()]), (0, index + 1), &format!("record {} of", index + 1));
    }
}

#[test]
fn repeated_and_moved_records_are_found() {
    for index in 0..5 {
        let (mut repeated, mut swapped) = (create_sample_lines(), create_sample_lines());
        repeated.insert(index, repeated[index].clone());
        assert_first_problem(&verify_logs(&[repeated.concat()]), (0, index + 2), "repeated or moved");
        swapped.swap(index, index + 1);
        assert_first_problem(&verify_logs(&[swapped.concat()]), (0, index + 1), "missing before this line");
    }
    let log = create_sample_lines().concat();
    assert_first_problem(&verify_logs(&[&log, &log]), (1, 1), "repeated or moved");
}

#[test]
fn added_lines_are_found() {
    let forged = Process::new(&create_other_secret()).write_event("start");
    for (added, expected_text) in
        [(&*forged, "does not match its MAC"), ("all is well\n", "not an audit record"), ("{}\n", "not an")]
    {
        let mut lines = create_sample_lines();
        lines.insert(3, added.to_owned());
        assert_first_problem(&verify_logs(&[lines.concat()]), (0, 4), expected_text);
    }
}

#[test]
fn line_above_the_length_limit_is_a_problem() {
    let mut lines = create_sample_lines();
    lines[2] = format!("{}{}hidden\n", lines[2].trim_end(), " ".repeat(5 << 20));
    let verification = verify_logs(&[lines.concat()]);
    assert_first_problem(&verification, (0, 3), "");
    assert_eq!(verification.records, 5);
}

#[test]
fn an_emptied_log_is_not_intact() {
    assert!(!verify_logs(&[""]).is_intact());
}

#[test]
fn rotated_files_join_in_any_order() {
    let [a, b, c] = &create_rotated_logs();
    for file_index in [[a, b, c], [c, b, a], [b, c, a], [c, a, b]] {
        assert_intact(&verify_logs(&file_index), &[]);
    }
}

#[test]
fn rotated_file_verifies_alone_with_a_note_on_earlier_records() {
    let [_, _, newest] = create_rotated_logs();
    assert_intact(&verify_logs(&[&newest]), &["not verified: records 1 to 4"]);
    let (before, after) = newest.split_once(r#""previous":""#).unwrap();
    let other = format!(r#"{before}"previous":"{}{}"#, "0".repeat(64), after.get(64..).unwrap());
    assert_first_problem(&verify_logs(&[other]), (0, 1), "does not match its MAC");
}

#[test]
fn gap_before_a_reopen_is_detected() {
    let [a, b, c] = create_rotated_logs();
    assert_first_problem(&verify_logs(&[&c, &a]), (0, 1), "records 3 to 4");
    assert_first_problem(&verify_logs(&[a.clone() + &c]), (0, 3), "records 3 to 4");
    assert_first_problem(&verify_logs(&[a.lines().next().unwrap(), &b, &c]), (1, 1), "record 2 of");
}

#[test]
fn a_missing_file_is_found_even_if_a_restart_was_in_it() {
    let mut first = Process::new(&create_secret());
    let (oldest, ending) =
        (first.write_event("start") + &first.write_call(), first.write_reopen() + &first.write_event("stop"));
    let mut second = first.create_successor();
    let (middle, newest) = (ending + &second.write_event("start"), second.write_reopen() + &second.write_event("stop"));
    assert_intact(&verify_logs(&[&oldest, &middle, &newest]), &[]);
    assert_first_problem(&verify_logs(&[&oldest, &newest]), (1, 1), "although an older chain is present");
}

#[test]
fn replicas_may_interleave_and_be_rotated_together() {
    let (mut idle, mut busy) = (Process::new(&create_secret()), Process::new(&create_secret()));
    let old =
        [idle.write_event("start"), busy.write_event("start"), busy.write_call(), idle.write_call(), busy.write_call()]
            .concat();
    let new = [idle.write_reopen(), busy.write_reopen(), busy.write_call()].concat();
    assert_intact(&verify_logs(&[&new, &old]), &["no `stop`", "no `stop`"]);
    assert_intact(&verify_logs(&[&new]), &["not verified", "no `stop`", "not verified", "no `stop`"]);
}

#[test]
fn an_earlier_secret_verifies_its_chains_only_when_it_is_given() {
    let log = [Process::new(&create_other_secret()).write_run(1), create_sample_lines()].concat().concat();
    assert_first_problem(&verify_logs(&[&log]), (0, 1), "previous_secret_files");
    assert_intact(&verify(&write_files(&[log]).paths, &[create_secret(), create_other_secret()], &[]).unwrap(), &[]);
}

#[test]
fn a_line_torn_at_any_byte_is_a_crash_and_not_tampering() {
    let mut crashed = Process::new(&create_secret());
    let (whole, last) = (crashed.write_event("start") + &crashed.write_call(), crashed.write_call());
    let mut next = crashed.create_successor();
    let restart = format!(
        "\n{}{}",
        next.write_record(json!({"event": "start", "after_torn_line": true})),
        next.write_event("stop")
    );
    let zeros = [0; 300];
    for torn in (1..last.len() - 1).map(|length| &last.as_bytes()[..length]).chain([&zeros[..]]) {
        for after in ["", &restart] {
            assert_intact(&verify_logs(&[[whole.as_bytes(), torn, after.as_bytes()].concat()]), &["no `stop`", "torn"]);
        }
    }
}

#[test]
fn removed_record_is_not_accepted_as_a_torn_line() {
    let lines = create_sample_lines();
    let (before, after) = (lines[..2].concat(), lines[3..].concat());
    let torn = lines[2].get(..60).unwrap();
    assert_first_problem(&verify_logs(&[format!("{before}{torn}\n{after}")]), (0, 3), "no restart");

    // It is also detected before a real `start` record, and at the end of a file.
    let restart = Process::new(&create_secret()).write_record(json!({"event": "start", "after_torn_line": true}));
    assert_first_problem(&verify_logs(&[format!("{before}{torn}\n{restart}{after}")]), (0, 3), "not by a crash");
    assert_first_problem(&verify_logs(&[format!("{before}{{\n{restart}{after}")]), (0, 5), "record 3 of");
    assert_first_problem(&verify_logs(&[format!("{before}{torn}"), after]), (0, 3), "not by a crash");

    // It is also detected at the end of a chain, if the next `start` has no `after_torn_line`.
    assert_first_problem(
        &verify_logs(&[format!("{before}{torn}\n{}", create_sample_lines().concat())]),
        (0, 3),
        "no restart",
    );
}

#[test]
fn edited_last_line_is_not_accepted_as_a_torn_line() {
    let lines = create_sample_lines();
    for edited in [lines[5].replace("}\n", "},"), lines[5].replace("2026", "then")] {
        assert_first_problem(&verify_logs(&[lines[..5].concat() + &edited]), (0, 6), "not an audit record");
    }
}

#[test]
fn checkpoints_detect_a_truncated_or_removed_chain() {
    let mut process = Process::new(&create_secret());
    let lines = process.write_run(4);
    let quoted = Process::new(&create_secret()).chain.format_checkpoint();
    let stderr =
        format!("INFO listening\nWARN a server said {quoted}\r\n{}\r\nINFO bye\n", process.chain.format_checkpoint());
    let whole = verify_with_checkpoints(&lines.concat(), &stderr);
    assert_intact(&whole, &[]);
    assert_eq!(whole.checkpoints, 1);

    assert_intact(&verify_logs(&[lines[..3].concat()]), &["no `stop`"]);
    assert_first_problem(
        &verify_with_checkpoints(&lines[..3].concat(), &stderr),
        (0, 3),
        "cut off after this line: records 4 to 6",
    );
    let torn = lines[..5].concat() + lines[5].get(..60).unwrap();
    assert_first_problem(&verify_with_checkpoints(&torn, &stderr), (0, 5), "cut off");
    assert_first_problem(
        &verify_with_checkpoints(&create_sample_lines().concat(), &stderr),
        (1, 3),
        "missing: all of chain",
    );
    let other_mac = stderr.replace(&hex::encode(process.chain.get_head().mac), &"0".repeat(64));
    assert_first_problem(&verify_with_checkpoints(&lines.concat(), &other_mac), (1, 3), "do not contain record 6");
}

#[test]
fn a_checkpoint_shows_that_everything_before_a_reopen_was_removed() {
    let mut process = Process::new(&create_secret());
    process.write_event("start");
    let stderr = process.chain.format_checkpoint();
    assert_first_problem(&verify_with_checkpoints(&process.write_reopen(), &stderr), (1, 1), "do not contain record 1");
}

#[test]
fn missing_checkpoints_and_a_newer_format_are_errors() {
    let log = create_sample_lines().concat();
    let error = |log: &str, stderr: &[&str]| {
        verify(&write_files(&[log]).paths, &[create_secret()], &write_files(stderr).paths).unwrap_err()
    };
    assert!(error(&log, &["INFO listening\n"]).to_string().contains("contains no checkpoints"));
    assert!(error(&(log + r#"{"v":2,"chain":7}"#), &[]).to_string().contains(":7: this record is in format 2"));
}

#[test]
fn duplicate_keys_deep_nesting_and_unknown_fields_are_accepted() {
    let mut process = Process::new(&create_secret());
    let deep = "[".repeat(2000) + &"]".repeat(2000);
    let odd = format!(r#""arguments":{{"***":1,"***":"\ud800","deep":{deep}}},"later_field":[1]"#);
    let log = [
        process.write_event("start"),
        process.write_members(&odd),
        process.write_members(r#""event":"lost","count":3"#),
        process.write_event("stop"),
    ];
    assert_intact(&verify_logs(&[log.concat()]), &["3 records could not be written"]);
}

#[test]
fn output_is_bounded_and_escapes_control_characters() {
    let forged = create_sample_lines()[1].replace(r#""chain":""#, "\"chain\":\"\u{9b}2J");
    let verification = verify_logs(&[forged.repeat(500)]);
    let text = verification.to_string();
    assert_eq!(verification.problem_count, 500);
    assert!(text.contains("and 480 more problems") && text.lines().count() < 30 && !text.contains('\u{9b}'), "{text}");
}
