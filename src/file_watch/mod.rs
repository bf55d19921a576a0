//! Builds values from files, and rebuilds them when the files have changed and are completely written.

mod fingerprint;
mod open_files;
mod watcher;
#[cfg(target_os = "linux")]
mod write_events;

/// Other systems have no inotify, so only the settle time applies there.
#[cfg(not(target_os = "linux"))]
mod write_events {
    pub fn is_available() -> bool {
        false
    }

    pub fn watch(_: &std::path::Path) {}

    pub fn get_last_event(_: &std::path::Path) -> Option<super::WriteEvent> {
        None
    }
}

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

pub use self::fingerprint::Fingerprint;
pub use self::watcher::FileWatcher;
pub use self::write_events::is_available as has_write_events;

/// The last inotify event of a file. If the watches of the file and its directory disagree, the later variant applies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only inotify reports these"))]
enum WriteEvent {
    /// Its writer closed it.
    Closed,
    /// It was renamed to its present name.
    Renamed,
    /// It was created or written, and not closed since.
    Written,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is not UTF-8 text; save the file as UTF-8", .0.display())]
    InvalidUtf8(PathBuf),
}

/// The file at this path cannot be loaded yet, because a process is writing to it.
#[derive(Debug, thiserror::Error)]
#[error("{} is open for writing, and is not loaded until it is closed; if no writer is left, touch it", .0.display())]
pub struct OpenForWriting(pub PathBuf);

/// A value that is built from files. `E` is the error type of the function that builds it.
pub struct Watched<T, E> {
    value: ArcSwap<T>,
    paths: Vec<PathBuf>,
    watcher: Mutex<FileWatcher>,
    build: Box<dyn Fn() -> Result<T, E> + Send + Sync>,
}

impl<T, E: From<OpenForWriting>> Watched<T, E> {
    /// Calls `build`, which must read only `paths`, and starts watching them.
    pub fn new(
        paths: impl IntoIterator<Item = PathBuf>,
        build: impl Fn() -> Result<T, E> + Send + Sync + 'static,
    ) -> Result<Self, E> {
        let paths: Vec<_> = paths.into_iter().collect();
        let (value, watcher) = load_and_watch(paths.clone(), &build)?;
        Ok(Self { value: ArcSwap::from_pointee(value), paths, watcher: Mutex::new(watcher), build: Box::new(build) })
    }

    pub fn get(&self) -> Guard<Arc<T>> {
        self.value.load()
    }

    /// Rebuilds the value if a file has changed and is complete. If that fails, the previous value is kept, and the
    /// error is returned once for each change.
    pub fn refresh(&self) -> Result<(), E> {
        let mut watcher = self.watcher.lock();
        if let Some(result) = watcher.load_if_changed(self.paths.clone(), &self.build) {
            self.value.store(Arc::new(result?));
        }
        Ok(())
    }
}

/// Calls `load` for the first load of `paths`, and returns a watcher for them.
///
/// The configuration loader has already waited for these files, so [`OpenForWriting`] occurs only if a writer has
/// started since then.
pub fn load_and_watch<T, E: From<OpenForWriting>>(
    paths: Vec<PathBuf>,
    load: impl FnOnce() -> Result<T, E>,
) -> Result<(T, FileWatcher), E> {
    let files = Fingerprint::from_paths(paths);
    let value = load()?;
    let rewritten = files.list_rewritten();
    for (path, version) in &files.0 {
        let last_event = version.as_ref().and_then(|version| write_events::get_last_event(&version.real_path));
        if last_event == Some(WriteEvent::Written) || rewritten.contains(path) {
            return Err(OpenForWriting(path.clone()).into());
        }
    }
    Ok((value, FileWatcher::new(files)))
}

/// Reads a UTF-8 file, and removes its byte-order mark.
pub fn read_text_file(path: &Path) -> Result<String, ReadError> {
    let bytes = std::fs::read(path).map_err(|cause| ReadError::Io { path: path.to_owned(), cause })?;
    let text = String::from_utf8(bytes).map_err(|_| ReadError::InvalidUtf8(path.to_owned()))?;
    match text.strip_prefix('\u{FEFF}') {
        Some(without_mark) => Ok(without_mark.to_owned()),
        None => Ok(text),
    }
}
