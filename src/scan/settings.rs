//! The scanner's settings, as a policy's `output` section defines them.

use serde::Deserialize;

/// A built-in kind of value to look for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detector {
    CnResidentId,
    PaymentCard,
    CnMobile,
    UsSsn,
    Iban,
    Email,
    HkId,
    TwId,
    CnPassport,
    Credential,
}

impl Detector {
    pub const DEFAULT: [Self; 5] = [Self::CnResidentId, Self::PaymentCard, Self::CnMobile, Self::UsSsn, Self::Iban];
    pub const OPT_IN: [Self; 5] = [Self::Email, Self::HkId, Self::TwId, Self::CnPassport, Self::Credential];

    /// Returns the name that policies and findings use.
    pub fn name(self) -> &'static str {
        match self {
            Self::CnResidentId => "cn_resident_id",
            Self::PaymentCard => "payment_card",
            Self::CnMobile => "cn_mobile",
            Self::UsSsn => "us_ssn",
            Self::Iban => "iban",
            Self::Email => "email",
            Self::HkId => "hk_id",
            Self::TwId => "tw_id",
            Self::CnPassport => "cn_passport",
            Self::Credential => "credential",
        }
    }
}

/// A set of detectors.
#[derive(Clone, Copy, Debug)]
pub struct Detectors(u16);

impl Detectors {
    pub const ALL: Self = Self(u16::MAX);

    pub fn from_list(detectors: &[Detector]) -> Self {
        Self(detectors.iter().fold(0, |bits, detector| bits | 1 << *detector as u16))
    }

    #[inline]
    pub fn contains(self, detector: Detector) -> bool {
        self.0 & 1 << detector as u16 != 0
    }
}

/// Whether a label such as `order_no` may suppress a number that looks personal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LabelPolicy {
    /// It may, unless it appears in the call's arguments.
    #[default]
    Auto,
    /// It always may.
    Trust,
    /// It never may.
    Ignore,
}

/// What happens to images, audio and other content that is not text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryPolicy {
    #[default]
    Block,
    Allow,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ScanSettings {
    pub detect: Vec<Detector>,
    /// Names and regular expressions. The name becomes the finding's kind.
    pub patterns: Vec<(String, String)>,
    pub ignore_paths: Vec<String>,
    pub ignore_labels: Vec<String>,
    pub ignore_values: Vec<String>,
    pub labels: LabelPolicy,
    pub binary: BinaryPolicy,
}

impl Default for ScanSettings {
    fn default() -> Self {
        Self {
            detect: Detector::DEFAULT.to_vec(),
            patterns: Vec::new(),
            ignore_paths: Vec::new(),
            ignore_labels: Vec::new(),
            ignore_values: Vec::new(),
            labels: LabelPolicy::default(),
            binary: BinaryPolicy::default(),
        }
    }
}

/// An invalid entry `index` of the list `key`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{key}[{index}]: {cause}")]
pub struct SettingError {
    pub key: &'static str,
    pub index: usize,
    pub cause: InvalidSetting,
}

/// The reason that an entry is invalid. Each message also says what to change.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidSetting {
    #[error("the built-in detector {} did not compile; remove it from `detect`", .0.name())]
    BrokenDetector(Detector),
    #[error("the pattern's name is empty; give it a name, which findings show as their kind")]
    UnnamedPattern,
    #[error("the pattern {name} is not valid: {reason}; use the syntax of Rust's regex crate")]
    PatternSyntax { name: String, reason: String },
    #[error("the pattern {name} matches empty text; make it require at least one character")]
    PatternMatchesEmpty { name: String },
    #[error("a path is not a JSON Pointer; write it with dots, such as rows[*].card")]
    PathIsJsonPointer,
    #[error("the path has invalid brackets; write them as [3], [*] or [\"a key\"]")]
    PathBrackets,
    #[error("the path needs a dot between a bracket and the next key")]
    PathMissingDot,
    #[error("the path has an empty key next to a dot; write a path such as rows[*].card")]
    PathEmptyKey,
    #[error("the path would match everything; name a key, or use `action: allow`")]
    PathMatchesEverything,
    #[error("the label contains no word; write a key or a column name such as voucher_no")]
    LabelWithoutWord,
    #[error("the value contains no letter or digit; write the whole value to exempt, in quotes")]
    EmptyValue,
}
