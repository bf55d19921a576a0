//! Where a stream is cut changes nothing, the size limit holds, and what we write reads back the same.
#![no_main]

use bytes::Bytes;
use callward::protocol::sse::{Event, Reader};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some(([limit, sizes @ ..], stream)) = data.split_first_chunk::<4>() else { return };
    let limit = usize::from(*limit) * 4;
    let whole = read(stream, limit, &[usize::MAX]);
    assert_eq!(read(stream, limit, &[1]), whole);
    assert_eq!(read(stream, limit, &sizes.map(|size| usize::from(size) + 1)), whole);
    for event in whole.0 {
        assert!(event.data.as_ref().is_none_or(|data| data.len() <= limit));
        let event = Event { name: None, ..event };
        assert_eq!(read(&event.clone().encode().concat(), 1 << 20, &[usize::MAX]), (vec![event], false));
    }
});

/// The events, and whether the stream went over the limit.
fn read(mut stream: &[u8], limit: usize, sizes: &[usize]) -> (Vec<Event>, bool) {
    let (mut reader, mut events, mut sizes) = (Reader::new(limit), Vec::new(), sizes.iter().cycle());
    while !stream.is_empty() {
        let chunk = stream.split_off(..stream.len().min(*sizes.next().unwrap())).unwrap();
        reader.push(Bytes::copy_from_slice(chunk));
        while let Some(event) = reader.next_event().transpose() {
            let Ok(event) = event else { return (events, true) };
            events.push(event);
        }
        assert!(reader.buffered_bytes() <= 2 * limit + 16);
    }
    (events, false)
}
