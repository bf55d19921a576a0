//! Decides when a changed file is complete, so that a half-written one is never loaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::fingerprint::FileVersion;
use super::{Fingerprint, OpenForWriting, WriteEvent, open_files, write_events};

/// How long a file that was written in place must stay unchanged, since a script may close it between appends.
/// It is just under the polling interval, so that the second poll with equal content passes.
const SETTLE_TIME: Duration = Duration::from_millis(900);

/// A version of a file that is not loaded yet.
struct Observation {
    version: Option<FileVersion>,
    first_seen: Instant,
    is_writer_logged: bool,
}

/// The versions that are loaded, and the changes that are pending.
#[derive(Default)]
pub struct FileWatcher {
    loaded: Fingerprint,
    observations: BTreeMap<PathBuf, Observation>,
}

impl FileWatcher {
    pub fn new(loaded: Fingerprint) -> Self {
        Self { loaded, observations: BTreeMap::new() }
    }

    pub fn loaded(&self) -> &Fingerprint {
        &self.loaded
    }

    /// Returns the changed files of `current` that must not be loaded yet: a writer has them open, or their content
    /// is not stable.
    pub fn find_incomplete(&mut self, current: &Fingerprint, now: Instant) -> Vec<PathBuf> {
        let changes = current.list_changes(&self.loaded);
        self.observations.retain(|path, observation| current.0.get(path) == Some(&observation.version));
        let mut incomplete = Vec::new();
        let mut stable = Vec::new();
        for (path, version) in current.0.iter().filter(|(path, _)| changes.contains(path)) {
            let create_observation =
                || Observation { version: version.clone(), first_seen: now, is_writer_logged: false };
            let first_seen = self.observations.entry(path.clone()).or_insert_with(create_observation).first_seen;
            let last_event = version.as_ref().and_then(|version| write_events::get_last_event(&version.real_path));
            let has_settled = now.saturating_duration_since(first_seen) >= SETTLE_TIME;
            if !has_settled && !is_immediately_stable(self.loaded.0.get(path), version.as_ref(), last_event) {
                incomplete.push(path.clone());
            } else if last_event == Some(WriteEvent::Written) {
                self.log_writer(path);
                incomplete.push(path.clone());
            } else if let Some(version) = version {
                stable.push((path, version));
            }
        }
        let stable_versions: Vec<_> = stable.iter().map(|(_, version)| *version).collect();
        let open_file_ids = open_files::find_open_for_writing(&stable_versions);
        for (path, _) in stable.into_iter().filter(|(_, version)| open_file_ids.contains(&version.file_id)) {
            self.log_writer(path);
            incomplete.push(path.clone());
        }
        incomplete
    }

    /// Returns the incomplete files of `read`, and those that were written since `read` was taken. Call this after
    /// reading the files.
    pub fn find_incomplete_after_read(&mut self, read: &Fingerprint, now: Instant) -> Vec<PathBuf> {
        let mut incomplete = self.find_incomplete(read, now);
        incomplete.extend(read.list_rewritten());
        incomplete
    }

    /// Returns whether the last check found `path` open for writing.
    pub fn has_writer(&self, path: &Path) -> bool {
        self.observations.get(path).is_some_and(|observation| observation.is_writer_logged)
    }

    /// Records `read` as loaded. The files in `incomplete` count as changed until a later call accepts them.
    pub fn accept(&mut self, mut read: Fingerprint, incomplete: &[PathBuf]) {
        for (path, version) in read.0.iter_mut().filter(|(path, _)| incomplete.contains(path)) {
            // No content has the zero hash, so the file is loaded again even if its previous content is restored.
            if let Some(Some(previous)) = self.loaded.0.get(path) {
                *version = Some(previous.clone());
            }
            if let Some(version) = version {
                version.content_hash = [0; 32];
            }
        }
        self.observations.retain(|path, _| incomplete.contains(path));
        self.loaded = read;
    }

    /// Calls `load` if `paths` have changed and all are complete. Returns `None` if there is nothing new to use.
    pub fn load_if_changed<T>(&mut self, paths: Vec<PathBuf>, load: impl FnOnce() -> T) -> Option<T> {
        let current = Fingerprint::from_paths(paths);
        if current.list_changes(&self.loaded).is_empty() {
            self.accept(current, &[]);
            return None;
        }
        self.load_versions(current, load)
    }

