//! The `buffered_bytes` limit, which applies to the process, to each server and to each caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use super::memory_waiters::{Waiter, notify_release};
use crate::types::{ErrorType, RequestError, UserQuota};

/// The maximum time that a request waits for memory.
const WAIT_TIMEOUT: Duration = Duration::from_secs(1);

/// The memory counters and limits of one server.
pub struct MemoryLimits {
    /// The bytes reserved by the requests of all servers.
    pub process_bytes: Arc<AtomicUsize>,
    pub process_limit: usize,
    /// The bytes reserved by the requests of this server.
    pub server_bytes: Arc<AtomicUsize>,
    pub server_limit: usize,
    pub user_limit: usize,
}

/// The counters against which one request reserves memory.
#[derive(Clone)]
pub struct MemoryBudget {
    limits: Arc<MemoryLimits>,
    account: Option<Arc<UserQuota>>,
}

impl MemoryBudget {
    pub fn new(limits: Arc<MemoryLimits>, account: Option<Arc<UserQuota>>) -> Self {
        Self { limits, account }
    }

    /// Returns a budget without limits, for callward's own requests and for commands.
    pub fn unlimited() -> Self {
        let limits = MemoryLimits {
            process_bytes: Arc::default(),
            process_limit: usize::MAX,
            server_bytes: Arc::default(),
            server_limit: usize::MAX,
            user_limit: usize::MAX,
        };
        Self::new(Arc::new(limits), None)
    }

    /// Returns true if the budget belongs to a caller, and false for callward's own requests.
    pub fn has_caller(&self) -> bool {
        self.account.is_some()
    }

    /// Returns a reservation of zero bytes.
    pub fn create_reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    /// Reserves `bytes` that are already allocated, even above a limit. Later requests then have to wait.
    pub(super) fn force_reserve(&self, bytes: usize) -> Reservation {
        for (counter, _) in self.counters() {
            counter.fetch_add(bytes, SeqCst);
        }
        Reservation { budget: self.clone(), bytes }
    }

    /// Returns each counter with its limit: the process's, the server's and, if there is one, the caller's.
    fn counters(&self) -> impl Iterator<Item = (&AtomicUsize, usize)> {
        let limits = &self.limits;
        let caller = self.account.as_ref().map(|account| (&account.buffered_bytes, limits.user_limit));
        [(&*limits.process_bytes, limits.process_limit), (&*limits.server_bytes, limits.server_limit)]
            .into_iter()
            .chain(caller)
    }

    /// Adds `bytes` to every counter, or to none. The error is the last counter that would exceed its limit.
    fn try_reserve(&self, bytes: usize) -> Result<(), &AtomicUsize> {
        let mut result = Ok(());
        for (counter, limit) in self.counters() {
            if counter.fetch_add(bytes, SeqCst) + bytes > limit {
                result = Err(counter);
            }
        }
        if result.is_err() {
            self.subtract_bytes(bytes);
        }
        result
    }

    /// Retries the reservation of `bytes` whenever memory of the full counter is released.
    async fn wait_and_reserve(&self, bytes: usize, wait_timeout: Duration) -> Result<(), RequestError> {
        let mut waiter = Waiter::new(self.counters().map(|(counter, _)| counter));
        let retry = async {
            while let Err(full_counter) = self.try_reserve(bytes) {
                waiter.wait_for_release(full_counter).await;
            }
        };
        // The last attempt covers a release that woke only a larger request, which did not fit.
        if timeout(wait_timeout, retry).await.is_ok() || self.try_reserve(bytes).is_ok() {
            return Ok(());
        }
        Err(ErrorType::Overloaded
            .to_error("callward is overloaded.")
            .with_reason("the buffered_bytes limit is reached"))
    }

    fn subtract_bytes(&self, bytes: usize) {
        for (counter, _) in self.counters() {
            counter.fetch_sub(bytes, SeqCst);
        }
    }
}

/// Bytes that count against the limits until this value is dropped.
pub struct Reservation {
    budget: MemoryBudget,
    bytes: usize,
}

impl Reservation {
    /// Grows the reservation to `bytes`. If a limit is reached, it waits for up to `WAIT_TIMEOUT`.
    pub async fn grow_to(&mut self, bytes: usize) -> Result<(), RequestError> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let additional_bytes = bytes - self.bytes;
        if self.budget.try_reserve(additional_bytes).is_err() {
            Box::pin(self.budget.wait_and_reserve(additional_bytes, WAIT_TIMEOUT)).await?;
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Moves the reservation into `bytes`, so that it is released when their last clone is dropped.
    pub fn attach_to(self, bytes: Bytes) -> Bytes {
        if self.bytes == 0 { bytes } else { Bytes::from_owner(ReservedBytes { bytes, _reservation: self }) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.subtract_bytes(self.bytes);
            notify_release(self.budget.counters().map(|(counter, _)| counter));
        }
    }
}

struct ReservedBytes {
    bytes: Bytes,
    _reservation: Reservation,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

    /// Returns the budgets of `N` callers. The server has 100 bytes, of which one caller may reserve 60.
    fn create_budgets<const N: usize>() -> [MemoryBudget; N] {
        let limits = Arc::new(MemoryLimits {
            process_bytes: Arc::default(),
            process_limit: 1000,
            server_bytes: Arc::default(),
            server_limit: 100,
            user_limit: 60,
        });
        std::array::from_fn(|_| MemoryBudget::new(limits.clone(), Some(Arc::default())))
    }

    #[tokio::test]
    async fn reservation_above_a_limit_times_out_and_changes_no_counter() {
        let [first, second] = create_budgets();
        let _reservation = first.force_reserve(50);
        for (budget, bytes) in [(&first, 11), (&second, 51)] {
            let refusal = budget.wait_and_reserve(bytes, Duration::ZERO).await.unwrap_err();
            assert_eq!(refusal.kind, ErrorType::Overloaded);
        }
        assert!(first.counters().all(|(counter, _)| counter.load(SeqCst) == 50));
        assert!(second.try_reserve(50).is_ok());
    }

    #[tokio::test]
    async fn one_release_wakes_every_waiter_that_fits() {
        let [holder, first, second, third] = create_budgets();
        let reservation = holder.force_reserve(100);
        let mut waiters = [&first, &second, &third].map(|budget| Box::pin(budget.wait_and_reserve(40, LONG_TIMEOUT)));
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        drop(reservation);
        assert_eq!(waiters.each_mut().map(|waiter| matches!(waiter.now_or_never(), Some(Ok(())))), [true, true, false]);
    }

    #[tokio::test]
    async fn waiter_that_reaches_its_own_limit_wakes_the_next_caller() {
        let [holder, first, second] = create_budgets();
        let reservation = holder.force_reserve(100);
        let mut waiters = [&first, &second].map(|budget| Box::pin(budget.wait_and_reserve(10, LONG_TIMEOUT)));
        assert!(waiters.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        let _at_caller_limit = first.force_reserve(60);
        drop(reservation);
        assert_eq!(waiters.each_mut().map(|waiter| matches!(waiter.now_or_never(), Some(Ok(())))), [false, true]);
    }
}
