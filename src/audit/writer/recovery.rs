//! Copies a deleted audit file back from its open descriptor, and describes what was restored.

use std::fs::{DirBuilder, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use super::file::LogFile;
use super::queue::Queue;
use crate::audit::chain::Head;

const COMPARISON_BYTES: u64 = 64 << 10;

/// Why records were written a second time.
#[derive(Clone, Copy)]
pub enum Cause {
    Deleted,
    Truncated,
    SyncFailed,
}

/// Appends a `restored` record. `previous` is the record before the first one that was written again from memory;
/// with it, `audit verify` can check that first one even where it overlaps another file.
pub fn record_restoration(queue: &mut Queue, cause: Cause, previous: Option<Head>) {
    let cause = match cause {
        Cause::Deleted => "deleted",
        Cause::Truncated => "truncated",
        Cause::SyncFailed => "sync_failed",
    };
    let mut members = format!(r#","cause":"{cause}""#);
    if let Some(Head { seq, mac }) = previous {
        members += &format!(r#","after_seq":{seq},"after_mac":"{}""#, hex::encode(mac));
    }
    queue.append_event("restored", &members);
}

/// Opens `path`, and first creates its directory if that was removed.
pub fn open_with_directory(path: &Path) -> io::Result<LogFile> {
    if let Some(directory) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    }
    let file = LogFile::open(path)?;
    // A path such as `/dev/stdout` opens the deleted file again.
    if file.is_regular && file.is_deleted()? {
        return Err(io::Error::other("the file was deleted, and no new one can be created at `audit.path`"));
    }
    Ok(file)
}

/// Makes `target` a synced copy of `deleted` by appending what it lacks, so an interrupted copy can be resumed.
/// Returns false, and changes nothing, if the content of `target` is not a prefix of that of `deleted`.
pub fn complete_copy(deleted: &LogFile, target: &mut LogFile) -> io::Result<bool> {
    if !target.is_regular {
        return Ok(false);
    }
    target.seek_to_end()?;
    if !is_prefix(&target.file, target.expected_length, &deleted.file)? {
        return Ok(false);
    }
    let mut source = &*deleted.file;
    source.seek(SeekFrom::Start(target.expected_length))?;
    io::copy(&mut source, &mut &*target.file)?;
    target.file.sync_data()?;
    target.seek_to_end()?;
    Ok(true)
}

/// Copies `deleted` to `PATH.recovered-N`, for when `path` holds other content. Returns the copy's path.
pub fn copy_beside(deleted: &LogFile, path: &Path) -> io::Result<PathBuf> {
    let mut number = 1_u64;
    loop {
        let copy_path = path.with_added_extension(format!("recovered-{number}"));
        if complete_copy(deleted, &mut LogFile::open(&copy_path)?)? {
            return Ok(copy_path);
        }
        number += 1;
    }
}

/// Makes the content of a file that is no longer at `path` durable. A rotation tool may have deleted it meanwhile.
pub fn persist_old_file(old_file: &LogFile, path: &Path) -> io::Result<()> {
    old_file.file.sync_data()?;
    if old_file.is_deleted()? {
        copy_beside(old_file, path)?;
    }
    Ok(())
}

fn is_prefix(prefix: &File, prefix_length: u64, whole: &File) -> io::Result<bool> {
    if prefix_length > whole.metadata()?.len() {
        return Ok(false);
    }
    for offset in (0..prefix_length).step_by(COMPARISON_BYTES as usize) {
        let byte_count = COMPARISON_BYTES.min(prefix_length - offset) as usize;
        let (mut prefix_bytes, mut whole_bytes) = (vec![0; byte_count], vec![0; byte_count]);
        prefix.read_exact_at(&mut prefix_bytes, offset)?;
        whole.read_exact_at(&mut whole_bytes, offset)?;
        if prefix_bytes != whole_bytes {
            return Ok(false);
        }
    }
    Ok(true)
}