    /// Calls `load` if all of `paths` are complete, whether or not they have changed.
    pub fn load_if_complete<T>(&mut self, paths: Vec<PathBuf>, load: impl FnOnce() -> T) -> Option<T> {
        self.load_versions(Fingerprint::from_paths(paths), load)
    }

    fn load_versions<T>(&mut self, current: Fingerprint, load: impl FnOnce() -> T) -> Option<T> {
        if !self.find_incomplete(&current, Instant::now()).is_empty() {
            return None;
        }
        let value = load();
        if !current.list_rewritten().is_empty() {
            return None;
        }
        self.accept(current, &[]);
        Some(value)
    }

    fn log_writer(&mut self, path: &Path) {
        if let Some(observation) = self.observations.get_mut(path)
            && !observation.is_writer_logged
        {
            observation.is_writer_logged = true;
            tracing::warn!("{}", OpenForWriting(path.to_owned()));
        }
    }
}

/// Returns whether `current` needs no settle time. `loaded` is `None` for a file that was not watched before.
fn is_immediately_stable(
    loaded: Option<&Option<FileVersion>>,
    current: Option<&FileVersion>,
    last_event: Option<WriteEvent>,
) -> bool {
    let is_renamed = last_event == Some(WriteEvent::Renamed);
    match (loaded, current) {
        (Some(Some(loaded)), Some(current)) => {
            let is_symlink_swap = loaded.real_path != current.real_path && last_event.is_none();
            is_symlink_swap || (is_renamed && loaded.file_id != current.file_id)
        }
        (_, Some(current)) => is_renamed || current.modified.elapsed().is_ok_and(|age| age >= SETTLE_TIME),
        // An editor may remove a file just before it writes the new one.
        (loaded, None) => loaded.is_none(),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn start_watching() -> (tempfile::TempDir, PathBuf, FileWatcher) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("policy.yaml");
        std::fs::write(&path, "old").unwrap();
        let watcher = FileWatcher::new(Fingerprint::from_paths([path.clone()]));
        (directory, path, watcher)
    }

    fn is_complete(watcher: &mut FileWatcher, now: Instant) -> bool {
        let current = watcher.loaded().reread();
        watcher.find_incomplete(&current, now).is_empty()
    }

    #[test]
    fn each_write_in_place_restarts_the_settle_time() {
        let (_directory, path, mut watcher) = start_watching();
        let start = Instant::now();
        std::fs::write(&path, "first").unwrap();
        assert!(!is_complete(&mut watcher, start));
        std::fs::write(&path, "first, second").unwrap();
        assert!(!is_complete(&mut watcher, start + SETTLE_TIME));
        assert!(is_complete(&mut watcher, start + SETTLE_TIME * 2));
    }

    /// The `/proc` scan skips this process, so only inotify can see this writer, as with another user's.
    #[test]
    #[cfg(target_os = "linux")]
    fn inotify_alone_finds_the_writer_of_a_truncated_or_recreated_file() {
        for is_recreated in [false, true] {
            let (_directory, path, mut watcher) = start_watching();
            let start = Instant::now();
            if is_recreated {
                std::fs::remove_file(&path).unwrap();
            }
            let mut writer = std::fs::File::create(&path).unwrap();
            writer.write_all(b"partial").unwrap();
            assert!(!is_complete(&mut watcher, start));
            assert!(!is_complete(&mut watcher, start + SETTLE_TIME * 1000));
            drop(writer);
            assert!(is_complete(&mut watcher, start + SETTLE_TIME * 1000));
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn rename_and_symlink_swap_need_no_settle_time() {
        let (directory, path, mut watcher) = start_watching();
        let draft = directory.path().join("draft");
        std::fs::write(&draft, "renamed").unwrap();
        std::fs::rename(&draft, &path).unwrap();
        assert!(is_complete(&mut watcher, Instant::now()));

        // Without this load, the next file could reuse the loaded inode, and would wait as if written in place.
        watcher.accept(watcher.loaded().reread(), &[]);
        let writer = tempfile::NamedTempFile::new_in(directory.path()).unwrap();
        std::fs::write(&writer, "closed after the rename").unwrap();
        drop(writer.persist(&path).unwrap());
        assert!(is_complete(&mut watcher, Instant::now()));

        std::fs::create_dir(directory.path().join("..data")).unwrap();
        std::fs::write(directory.path().join("..data/policy.yaml"), "swapped").unwrap();
        std::os::unix::fs::symlink("..data/policy.yaml", &draft).unwrap();
        std::fs::rename(&draft, &path).unwrap();
        assert!(is_complete(&mut watcher, Instant::now()));
    }
}
