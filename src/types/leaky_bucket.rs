//! A lock-free leaky bucket, for per-user quotas.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The instant from which every bucket measures time.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A leaky bucket whose level is a duration: the time that it needs to drain. The level falls by one second per second.
#[derive(Default)]
pub struct LeakyBucket {
    /// The time at which the bucket is empty, in milliseconds since [`EPOCH`].
    empty_at_millis: AtomicU64,
}

impl LeakyBucket {
    /// Adds `cost` to the level and returns the new level. If that would exceed `capacity`, returns `None` and leaves
    /// the level unchanged.
    pub fn try_acquire(&self, cost: Duration, capacity: Duration) -> Option<Duration> {
        self.try_acquire_at(Instant::now(), cost, capacity)
    }

    fn try_acquire_at(&self, now: Instant, cost: Duration, capacity: Duration) -> Option<Duration> {
        let elapsed = now.saturating_duration_since(*EPOCH);
        let mut new_level = Duration::ZERO;
        let update = self.empty_at_millis.try_update(Relaxed, Relaxed, |empty_at_millis| {
            new_level = Duration::from_millis(empty_at_millis).saturating_sub(elapsed) + cost;
            if new_level > capacity {
                return None;
            }
            u64::try_from((elapsed + new_level).as_millis()).ok()
        });
        if update.is_ok() { Some(new_level) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: Duration = Duration::from_millis(100);

    /// Applies `steps` to a new bucket. A step is the time, the cost and the expected level, all in milliseconds.
    fn assert_levels(steps: &[(u64, u64, Option<u64>)]) {
        let bucket = LeakyBucket::default();
        for &(time, cost, expected_level) in steps {
            let now = *EPOCH + Duration::from_millis(time);
            let level = bucket.try_acquire_at(now, Duration::from_millis(cost), CAPACITY);
            assert_eq!(level, expected_level.map(Duration::from_millis), "cost {cost} at {time} ms");
        }
    }

    #[test]
    fn costs_accumulate_up_to_the_capacity() {
        assert_levels(&[(0, 40, Some(40)), (0, 60, Some(100)), (0, 1, None)]);
    }

    #[test]
    fn rejected_cost_leaves_the_level_unchanged() {
        assert_levels(&[(0, 101, None), (0, 70, Some(70)), (0, 31, None), (0, 30, Some(100))]);
    }

    #[test]
    fn level_falls_by_the_elapsed_time() {
        assert_levels(&[(0, 100, Some(100)), (29, 30, None), (30, 30, Some(100)), (80, 0, Some(50))]);
    }

    #[test]
    fn idle_time_does_not_increase_the_capacity() {
        assert_levels(&[(0, 100, Some(100)), (60_000, 101, None), (60_000, 100, Some(100)), (60_000, 1, None)]);
    }

    #[test]
    fn concurrent_threads_acquire_exactly_the_capacity() {
        let bucket = LeakyBucket::default();
        let count_acquisitions =
            || (0..100).filter_map(|_| bucket.try_acquire_at(*EPOCH, Duration::from_millis(1), CAPACITY)).count();
        let acquisition_count: usize = std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(count_acquisitions));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert_eq!(acquisition_count, 100);
    }
}
