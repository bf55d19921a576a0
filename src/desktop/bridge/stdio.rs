//! Newline-delimited messages on standard input and output. Both block, so each has its own thread.

use std::io::{self, BufRead, Read, Write};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::MAX_MESSAGE_BYTES;

const QUEUE_CAPACITY: usize = 16;

/// Returns the non-blank lines of standard input. The channel closes at the end of input or at a read error.
pub fn spawn_stdin_reader() -> mpsc::Receiver<Bytes> {
    let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
    std::thread::spawn(move || {
        let mut stdin = io::stdin().lock();
        while let Ok(Some(line)) = read_line(&mut stdin) {
            if !line.trim_ascii().is_empty() && sender.blocking_send(line.into()).is_err() {
                return;
            }
        }
    });
    receiver
}

/// Returns `None` at the end of `input`. A line is truncated to `MAX_MESSAGE_BYTES`, and then fails to parse as JSON.
fn read_line(input: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    if input.by_ref().take(MAX_MESSAGE_BYTES as u64).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    if line.len() == MAX_MESSAGE_BYTES && !line.ends_with(b"\n") {
        input.skip_until(b'\n')?;
    }
    Ok(Some(line))
}

/// The only writer of standard output. A message is written completely or not at all, even if its task is aborted.
pub struct StdoutWriter(mpsc::Sender<QueuedMessage>);

struct QueuedMessage {
    json: Bytes,
    /// Dropped once `json` is written.
    _completion: oneshot::Sender<()>,
}

impl StdoutWriter {
    pub fn spawn() -> Self {
        let (sender, mut receiver) = mpsc::channel::<QueuedMessage>(QUEUE_CAPACITY);
        std::thread::spawn(move || {
            let mut stdout = io::stdout().lock();
            while let Some(message) = receiver.blocking_recv() {
                if write_line(&mut stdout, &message.json).is_err() {
                    return;
                }
            }
        });
        Self(sender)
    }

    /// Returns once `json` is written, so that a slow client applies backpressure to its streams.
    pub async fn write_message(&self, json: Bytes) {
        let (completion, completed) = oneshot::channel();
        if self.0.send(QueuedMessage { json, _completion: completion }).await.is_ok() {
            let _ = completed.await;
        }
    }

    /// Completes once a write has failed, which means that the client has closed the pipe.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

/// Writes `json` without its line breaks, which in valid JSON can only be whitespace between tokens.
fn write_line(output: &mut impl Write, json: &[u8]) -> io::Result<()> {
    let mut line = json.to_vec();
    line.retain(|byte| !matches!(byte, b'\n' | b'\r'));
    line.push(b'\n');
    output.write_all(&line)?;
    output.flush()
}
