//! callward's own MCP client. It reads the catalog, and keeps sessions for REST callers. This file holds the table of
//! open sessions, one for each purpose and user.

mod session;
mod tools;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use session::HTTP_SSE_HINT;

use self::session::{ClientSession, Transport};
use super::{Upstream, UpstreamRequest};
use crate::net::MemoryBudget;
use crate::types::{Caller, ErrorType, RequestError};

const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// A session that was idle for longer is pinged before a call, since a call is never sent twice.
const MAX_UNCHECKED_IDLE_TIME: Duration = Duration::from_secs(2);
const MAX_SESSIONS: usize = 20_000;
const MAX_CONCURRENT_CLOSES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Catalog,
    Calls,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SessionKey {
    purpose: Purpose,
    user_key: Option<[u8; 32]>,
}

impl SessionKey {
    fn new(purpose: Purpose, caller: Option<&Caller>) -> Self {
        Self { purpose, user_key: caller.map(|caller| caller.key) }
    }
}

/// The lock is held while a session is opened, so that concurrent requests share it.
type SessionEntry = Arc<tokio::sync::Mutex<Option<ClientSession>>>;

pub struct McpClient {
    transport: Arc<Transport>,
    sessions: Mutex<HashMap<SessionKey, SessionEntry>>,
}

impl McpClient {
    pub fn new(upstream: Arc<dyn Upstream>, memory_budget: MemoryBudget, json_depth: usize) -> Self {
        Self { transport: Arc::new(Transport { upstream, memory_budget, json_depth }), sessions: Mutex::default() }
    }

    /// Adds its user's protocol mode and session to a REST caller's `request`. Opens a session if there is none.
    pub async fn attach_session(&self, request: &mut UpstreamRequest) -> Result<(), RequestError> {
        let session = self.get_session(Purpose::Calls, request.caller.clone()).await?;
        session.add_protocol_metadata(request)
    }

    /// Makes the next request of `caller` check its session, which may have ended.
    pub fn mark_session_stale(&self, caller: &Caller) {
        let entry = self.sessions.lock().get(&SessionKey::new(Purpose::Calls, Some(caller))).cloned();
        if let Some(entry) = entry
            && let Ok(mut guard) = entry.try_lock()
            && let Some(session) = guard.as_mut()
        {
            session.last_used_at = None;
        }
    }

    async fn get_session(&self, purpose: Purpose, caller: Option<Arc<Caller>>) -> Result<ClientSession, RequestError> {
        let entry = self.get_entry(SessionKey::new(purpose, caller.as_deref()))?;
        let mut guard = entry.lock().await;
        if let Some(session) = guard.as_mut() {
            // The newest token is kept, since it may be exchanged or forwarded.
            session.caller.clone_from(&caller);
            let has_session_id = session.session_state.session().is_some();
            let is_usable = match session.last_used_at {
                Some(_) if !has_session_id => true,
                Some(time) if time.elapsed() < MAX_UNCHECKED_IDLE_TIME => true,
                _ => has_session_id && Box::pin(session.is_alive()).await,
            };
            if is_usable {
                session.last_used_at = Some(Instant::now());
                return Ok(session.clone());
            }
        }
        if let Some(stale) = guard.take() {
            tokio::spawn(stale.close());
        }
        let session = Box::pin(ClientSession::open(&self.transport, purpose, caller)).await?;
        Ok(guard.insert(session).clone())
    }

    /// At `MAX_SESSIONS`, a new entry replaces one that is not in use.
    fn get_entry(&self, key: SessionKey) -> Result<SessionEntry, RequestError> {
        let mut sessions = self.sessions.lock();
        if sessions.len() >= MAX_SESSIONS && !sessions.contains_key(&key) {
            let Some((_, evicted)) = sessions.extract_if(|_, entry| entry.try_lock().is_ok()).next() else {
                let reason = format!("all {MAX_SESSIONS} sessions of callward's own client are in use");
                return Err(ErrorType::Overloaded.to_error("callward is overloaded.").with_reason(reason));
            };
            if let Some(session) = take_session(&evicted) {
                tokio::spawn(session.close());
            }
        }
        Ok(sessions.entry(key).or_default().clone())
    }

    /// Closes the sessions that are stale, or idle for longer than `IDLE_TIMEOUT`.
    pub fn close_idle_sessions(&self) {
        self.sessions.lock().retain(|_, entry| {
            if Arc::strong_count(entry) > 1 {
                return true;
            }
            let Ok(mut guard) = entry.try_lock() else { return true };
            if let Some(idle) =
                guard.take_if(|session| session.last_used_at.is_none_or(|time| time.elapsed() > IDLE_TIMEOUT))
            {
                tokio::spawn(idle.close());
            }
            guard.is_some()
        });
    }

    pub async fn close(&self) {
        let entries = std::mem::take(&mut *self.sessions.lock());
        let sessions: Vec<_> = entries.values().filter_map(take_session).collect();
        futures_util::stream::iter(sessions).for_each_concurrent(MAX_CONCURRENT_CLOSES, ClientSession::close).await;
    }
}

/// Returns `None` if `entry` is empty or locked.
fn take_session(entry: &SessionEntry) -> Option<ClientSession> {
    entry.try_lock().ok()?.take()
}
