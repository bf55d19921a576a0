//! A masked result is valid JSON of the same shape with no finding left, and a planted number never survives.
#![no_main]

use std::sync::LazyLock;

use callward::protocol::json::{Edits, Node};
use callward::scan::{Detector, LabelPolicy, ScanContext, ScanSettings, Scanner};
use callward_fuzz::input::{PLANTED, document, expand, has_planted};

/// The defaults, no trust in labels, and every detector.
static SCANNERS: LazyLock<[Scanner; 3]> = LazyLock::new(|| {
    let strict = ScanSettings { labels: LabelPolicy::Ignore, ..ScanSettings::default() };
    let all = ScanSettings { detect: [Detector::DEFAULT, Detector::OPT_IN].concat(), ..ScanSettings::default() };
    [ScanSettings::default(), strict, all].map(|settings| Scanner::new(settings).unwrap())
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, data)) = data.split_first() else { return };
    let (choice, text) = (usize::from(choice) % SCANNERS.len(), expand(data));
    let is_planted = !has_planted(data, &text);
    let original = document(&if is_planted { text.replacen('@', &format!(" ({PLANTED}) "), 1) } else { text });
    let report = SCANNERS[choice].scan_document(&original, &ScanContext::default());
    let is_clean = report.is_clean();
    assert!(!is_planted || report.findings.iter().all(|finding| !finding.path.contains(PLANTED)));
    let masked =
        SCANNERS[choice].apply_masks(original.clone(), report.masking, Edits::default(), &ScanContext::default());
    let Some(masked) = masked else { return assert!(!is_clean) };
    assert_eq!(masked.bytes() == original.bytes(), is_clean);
    assert_eq!(count(masked.root()), count(original.root()));
    assert!(SCANNERS[choice].scan_document(&masked, &ScanContext::default()).is_clean());
    assert!(!is_planted || !masked.root().raw_json().contains(PLANTED), "{}", original.root().raw_json());
});

fn count(node: Node<'_>) -> usize {
    1 + node.members().map(|(_, value)| value).chain(node.elements()).map(count).sum::<usize>()
}
