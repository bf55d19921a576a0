//! Snapshots of the content and metadata of files.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::write_events;
use crate::crypto::sha256;

/// A snapshot of one file or directory.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct FileVersion {
    pub content_hash: [u8; 32],
    /// The path with every symlink resolved.
    pub real_path: PathBuf,
    /// The device and the inode.
    pub file_id: (u64, u64),
    pub modified: SystemTime,
}

impl FileVersion {
    /// Returns `None` if `path` cannot be read. The metadata is read before the content, so that a concurrent write
    /// makes the next snapshot differ.
    fn read(path: &Path) -> Option<Self> {
        let real_path = path.canonicalize().ok()?;
        write_events::watch(&real_path);
        let metadata = real_path.metadata().ok()?;
        let content = if metadata.is_dir() { list_names(&real_path) } else { std::fs::read(&real_path) };
        Some(Self {
            content_hash: sha256(&content.ok()?),
            real_path,
            file_id: (metadata.dev(), metadata.ino()),
            modified: metadata.modified().ok()?,
        })
    }
}

/// Returns the sorted, NUL-separated entry names of `directory`, which are hashed as its content.
fn list_names(directory: &Path) -> std::io::Result<Vec<u8>> {
    let mut names = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        names.push(entry?.file_name().into_encoded_bytes());
    }
    names.sort();
    Ok(names.join(&0))
}

/// The version of each file in a set. `None` marks a file that could not be read.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fingerprint(pub(super) BTreeMap<PathBuf, Option<FileVersion>>);

impl Fingerprint {
    pub fn from_paths(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut fingerprint = Self::default();
        for path in paths {
            fingerprint.add(path);
        }
        fingerprint
    }

    /// Adds `path`. Call this before reading the file, so that a change during the read is detected later.
    pub fn add(&mut self, path: PathBuf) {
        self.0.entry(path).or_insert_with_key(|path| FileVersion::read(path));
    }

    /// Returns the current versions of the same files.
    pub fn reread(&self) -> Self {
        Self::from_paths(self.0.keys().cloned())
    }

    /// Returns the files whose content differs from that in `previous`, or that only one of the two has. Contents are
    /// compared, not timestamps, so that symlink swaps and network file systems work.
    pub fn list_changes(&self, previous: &Self) -> Vec<PathBuf> {
        let get_hash = |files: &Self, path| Some(files.0.get(path)?.as_ref().map(|version| version.content_hash));
        let removed = previous.0.keys().filter(|path| !self.0.contains_key(*path));
        let changed = self.0.keys().filter(|path| get_hash(self, *path) != get_hash(previous, *path));
        changed.chain(removed).cloned().collect()
    }

    /// Returns the files that were written since this fingerprint was taken, even with the same content.
    pub(super) fn list_rewritten(&self) -> Vec<PathBuf> {
        let rewritten = self.0.iter().filter(|(path, version)| FileVersion::read(path) != **version);
        rewritten.map(|(path, _)| path.clone()).collect()
    }
}
