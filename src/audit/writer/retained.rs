//! Batches that were written to the current file and may have to be written again.
//!
//! A batch is retained until it is synced, since the kernel may drop it after a writeback error. It is retained for
//! longer within limits, since `copytruncate` destroys what was written between its copy and its truncation.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::queue::Batch;

const MAX_SYNCED_AGE: Duration = Duration::from_secs(60);
const MAX_SYNCED_BYTES: usize = 4 << 20;

pub struct WrittenBatch {
    pub batch: Batch,
    /// The file offset after its last byte.
    pub end_offset: u64,
    pub written_at: Instant,
}

#[derive(Default)]
pub struct RetainedBatches {
    synced: VecDeque<WrittenBatch>,
    synced_bytes: usize,
    unsynced: VecDeque<WrittenBatch>,
    unsynced_bytes: usize,
}

impl WrittenBatch {
    pub fn get_start_offset(&self) -> u64 {
        self.end_offset.saturating_sub(self.batch.lines.len() as u64)
    }
}

impl RetainedBatches {
    pub fn push(&mut self, written: WrittenBatch) {
        self.unsynced_bytes += written.batch.lines.len();
        self.unsynced.push_back(written);
    }

    pub fn get_unsynced(&self) -> &VecDeque<WrittenBatch> {
        &self.unsynced
    }

    pub fn get_unsynced_bytes(&self) -> usize {
        self.unsynced_bytes
    }

    pub fn mark_synced(&mut self, seq: u64) {
        while let Some(written) = self.unsynced.pop_front_if(|written| written.batch.last_seq <= seq) {
            self.unsynced_bytes -= written.batch.lines.len();
            self.synced_bytes += written.batch.lines.len();
            self.synced.push_back(written);
        }
    }

    /// Drops the synced batches that are past `MAX_SYNCED_AGE` or `MAX_SYNCED_BYTES`.
    pub fn evict(&mut self, now: Instant) {
        while let Some(oldest) = self.synced.pop_front_if(|oldest| {
            self.synced_bytes > MAX_SYNCED_BYTES || now.duration_since(oldest.written_at) > MAX_SYNCED_AGE
        }) {
            self.synced_bytes -= oldest.batch.lines.len();
        }
    }

    /// Removes and returns the last batch, if it ends after `offset`.
    pub fn pop_after(&mut self, offset: u64) -> Option<WrittenBatch> {
        let (batches, byte_count) = if self.unsynced.is_empty() {
            (&mut self.synced, &mut self.synced_bytes)
        } else {
            (&mut self.unsynced, &mut self.unsynced_bytes)
        };
        let written = batches.pop_back_if(|written| written.end_offset > offset)?;
        *byte_count -= written.batch.lines.len();
        Some(written)
    }

    /// Removes all batches, and returns the unsynced ones.
    pub fn take_unsynced(&mut self) -> VecDeque<WrittenBatch> {
        std::mem::take(self).unsynced
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::chain::{Head, NO_PREVIOUS};

    fn retain_batches(count: u64, byte_count: usize, written_at: Instant) -> RetainedBatches {
        let mut retained = RetainedBatches::default();
        for last_seq in 1..=count {
            let previous = Head { seq: last_seq - 1, mac: NO_PREVIOUS };
            let batch = Batch { lines: vec![b'\n'; byte_count], previous, last_seq };
            retained.push(WrittenBatch { batch, end_offset: last_seq * byte_count as u64, written_at });
        }
        retained
    }

    fn pop_all(mut retained: RetainedBatches) -> Vec<u64> {
        std::iter::from_fn(|| retained.pop_after(0)).map(|written| written.batch.last_seq).collect()
    }

    #[test]
    fn only_synced_batches_expire() {
        let now = Instant::now();
        let mut retained = retain_batches(3, 10, now);
        retained.mark_synced(2);
        retained.evict(now + MAX_SYNCED_AGE * 2);
        assert_eq!(pop_all(retained), [3]);
    }

    #[test]
    fn the_oldest_synced_batches_are_evicted_past_the_size_limit() {
        let now = Instant::now();
        let mut retained = retain_batches(5, MAX_SYNCED_BYTES / 2, now);
        retained.mark_synced(4);
        retained.evict(now);
        assert_eq!(pop_all(retained), [5, 4, 3]);
    }
}
