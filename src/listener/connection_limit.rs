//! The `connections` limit. At the limit, a connection of the client with the most connections is evicted.

use std::collections::{HashMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout_at;

use super::fd_limits::FdLimits;

/// The maximum time that a connection waits for a permit.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(2);
/// The delay before a busy connection is evicted. It exceeds the monitor's check interval, so that an idle connection
/// of the same client is evicted first.
const BUSY_EVICTION_DELAY: Duration = Duration::from_secs(2);

pub struct ConnectionLimiter {
    max_connections: usize,
    max_overflow: usize,
    /// The number of permits. It changes only while `clients` is locked.
    connection_count: Gauge,
    /// The clients that hold a permit, by certificate thumbprint.
    clients: Mutex<HashMap<String, Arc<ClientState>>>,
    queue_slots: Arc<Semaphore>,
    permit_released: Notify,
}

#[derive(Default)]
struct ClientState {
    permit_count: AtomicUsize,
    /// The time at which each pending eviction was requested, oldest first.
    pending_evictions: Mutex<VecDeque<Instant>>,
}

impl ClientState {
    /// Returns the number of permits that remain after the pending evictions.
    fn count_retained_permits(&self) -> usize {
        self.permit_count.load(Relaxed).saturating_sub(self.pending_evictions.lock().len())
    }
}

pub struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    thumbprint: String,
    client: Arc<ClientState>,
    is_evicted: bool,
}

pub enum AcquireResult {
    Acquired(ConnectionPermit),
    /// No permit was released within `QUEUE_TIMEOUT`. The connection holds its queue slot while it sends the
    /// `overloaded` error.
    TimedOut(OwnedSemaphorePermit),
    /// The connection must be closed without a response.
    QueueFull,
}

impl ConnectionLimiter {
    pub fn new(limits: &FdLimits, connection_count: Gauge) -> Self {
        Self {
            max_connections: limits.max_connections,
            max_overflow: limits.max_overflow,
            connection_count,
            clients: Mutex::default(),
            queue_slots: Arc::new(Semaphore::new(limits.max_overflow)),
            permit_released: Notify::new(),
        }
    }

    /// Acquires a permit for a connection that arrived at `now` from the client with certificate `thumbprint`.
    pub async fn acquire_permit(self: &Arc<Self>, thumbprint: &str, now: Instant) -> AcquireResult {
        if let Some(permit) = self.try_acquire_with_eviction(thumbprint, now) {
            return AcquireResult::Acquired(permit);
        }
        let Ok(queue_slot) = self.queue_slots.clone().try_acquire_owned() else { return AcquireResult::QueueFull };
        match timeout_at((now + QUEUE_TIMEOUT).into(), self.wait_for_permit(thumbprint)).await {
            Ok(permit) => AcquireResult::Acquired(permit),
            Err(_) => AcquireResult::TimedOut(queue_slot),
        }
    }

    /// Grants the permit before the evicted connection closes; otherwise the evicted client could reacquire it.
    fn try_acquire_with_eviction(self: &Arc<Self>, thumbprint: &str, now: Instant) -> Option<ConnectionPermit> {
        let mut clients = self.clients.lock();
        if self.count_permits() >= self.max_connections + self.max_overflow {
            return None;
        }
        if self.count_permits() >= self.max_connections {
            let own_count = clients.get(thumbprint).map_or(0, |client| client.count_retained_permits());
            let largest_client = clients.values().max_by_key(|client| client.count_retained_permits())?;
            if largest_client.count_retained_permits() <= own_count + 1 {
                return None;
            }
            largest_client.pending_evictions.lock().push_back(now);
        }
        Some(self.grant_permit(&mut clients, thumbprint))
    }

    async fn wait_for_permit(self: &Arc<Self>, thumbprint: &str) -> ConnectionPermit {
        loop {
            // Registers before the check, so that no release between the check and the wait is missed.
            let mut released = pin!(self.permit_released.notified());
            released.as_mut().enable();
            {
                let mut clients = self.clients.lock();
                if self.count_permits() < self.max_connections {
                    return self.grant_permit(&mut clients, thumbprint);
                }
            }
            released.await;
        }
    }

    fn grant_permit(
        self: &Arc<Self>,
        clients: &mut HashMap<String, Arc<ClientState>>,
        thumbprint: &str,
    ) -> ConnectionPermit {
        let client = clients.entry(thumbprint.to_owned()).or_default().clone();
        client.permit_count.fetch_add(1, Relaxed);
        self.connection_count.inc();
        ConnectionPermit { limiter: self.clone(), thumbprint: thumbprint.to_owned(), client, is_evicted: false }
    }

