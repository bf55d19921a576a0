//! Spawns a child process, reads its output by lines, and terminates its process group.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::timeout;

use super::StdioSettings;
use crate::scan::PemBodyFilter;

/// The only environment variables that a child inherits. The others may hold callward's own secrets.
const INHERITED_VARIABLES: [&str; 7] = ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR"];
/// How long a child has to exit after its standard input is closed, and again after SIGTERM.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LOG_LINE_BYTES: usize = 16 * 1024;

/// A child that leads its own process group. Dropping it kills the group, grandchildren included.
pub struct ProcessGroup {
    pub child: Child,
    leader: Option<Pid>,
}

impl ProcessGroup {
    pub fn spawn(settings: &StdioSettings) -> io::Result<Self> {
        let (program, arguments) = settings.command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let child = Command::new(program)
            .args(arguments)
            .current_dir(&settings.directory)
            .env_clear()
            .envs(INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs(settings.env.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        Ok(Self { leader: child.id().and_then(|id| Pid::from_raw(i32::try_from(id).ok()?)), child })
    }

    fn send_signal(&self, signal: Signal) {
        if let Some(leader) = self.leader {
            // It fails only when the group is already gone.
            let _ = kill_process_group(leader, signal);
        }
    }

    /// Terminates a child whose standard input has been closed, and returns a description of its exit status.
    pub async fn terminate(mut self) -> String {
        for signal in [Signal::TERM, Signal::KILL] {
            if timeout(EXIT_TIMEOUT, self.child.wait()).await.is_err() {
                self.send_signal(signal);
            }
        }
        match self.child.wait().await {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.send_signal(Signal::KILL);
    }
}

pub enum Line {
    Complete(Vec<u8>),
    /// The start of a line over the limit. The rest was read and dropped.
    Truncated(Vec<u8>),
}

/// Reads one line of up to `max_bytes` from `reader`. Returns `None` at the end of the stream.
pub async fn read_line(reader: &mut (impl AsyncBufRead + Unpin), max_bytes: usize) -> Option<Line> {
    let mut line = Vec::new();
    (&mut *reader).take(max_bytes as u64 + 2).read_until(b'\n', &mut line).await.ok().filter(|count| *count > 0)?;
    let is_ended = line.ends_with(b"\n");
    line.truncate(line.trim_ascii_end().len());
    if line.len() <= max_bytes {
        return Some(Line::Complete(line));
    }
    let mut rest = if is_ended { vec![b'\n'] } else { Vec::new() };
    while !rest.ends_with(b"\n") {
        rest.clear();
        (&mut *reader)
            .take(MAX_LOG_LINE_BYTES as u64)
            .read_until(b'\n', &mut rest)
            .await
            .ok()
            .filter(|count| *count > 0)?;
    }
    Some(Line::Truncated(line))
}

/// Logs a child's standard error, which the process log masks. Reading it keeps the child from blocking.
pub async fn log_stderr(errors: ChildStderr, name: &str, secrets: &[String]) {
    let mut errors = BufReader::new(errors);
    let mut pem_filter = PemBodyFilter::default();
    while let Some(Line::Complete(line) | Line::Truncated(line)) = read_line(&mut errors, MAX_LOG_LINE_BYTES).await {
        let line = secrets
            .iter()
            .fold(String::from_utf8_lossy(&line).into_owned(), |line, secret| line.replace(secret, "***"));
        // The process log masks each line separately, and cannot recognise the middle of a private key.
        let line = pem_filter.filter_line(&line);
        if !line.is_empty() {
            tracing::info!("{name}: stderr: {line}");
        }
    }
}
