//! Tracks writes to watched files through inotify. It needs only read access, and sees the writers of every user and
//! container on this kernel, from the moment that a file is first watched.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::WriteEvent;

/// A watch on the file itself also works for a bind mount or another hard link.
const FILE_EVENTS: WatchFlags = WatchFlags::MODIFY.union(WatchFlags::CLOSE_WRITE);
/// A watch on its directory covers a new file of the same name. `MODIFY` is omitted, because the audit log may be there.
const DIRECTORY_EVENTS: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::CLOSE_WRITE).union(WatchFlags::MOVE).union(WatchFlags::DELETE);

/// One instance serves the process, since a user may have only 128 by default.
static TRACKER: LazyLock<Option<Mutex<Tracker>>> = LazyLock::new(|| {
    let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    Some(Mutex::new(Tracker { descriptor, last_events: HashMap::new(), pending_closes: HashSet::new() }))
});

struct Tracker {
    descriptor: OwnedFd,
    /// Keyed by watch descriptor and file name. The name is empty for a watch on the file itself.
    last_events: HashMap<(i32, OsString), WriteEvent>,
    /// Files that were just renamed to their final name. Temporary file libraries close a file only after the rename, so the
    /// next close is part of the replacement.
    pending_closes: HashSet<(i32, OsString)>,
}

impl Tracker {
    /// Returns the keys of `real_path` in `last_events`. Adding a watch again returns the same descriptor.
    fn add_watches(&self, real_path: &Path) -> [Option<(i32, OsString)>; 2] {
        let add = |path: &Path, events| inotify::add_watch(&self.descriptor, path, events).ok();
        let directory_key = || Some((add(real_path.parent()?, DIRECTORY_EVENTS)?, real_path.file_name()?.to_owned()));
        [add(real_path, FILE_EVENTS).map(|watch| (watch, OsString::new())), directory_key()]
    }

    fn read_events(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.descriptor, &mut buffer);
        while let Ok(event) = reader.next() {
            let flags = event.events();
            let name = OsStr::from_bytes(event.file_name().map_or(&[], |name| name.to_bytes()));
            let key = (event.wd(), name.to_owned());
            let was_close_pending = self.pending_closes.remove(&key);
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                // A lost close event would block its file permanently.
                self.last_events.clear();
            } else if flags.contains(ReadFlags::IGNORED) {
                self.last_events.retain(|(watch, _), _| *watch != event.wd());
            } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MODIFY) {
                self.last_events.insert(key, WriteEvent::Written);
            } else if flags.contains(ReadFlags::CLOSE_WRITE) {
                self.last_events.insert(key, if was_close_pending { WriteEvent::Renamed } else { WriteEvent::Closed });
            } else if flags.contains(ReadFlags::MOVED_TO) {
                self.pending_closes.insert(key.clone());
                self.last_events.insert(key, WriteEvent::Renamed);
            } else {
                self.last_events.remove(&key);
            }
        }
    }
}

pub fn is_available() -> bool {
    TRACKER.is_some()
}

/// Starts watching `real_path`, if it is a regular file, and drains the kernel's queue of events.
pub fn watch(real_path: &Path) {
    get_last_event(real_path);
}

/// Returns `None` if no write to `real_path` was observed.
pub fn get_last_event(real_path: &Path) -> Option<WriteEvent> {
    if !real_path.is_file() {
        return None;
    }
    let mut tracker = TRACKER.as_ref()?.lock();
    let keys = tracker.add_watches(real_path);
    tracker.read_events();
    keys.iter().flatten().filter_map(|key| tracker.last_events.get(key).copied()).max()
}
