//! A wait queue for each memory counter that a request is waiting on.
//!
//! A release wakes one waiter per counter, and that waiter wakes the next one when it leaves the queue. A release
//! therefore takes constant time, however many requests are waiting.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// The queues by counter address. An entry exists only while a [`Waiter`] borrows its counter.
static QUEUES: Mutex<BTreeMap<usize, Arc<Notify>>> = Mutex::new(BTreeMap::new());
/// Lets a release skip the lock while no request waits. This and the counters use `SeqCst`, so either the release sees
/// the waiter, or the waiter's next attempt sees the release.
static WAITER_COUNT: AtomicUsize = AtomicUsize::new(0);

fn get_address(counter: &AtomicUsize) -> usize {
    std::ptr::from_ref(counter).addr()
}

/// Wakes one waiter for each of `counters`, which have just been decreased.
pub fn notify_release<'a>(counters: impl Iterator<Item = &'a AtomicUsize>) {
    if WAITER_COUNT.load(SeqCst) == 0 {
        return;
    }
    let queues = QUEUES.lock();
    for counter in counters {
        if let Some(queue) = queues.get(&get_address(counter)) {
            queue.notify_one();
        }
    }
}

pub struct Waiter<'a> {
    queues: Vec<(&'a AtomicUsize, Arc<Notify>)>,
    /// The queue of the previous call of `wait_for_release`.
    previous_queue: Option<Arc<Notify>>,
}

impl<'a> Waiter<'a> {
    /// Registers a waiter for `counters`. No release after this call is missed.
    pub fn new(counters: impl Iterator<Item = &'a AtomicUsize>) -> Self {
        let mut all_queues = QUEUES.lock();
        WAITER_COUNT.fetch_add(1, SeqCst);
        let queues = counters.map(|counter| (counter, all_queues.entry(get_address(counter)).or_default().clone()));
        Self { queues: queues.collect(), previous_queue: None }
    }

    /// Waits for a release of `full_counter`, which is one of the registered counters.
    pub async fn wait_for_release(&mut self, full_counter: &AtomicUsize) {
        let Some((_, queue)) = self.queues.iter().find(|(counter, _)| std::ptr::eq(*counter, full_counter)) else {
            return std::future::pending().await;
        };
        // If a different counter is full now, the memory that woke this waiter is available to the next one.
        if let Some(previous_queue) = self.previous_queue.replace(queue.clone())
            && !Arc::ptr_eq(&previous_queue, queue)
        {
            previous_queue.notify_one();
        }
        queue.notified().await;
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut all_queues = QUEUES.lock();
        WAITER_COUNT.fetch_sub(1, SeqCst);
        self.previous_queue = None;
        for (counter, queue) in self.queues.drain(..) {
            // The map and this waiter hold one reference each.
            if Arc::strong_count(&queue) == 2 {
                all_queues.remove(&get_address(counter));
            } else {
                queue.notify_one();
            }
        }
    }
}
