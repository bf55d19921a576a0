//! The process log on standard error. Messages are masked, and a separate thread writes them, so a blocked reader
//! delays no request.

use std::fmt::{self, Write as _};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, SystemTime};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use crate::scan::LogMasker;
use crate::scan::mask_and_truncate;
use crate::types::escape_control_characters;

/// Messages beyond this count are dropped while standard error is blocked. Checkpoints never are.
const MAX_QUEUED_MESSAGES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const FULL_PIPE_DELAY: Duration = Duration::from_millis(2);

enum Command {
    /// A message holds its permit until it is written.
    Line(String, Option<OwnedSemaphorePermit>),
    Flush(Sender<()>),
}

#[derive(Clone)]
pub struct ProcessLog {
    commands: Sender<Command>,
    message_permits: Arc<Semaphore>,
    masker: Arc<LogMasker>,
}

impl ProcessLog {
    pub fn start(masker: Arc<LogMasker>) -> io::Result<Self> {
        let (commands, receiver) = channel();
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for command in receiver {
                match command {
                    Command::Line(line, _permit) => {
                        drop(write_remaining(&mut io::stderr().lock(), line.as_bytes(), &mut 0))
                    }
                    Command::Flush(reply_sender) => drop(reply_sender.send(())),
                }
            }
        })?;
        Ok(Self { commands, message_permits: Arc::new(Semaphore::new(MAX_QUEUED_MESSAGES)), masker })
    }

    /// Writes `line` unmasked, and never drops it. It is used only for checkpoints, which occur once a minute.
    pub fn write_line(&self, line: String) {
        let _ = self.commands.send(Command::Line(line + "\n", None));
    }

    /// Blocks until the queued lines are written, or for at most `FLUSH_TIMEOUT`.
    pub fn flush(&self) {
        let (reply_sender, reply_receiver) = channel();
        if self.commands.send(Command::Flush(reply_sender)).is_ok() {
            let _ = reply_receiver.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

/// Writes `bytes` from index `sent_count` on, which advances even if the write then fails. Unlike `write_all`, it
/// waits for a full pipe that another process has made non-blocking.
pub fn write_remaining(output: &mut impl io::Write, bytes: &[u8], sent_count: &mut usize) -> io::Result<()> {
    while let Some(remaining @ [_, ..]) = bytes.get(*sent_count..) {
        match output.write(remaining) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => *sent_count += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => std::thread::sleep(FULL_PIPE_DELAY),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl<S: Subscriber> Layer<S> for ProcessLog {
    /// Disables the events of libraries for all layers, since they may contain request or response data.
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target().starts_with("callward")
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Ok(permit) = self.message_permits.clone().try_acquire_owned() else { return };
        let mut text = EventText::default();
        event.record(&mut text);
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let level = event.metadata().level();
        let message = escape_control_characters(&mask_and_truncate(&self.masker, &text.message));
        let _ = self
            .commands
            .send(Command::Line(format!("{time} {level} {message}{}\n", text.trusted_fields), Some(permit)));
    }
}

#[derive(Default)]
struct EventText {
    message: String,
    /// Named fields contain only values that callward generates, such as `request_id`, so they are not masked.
    trusted_fields: String,
}

impl Visit for EventText {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.trusted_fields, " {name}={value:?}"),
        };
    }
}
