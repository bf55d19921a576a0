//! Finds writers through `/proc`. It covers those that opened a file before it was watched, but shows only the
//! processes of the same user and PID namespace, or of every user to root. Without `/proc` it finds none.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::fingerprint::FileVersion;

/// A descriptor's link has this mode bit if it is open for writing.
const OWNER_WRITE: u32 = 0o200;

/// Returns the device and inode of each of `files` that another process has open for writing.
pub fn find_open_for_writing(files: &[&FileVersion]) -> Vec<(u64, u64)> {
    let mut file_ids = Vec::new();
    if files.is_empty() {
        return file_ids;
    }
    for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        let process_id = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        if process_id.is_none_or(|id| id == std::process::id()) {
            continue;
        }
        for descriptor in std::fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
            if let Some(file_id) = get_written_file_id(&descriptor.path(), files) {
                file_ids.push(file_id);
            }
        }
    }
    file_ids
}

/// Returns the device and inode of the file behind `descriptor`, if it is open for writing and has the name of one of
/// `files`. Names are compared first, because `stat` on an unrelated file of a network mount can hang.
fn get_written_file_id(descriptor: &Path, files: &[&FileVersion]) -> Option<(u64, u64)> {
    let target = descriptor.read_link().ok()?;
    if !files.iter().any(|file| file.real_path.file_name() == target.file_name())
        || descriptor.symlink_metadata().ok()?.mode() & OWNER_WRITE == 0
    {
        return None;
    }
    let metadata = descriptor.metadata().ok()?;
    Some((metadata.dev(), metadata.ino()))
}
