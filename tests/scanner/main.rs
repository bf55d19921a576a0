//! The output scanner and the log masker, through their public interface.
#![cfg(test)]

mod block_boundaries;
mod context;
mod encodings;
mod ignore_paths;
mod logs;
mod numbers;
mod properties;
mod redaction;
mod samples;
mod settings;

use callward::protocol::json::{Document, Edits, quote_string};
use callward::scan::{ScanContext, ScanReport, ScanSettings, Scanner};

const CARD: &str = "6222021590830166137";
const VISA: &str = "4111111111111111";
const MOBILE: &str = "13812345678";
const RESIDENT_ID: &str = "110105198003130185";
const IBAN: &str = "DE89370400440532013000";

/// The report and the masked form of a JSON text.
struct Scanned {
    report: ScanReport,
    masked: Option<String>,
}

impl Scanned {
    fn kinds(&self) -> Vec<&str> {
        self.report.findings.iter().map(|finding| &*finding.kind).collect()
    }

    fn paths(&self) -> Vec<&str> {
        self.report.findings.iter().map(|finding| &*finding.path).collect()
    }
}

fn scan_in(settings: ScanSettings, context: &ScanContext<'_>, json: &str) -> Scanned {
    let document = Document::parse(json.to_owned()).unwrap();
    let scanner = Scanner::new(settings).unwrap();
    let report = scanner.scan_document(&document, context);
    let masked = scanner.apply_masks(document, report.masking.clone(), Edits::default(), context);
    let masked = masked.map(|masked| String::from_utf8(masked.into_bytes().into()).unwrap());
    Scanned { report, masked }
}

fn scan_with(settings: ScanSettings, json: &str) -> Scanned {
    scan_in(settings, &ScanContext::default(), json)
}

fn scan(json: &str) -> Scanned {
    scan_with(ScanSettings::default(), json)
}

fn mask_text_with(settings: ScanSettings, text: &str) -> String {
    serde_json::from_str(&scan_with(settings, &quote_string(text)).masked.expect(text)).unwrap()
}

fn mask_text(text: &str) -> String {
    mask_text_with(ScanSettings::default(), text)
}

/// Checks each case as text, and also as a document if it is JSON.
#[track_caller]
fn assert_all(is_clean: bool, cases: &[&str]) {
    let filled = cases.iter().map(|case| case.replace("<visa>", VISA).replace("<mobile>", MOBILE));
    let forms =
        filled.flat_map(|case| [Some(quote_string(&case)), Document::parse(case.clone()).is_ok().then_some(case)]);
    let wrong: Vec<_> = forms.flatten().filter(|json| scan(json).report.is_clean() != is_clean).collect();
    assert!(wrong.is_empty(), "expected clean: {is_clean}\n{}", wrong.join("\n"));
}

#[track_caller]
fn assert_clean(cases: &[&str]) {
    assert_all(true, cases);
}

#[track_caller]
fn assert_found(cases: &[&str]) {
    assert_all(false, cases);
}

fn base64(bytes: impl AsRef<[u8]>) -> String {
    base64::Engine::encode(&base64::engine::general_purpose::STANDARD, bytes)
}
