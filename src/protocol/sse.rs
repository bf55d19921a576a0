//! Server-sent events: a parser with a size limit, and an encoder that emits one canonical framing.

use bytes::{Buf, Bytes, BytesMut};

use super::BYTE_ORDER_MARK;

/// A line may exceed the limit on event data by this many bytes, for its field name.
const MAX_FIELD_NAME_BYTES: usize = 16;

const KEEP_ALIVE: Bytes = Bytes::from_static(b": keep-alive\n\n");

/// One event. The default value represents a comment, whose text is discarded.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Event {
    pub id: Option<String>,
    pub retry: Option<u64>,
    /// The event type, or `None` for the default type, `message`.
    pub name: Option<String>,
    pub data: Option<Bytes>,
}

impl Event {
    pub fn from_message(data: Bytes) -> Self {
        Self { data: Some(data), ..Self::default() }
    }

    /// Encodes the event as a prefix, the data and a terminator, to avoid copying large data. `name` is not written.
    pub fn encode(self) -> [Bytes; 3] {
        if self == Self::default() {
            return [KEEP_ALIVE, Bytes::new(), Bytes::new()];
        }
        let mut prefix = String::new();
        if self.data.as_ref().is_some_and(|data| !data.is_empty()) {
            prefix.push_str("event: message\n");
        }
        if let Some(id) = &self.id {
            prefix.extend(["id: ", id, "\n"]);
        }
        if let Some(retry) = self.retry {
            prefix.extend(["retry: ", itoa::Buffer::new().format(retry), "\n"]);
        }
        let Some(mut data) = self.data else { return [prefix.into(), Bytes::new(), Bytes::from_static(b"\n")] };
        prefix.push_str("data: ");
        if memchr::memchr2(b'\n', b'\r', &data).is_some() {
            let lines: Vec<_> = data.split(|byte| matches!(byte, b'\n' | b'\r')).collect();
            data = lines.join(b"\ndata: ".as_slice()).into();
        }
        [prefix.into(), data, Bytes::from_static(b"\n\n")]
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an event is larger than the response_bytes limit")]
pub struct EventTooLarge;

/// Parses a byte stream into events. The result does not depend on chunk boundaries.
pub struct Reader {
    max_bytes: usize,
    /// The unread remainder of the latest chunk.
    chunk: Bytes,
    /// The start of a line that began in an earlier chunk.
    partial_line: BytesMut,
    is_first_line: bool,
    is_after_carriage_return: bool,
    /// The event that is being parsed.
    event: Event,
    /// The data of `event` once it has more than one line. `event.data` is then `None`.
    multiline_data: Vec<u8>,
}

impl Reader {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            chunk: Bytes::new(),
            partial_line: BytesMut::new(),
            is_first_line: true,
            is_after_carriage_return: false,
            event: Event::default(),
            multiline_data: Vec::new(),
        }
    }

    /// Supplies the next `chunk`. Call this only after [`Reader::next_event`] has returned `None`.
    pub fn push(&mut self, chunk: Bytes) {
        self.chunk = chunk;
    }

    /// Returns the number of bytes that are buffered for an incomplete event.
    pub fn buffered_bytes(&self) -> usize {
        self.partial_line.len() + self.data_length()
    }

    fn data_length(&self) -> usize {
        self.multiline_data.len() + self.event.data.as_ref().map_or(0, Bytes::len)
    }

    /// Returns the next complete event, or `None` if more input is needed.
    pub fn next_event(&mut self) -> Result<Option<Event>, EventTooLarge> {
        while let Some(line) = self.next_line()? {
            if line.is_empty() {
                if !self.multiline_data.is_empty() {
                    self.event.data = Some(std::mem::take(&mut self.multiline_data).into());
                }
                if self.event != Event::default() {
                    return Ok(Some(std::mem::take(&mut self.event)));
                }
            } else if line.starts_with(b":") {
                return Ok(Some(Event::default()));
            } else {
                self.parse_field(&line)?;
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> Result<Option<Bytes>, EventTooLarge> {
        // Skips the LF of a CRLF, which may be in the chunk after its CR.
        if !self.chunk.is_empty() && std::mem::take(&mut self.is_after_carriage_return) && self.chunk.starts_with(b"\n")
        {
            self.chunk.advance(1);
        }
        let end = memchr::memchr2(b'\n', b'\r', &self.chunk);
        let partial_length = self.partial_line.len();
        let max_line_bytes = self.max_bytes + MAX_FIELD_NAME_BYTES;
        if partial_length + end.unwrap_or(self.chunk.len()) > max_line_bytes {
            return Err(EventTooLarge);
        }
        let Some(end) = end else {
            self.partial_line.reserve(
                super::get_buffer_capacity(partial_length + self.chunk.len(), max_line_bytes) - partial_length,
            );
            self.partial_line.extend_from_slice(&std::mem::take(&mut self.chunk));
            return Ok(None);
        };
        let mut line = self.chunk.split_to(end);
        self.is_after_carriage_return = self.chunk.get_u8() == b'\r';
        if !self.partial_line.is_empty() {
            self.partial_line.extend_from_slice(&line);
            line = std::mem::take(&mut self.partial_line).freeze();
        }
        if std::mem::take(&mut self.is_first_line) && line.starts_with(BYTE_ORDER_MARK) {
            line.advance(BYTE_ORDER_MARK.len());
        }
        Ok(Some(line))
    }

    /// Applies one `name: value` line to the current event. Unknown fields and invalid values are ignored.
    fn parse_field(&mut self, line: &Bytes) -> Result<(), EventTooLarge> {
        let (name, remainder) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
        let value = remainder.strip_prefix(b": ").or(remainder.strip_prefix(b":")).unwrap_or(remainder);
        let decode_value = || String::from_utf8_lossy(value).into_owned();
        match name {
            b"data" if self.event.data.is_none() && self.multiline_data.is_empty() => {
                self.event.data = Some(line.slice_ref(value));
            }
            b"data" => {
                if let Some(first_line) = self.event.data.take() {
                    self.multiline_data.extend_from_slice(&first_line);
                }
                self.multiline_data.push(b'\n');
                self.multiline_data.extend_from_slice(value);
            }
            b"id" if !value.contains(&0) => self.event.id = Some(decode_value()),
            b"event" if matches!(value, b"" | b"message") => self.event.name = None,
            b"event" => self.event.name = Some(decode_value()),
            b"retry" if let Ok(millis) = decode_value().parse::<u32>() => self.event.retry = Some(millis.into()),
            _ => {}
        }
        if self.data_length() > self.max_bytes { Err(EventTooLarge) } else { Ok(()) }
    }
}