    fn count_permits(&self) -> usize {
        self.connection_count.get() as usize
    }
}

impl ConnectionPermit {
    /// Returns true if this connection must close. Each pending eviction of its client selects one connection.
    pub fn should_evict(&mut self, is_idle: bool, now: Instant) -> bool {
        let is_due = |requested_at: &mut Instant| is_idle || now - *requested_at >= BUSY_EVICTION_DELAY;
        self.is_evicted = self.client.pending_evictions.lock().pop_front_if(is_due).is_some();
        self.is_evicted
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut clients = self.limiter.clients.lock();
        self.limiter.connection_count.dec();
        // A connection that closes for another reason satisfies a pending eviction too.
        if !self.is_evicted {
            self.client.pending_evictions.lock().pop_front();
        }
        if self.client.permit_count.fetch_sub(1, Relaxed) == 1 {
            clients.remove(&self.thumbprint);
        }
        drop(clients);
        self.limiter.permit_released.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Returns a limiter whose `max_connections` permits all belong to the client `first`.
    fn fill_limiter(max_connections: usize, max_overflow: usize) -> (Arc<ConnectionLimiter>, Vec<ConnectionPermit>) {
        let limits = FdLimits { max_connections, max_handshakes: 1, max_overflow };
        let limiter = Arc::new(ConnectionLimiter::new(&limits, Gauge::default()));
        let acquire = |_| limiter.try_acquire_with_eviction("first", Instant::now()).unwrap();
        let permits = (0..max_connections).map(acquire).collect();
        (limiter, permits)
    }

    #[test]
    fn evictions_stop_at_an_even_split_or_at_the_overflow_limit() {
        for (max_connections, max_overflow, expected_count) in [(1, 9, 0), (2, 9, 1), (3, 9, 1), (8, 9, 4), (8, 2, 2)] {
            let ((limiter, mut first), now) = (fill_limiter(max_connections, max_overflow), Instant::now());
            assert!(limiter.try_acquire_with_eviction("first", now).is_none());
            let second: Vec<_> = (0..9).filter_map(|_| limiter.try_acquire_with_eviction("second", now)).collect();
            assert_eq!(second.len(), expected_count, "{max_connections} {max_overflow}");
            first.retain_mut(|permit| !permit.should_evict(true, now));
            assert_eq!((first.len() + second.len(), limiter.count_permits()), (max_connections, max_connections));
            drop((first, second));
            assert!(limiter.clients.lock().is_empty());
        }
    }

    #[test]
    fn busy_connection_is_evicted_only_after_the_delay() {
        let ((limiter, mut first), now) = (fill_limiter(2, 1), Instant::now());
        let _second = limiter.try_acquire_with_eviction("second", now).unwrap();
        assert!(!first[0].should_evict(false, now + BUSY_EVICTION_DELAY - Duration::from_millis(1)));
        assert!(first[0].should_evict(false, now + BUSY_EVICTION_DELAY));
        assert!(!first[1].should_evict(true, now + BUSY_EVICTION_DELAY));
    }

    #[test]
    fn closed_connection_cancels_a_pending_eviction() {
        let ((limiter, mut first), now) = (fill_limiter(2, 1), Instant::now());
        let _second = limiter.try_acquire_with_eviction("second", now).unwrap();
        first.pop();
        assert!(!first[0].should_evict(true, now));
    }

    #[tokio::test]
    async fn each_release_wakes_one_queued_connection() {
        let (limiter, permits) = fill_limiter(2, 2);
        let acquire = || Box::pin(limiter.acquire_permit("first", Instant::now() + Duration::from_secs(3600)));
        let mut queued = [acquire(), acquire()];
        assert!(queued.iter_mut().all(|future| future.now_or_never().is_none()));
        assert!(matches!(acquire().now_or_never(), Some(AcquireResult::QueueFull)));
        drop(permits);
        let results = queued.map(FutureExt::now_or_never);
        assert!(matches!(results, [Some(AcquireResult::Acquired(_)), Some(AcquireResult::Acquired(_))]));
    }

    #[tokio::test]
    async fn timed_out_connection_holds_its_queue_slot() {
        let (limiter, _permits) = fill_limiter(1, 1);
        let arrival_time = Instant::now() - QUEUE_TIMEOUT;
        let timed_out = limiter.acquire_permit("second", arrival_time).await;
        assert!(matches!(timed_out, AcquireResult::TimedOut(_)));
        assert!(matches!(limiter.acquire_permit("second", arrival_time).await, AcquireResult::QueueFull));
        drop(timed_out);
        assert!(matches!(limiter.acquire_permit("second", arrival_time).await, AcquireResult::TimedOut(_)));
    }
}
