//! A client's session with a process: its subscriptions, and the queue of its listening stream.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::protocol::sse::Event;
use crate::types::RequestId;
use crate::upstream::Events;

/// The number of messages that are queued for a session's listening stream. Further messages are dropped.
const QUEUE_CAPACITY: usize = 64;
const MAX_QUEUED_MESSAGE_BYTES: usize = 256 * 1024;
const MAX_SUBSCRIPTIONS: usize = 1024;

/// A caller's key. `None` is callward itself; for a process in `shared` mode it is all users.
pub type UserKey = Option<[u8; 32]>;

pub struct Session {
    pub id: String,
    pub user: UserKey,
    pub last_used: Mutex<Instant>,
    /// Whether the process may have another client's roots, and so must be notified to request them again.
    pub replaces_roots: bool,
    /// `None` once the session has ended, which ends its listening stream.
    sender: Mutex<Option<mpsc::Sender<Bytes>>>,
    /// Each open listening stream holds a clone of this `Arc`.
    receiver: Arc<tokio::sync::Mutex<mpsc::Receiver<Bytes>>>,
    subscribed_uris: Mutex<HashSet<String>>,
}

impl Session {
    pub fn new(user: UserKey, replaces_roots: bool, now: Instant) -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        Self {
            id: RequestId::random().to_string(),
            user,
            last_used: Mutex::new(now),
            replaces_roots,
            sender: Mutex::new(Some(sender)),
            receiver: Arc::new(receiver.into()),
            subscribed_uris: Mutex::default(),
        }
    }

    /// Opens a listening stream, which yields the queued messages until the session ends.
    pub fn stream_events(&self) -> Events {
        let events = futures_util::stream::unfold(self.receiver.clone(), |receiver| async move {
            let message = receiver.lock().await.recv().await?;
            Some((Ok(Event::from_message(message)), receiver))
        });
        events.boxed()
    }

    /// Whether a caller has a listening stream open. callward's own stream does not keep a session alive.
    pub fn has_listener(&self) -> bool {
        self.user.is_some() && Arc::strong_count(&self.receiver) > 1
    }

    pub fn close(&self) {
        *self.sender.lock() = None;
    }

    /// Queues `message` for the listening stream. Returns false if it was dropped.
    pub fn enqueue_message(&self, message: &Bytes) -> bool {
        match &*self.sender.lock() {
            Some(sender) if message.len() <= MAX_QUEUED_MESSAGE_BYTES => sender.try_send(message.clone()).is_ok(),
            _ => false,
        }
    }

    /// Records a subscription to `uri`, unless the session already has `MAX_SUBSCRIPTIONS`.
    pub fn add_subscription(&self, uri: &str) {
        let mut uris = self.subscribed_uris.lock();
        if uris.len() < MAX_SUBSCRIPTIONS {
            uris.insert(uri.to_owned());
        }
    }

    pub fn remove_subscription(&self, uri: &str) {
        self.subscribed_uris.lock().remove(uri);
    }

    pub fn has_subscription(&self, uri: &str) -> bool {
        self.subscribed_uris.lock().contains(uri)
    }

    /// Whether a subscribed URI is a prefix of `updated_uri`. An update can name a sub-resource of the subscription.
    pub fn matches_update(&self, updated_uri: &str) -> bool {
        self.subscribed_uris.lock().iter().any(|uri| updated_uri.starts_with(uri))
    }
}
