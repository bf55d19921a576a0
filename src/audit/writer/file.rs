//! The open audit file, or standard output. Every function here can block.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::telemetry::log::write_remaining;

pub struct LogFile {
    pub file: Arc<File>,
    /// `None` for standard output.
    pub path: Option<PathBuf>,
    /// False for a pipe, a socket or a device, which is only ever written.
    pub is_regular: bool,
    /// The file's length as last seen, plus what this process has written since.
    pub expected_length: u64,
    id: (u64, u64),
    /// False if a parent process passed an anonymous temporary file, which is not a deleted log.
    was_linked: bool,
}

pub enum FileChange {
    None,
    /// The path names another file, or none.
    Detached,
    Truncated,
}

pub enum AppendResult {
    /// The bytes are in a regular file, and end at `end_offset`.
    Written { end_offset: u64 },
    /// The bytes went to a pipe, a socket or a device.
    Streamed,
    /// The file had been truncated since the last check, so the write was undone.
    Truncated,
}

impl LogFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // If `metadata` fails for any reason but a missing file, `open` reports that error.
        let existing = path.metadata().ok();
        let is_special = existing.as_ref().is_some_and(|metadata| !metadata.is_file());
        let file = OpenOptions::new().read(!is_special).append(true).create(true).mode(0o600).open(path)?;
        if existing.is_none() {
            sync_parent_directory(path);
        }
        Self::new(file, Some(path.to_owned()))
    }

    pub fn open_stdout() -> io::Result<Self> {
        Self::new(File::from(io::stdout().as_fd().try_clone_to_owned()?), None)
    }

    fn new(file: File, path: Option<PathBuf>) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            file: Arc::new(file),
            path,
            is_regular: metadata.is_file(),
            expected_length: metadata.len(),
            id: get_file_id(&metadata),
            was_linked: metadata.nlink() > 0,
        })
    }

    /// Compares the file at the path with the open one, in one system call.
    pub fn detect_change(&mut self) -> io::Result<FileChange> {
        if !self.is_regular {
            return Ok(FileChange::None);
        }
        let metadata = match &self.path {
            Some(path) => path.metadata(),
            None => self.file.metadata(),
        };
        let metadata = match metadata {
            Ok(metadata) if get_file_id(&metadata) == self.id => metadata,
            Ok(_) => return Ok(FileChange::Detached),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(FileChange::Detached),
            Err(error) => return Err(error),
        };
        if self.was_linked && metadata.nlink() == 0 {
            return Ok(FileChange::Detached);
        }
        if metadata.len() < self.expected_length {
            return Ok(FileChange::Truncated);
        }
        self.expected_length = metadata.len();
        Ok(FileChange::None)
    }

    /// Checks the open file, which may no longer be the one at the path.
    pub fn is_truncated(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.len() < self.expected_length)
    }

    pub fn is_deleted(&self) -> io::Result<bool> {
        Ok(self.file.metadata()?.nlink() == 0)
    }

    /// Appends `bytes` from index `sent_count` on. `sent_count` advances even if the write then fails.
    pub fn append(&mut self, bytes: &[u8], sent_count: &mut usize) -> io::Result<AppendResult> {
        let previous_count = *sent_count;
        let write_result = write_remaining(&mut &*self.file, bytes, sent_count);
        let written_count = (*sent_count - previous_count) as u64;
        self.expected_length += written_count;
        if !self.is_regular {
            return write_result.map(|()| AppendResult::Streamed);
        }
        // This offset is exact even if another process appends to the file.
        let end_offset = (&*self.file).stream_position()?;
        if written_count > 0 && end_offset < self.expected_length && self.undo_write(end_offset, written_count)? {
            self.expected_length -= written_count;
            *sent_count = previous_count;
            return Ok(AppendResult::Truncated);
        }
        write_result.map(|()| AppendResult::Written { end_offset })
    }

    /// Removes the `byte_count` bytes before `end_offset`. Returns false if they are not the end of the file.
    fn undo_write(&self, end_offset: u64, byte_count: u64) -> io::Result<bool> {
        if byte_count > end_offset || self.file.metadata()?.len() != end_offset {
            return Ok(false);
        }
        self.file.set_len(end_offset - byte_count)?;
        Ok(true)
    }

    /// Sets `expected_length` and the write offset to the file's current length.
    pub fn seek_to_end(&mut self) -> io::Result<()> {
        self.expected_length = (&*self.file).seek(SeekFrom::End(0))?;
        Ok(())
    }

    /// Appends a line feed if the last line has none, and returns whether it did.
    pub fn terminate_last_line(&mut self) -> io::Result<bool> {
        if !self.is_regular || self.path.is_none() {
            return Ok(false);
        }
        self.seek_to_end()?;
        if self.expected_length == 0 || self.ends_with(b"\n")? {
            return Ok(false);
        }
        (&*self.file).write_all(b"\n")?;
        self.expected_length += 1;
        Ok(true)
    }

    /// Removes `suffix` if the file ends with it, so that data from another process is never removed.
    pub fn remove_suffix(&mut self, suffix: &[u8]) -> io::Result<()> {
        self.seek_to_end()?;
        if !suffix.is_empty() && self.ends_with(suffix)? {
            self.file.set_len(self.expected_length - suffix.len() as u64)?;
            self.seek_to_end()?;
        }
        Ok(())
    }

    fn ends_with(&self, suffix: &[u8]) -> io::Result<bool> {
        let Some(offset) = self.expected_length.checked_sub(suffix.len() as u64) else { return Ok(false) };
        let mut end = vec![0; suffix.len()];
        self.file.read_exact_at(&mut end, offset)?;
        Ok(end == suffix)
    }

    /// Opens the same file without `O_APPEND`, under which Linux ignores the offset of a `pwrite`.
    pub fn open_for_overwrite(&self) -> io::Result<File> {
        let file = OpenOptions::new().write(true).open(self.path.as_deref().unwrap_or(Path::new("/dev/stdout")))?;
        if get_file_id(&file.metadata()?) != self.id {
            return Err(io::Error::other("the file was replaced during its repair"));
        }
        Ok(file)
    }
}

fn get_file_id(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// Makes a new file's name durable. Not every file system or directory mode allows that, so a failure is a warning.
fn sync_parent_directory(path: &Path) {
    let directory = path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."));
    if let Err(error) = File::open(directory).and_then(|directory| directory.sync_all()) {
        tracing::warn!("cannot sync the audit log's directory: {error}");
    }
}
