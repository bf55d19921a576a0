//! The secrets and private keys of this process, as the texts that must never leave in a response.

mod index;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use parking_lot::Mutex;

pub use index::{Candidate, SecretIndex};

/// A shorter header value, such as a version or a tenant name, would also match ordinary results.
const MIN_SECRET_BYTES: usize = 8;

/// A shorter line of a key or secret file could occur in ordinary results.
const MIN_LINE_BYTES: usize = 16;

/// Where one secret comes from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnSecretSource {
    /// A value from the configuration or the environment.
    Text(String),
    /// A file whose whole content is secret.
    SecretFile(PathBuf),
    /// A PEM file. Only its private keys are secret.
    KeyFile(PathBuf),
}

impl OwnSecretSource {
    pub fn get_path(&self) -> Option<&PathBuf> {
        match self {
            Self::Text(_) => None,
            Self::SecretFile(path) | Self::KeyFile(path) => Some(path),
        }
    }

    /// Returns no text for an unreadable file: the part that uses the file reports that error.
    fn read_texts(&self) -> Vec<String> {
        let mut texts = match self {
            Self::Text(text) => vec![text.clone()],
            Self::SecretFile(path) => std::fs::read(path).map_or(Vec::new(), |bytes| parse_secret_file(&bytes)),
            Self::KeyFile(path) => std::fs::read(path).map_or(Vec::new(), |bytes| parse_key_file(&bytes)),
        };
        texts.retain(|text| text.len() >= MIN_SECRET_BYTES);
        texts
    }
}

/// Returns `value` without its scheme, such as `Bearer`, or `None` if the rest is shorter than `MIN_SECRET_BYTES`.
pub fn extract_secret(value: &str) -> Option<String> {
    let secret = match value.split_once(' ') {
        Some((scheme, credential)) if scheme.bytes().all(|byte| byte.is_ascii_alphabetic()) => credential.trim(),
        _ => value,
    };
    if secret.len() >= MIN_SECRET_BYTES { Some(secret.to_owned()) } else { None }
}

/// Returns the text of a one-line file, the lines of a longer one, or the base64 and hex forms of a binary one.
fn parse_secret_file(bytes: &[u8]) -> Vec<String> {
    let Ok(text) = str::from_utf8(bytes) else { return vec![STANDARD.encode(bytes), hex::encode(bytes)] };
    let text = text.trim_start_matches('\u{FEFF}').trim();
    if !text.contains('\n') {
        return extract_secret(text).into_iter().collect();
    }
    let lines = text.lines().map(str::trim).filter(|line| line.len() >= MIN_LINE_BYTES && !line.starts_with("-----"));
    lines.chain([text]).map(str::to_owned).collect()
}

/// Returns the base64 lines of each private key. Certificates in the same file are public.
fn parse_key_file(bytes: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut is_in_key = false;
    for line in String::from_utf8_lossy(bytes).split(['\n', '\r']).map(str::trim) {
        if line.contains("-----") {
            is_in_key = line.contains("-----BEGIN") && line.contains("PRIVATE KEY");
        } else if is_in_key && line.len() >= MIN_LINE_BYTES {
            lines.push(line.to_owned());
        }
    }
    lines
}

/// The texts of one source. The value before a rotation usually stays valid for a while.
#[derive(Default)]
struct Versions {
    current: Vec<String>,
    previous: Vec<String>,
}

#[derive(Default)]
struct State {
    /// The texts that the index holds.
    texts: BTreeSet<String>,
    /// The texts at start-up. Settings that need a restart keep using them, whatever the files now hold.
    initial: BTreeSet<String>,
    sources: BTreeMap<OwnSecretSource, Versions>,
}

/// One handle for the whole process.
#[derive(Default)]
pub struct OwnSecrets {
    index: ArcSwap<SecretIndex>,
    state: Mutex<State>,
}

impl OwnSecrets {
    pub fn new(sources: Vec<OwnSecretSource>) -> Self {
        let secrets = Self::default();
        secrets.add_sources(sources);
        let mut state = secrets.state.lock();
        state.initial = state.texts.clone();
        drop(state);
        secrets
    }

    /// Returns the secret texts, sorted.
    pub fn list_texts(&self) -> Vec<String> {
        self.state.lock().texts.iter().cloned().collect()
    }

    pub fn index(&self) -> Guard<Arc<SecretIndex>> {
        self.index.load()
    }

    /// Adds the sources of a reloaded configuration. Earlier ones stay, since calls under way may still use them.
    pub fn add_sources(&self, sources: Vec<OwnSecretSource>) {
        for source in sources {
            self.state.lock().sources.entry(source).or_default();
        }
        self.refresh();
    }

    /// Reads the files again. A file that is missing or empty keeps its last texts.
    pub fn refresh(&self) {
        let mut state = self.state.lock();
        let mut texts = state.initial.clone();
        for (source, versions) in &mut state.sources {
            let latest = source.read_texts();
            if !latest.is_empty() && latest != versions.current {
                versions.previous = std::mem::replace(&mut versions.current, latest);
            }
            texts.extend(versions.current.iter().chain(&versions.previous).cloned());
        }
        if texts != state.texts {
            self.index.store(Arc::new(SecretIndex::new(&texts)));
            state.texts = texts;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_long_lines_of_private_keys_are_secret() {
        let block = |label: &str, body: &str| format!("-----BEGIN {label}-----\r\n{body}\r\n-----END {label}-----\r\n");
        let file =
            block("CERTIFICATE", "cHVibGljIGNlcnRpZmljYXRl") + &block("EC PRIVATE KEY", "bm90IGEgcmVhbCBrZXk0\r\nQQ==");
        assert_eq!(parse_key_file(file.as_bytes()), ["bm90IGEgcmVhbCBrZXk0"]);
    }

    #[test]
    fn a_rotation_keeps_the_initial_the_previous_and_the_current_text() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("token");
        std::fs::write(&path, "\u{FEFF}version-0\r\n").unwrap();
        let secrets = OwnSecrets::new(vec![OwnSecretSource::SecretFile(path.clone())]);
        for content in ["version-1", "version-2", "version-3", ""] {
            std::fs::write(&path, content).unwrap();
            secrets.refresh();
        }
        assert_eq!(secrets.list_texts(), ["version-0", "version-2", "version-3"]);
    }
}
