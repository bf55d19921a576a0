//! Assigns processes to users and sessions. It enforces `max_processes`, `idle_timeout` and the restart backoff.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

use super::process::Process;
use super::session::{Session, UserKey};
use super::{ProcessMode, StdioSettings};
use crate::protocol::mcp::{ClientFeature, ProtocolMode};
use crate::types::{ErrorType, Executed, RequestError};
use crate::upstream::upstream_error;

/// A process that crashes within this time of its start increases its user's restart backoff.
const EARLY_EXIT_THRESHOLD: Duration = Duration::from_secs(10);
const INITIAL_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The minimum idle timeout while the first request to a process is pending. Such a process has no session yet.
const MIN_STARTUP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// A further session evicts the user's least recently used one.
const MAX_SESSIONS_PER_USER: usize = 1024;

pub struct ProcessPool {
    settings: Arc<StdioSettings>,
    invalid_line_count: Counter,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    processes: Vec<ProcessEntry>,
    sessions: HashMap<String, SessionEntry>,
    backoffs: HashMap<UserKey, Backoff>,
    is_closed: bool,
}

struct ProcessEntry {
    user: UserKey,
    protocol_mode: ProtocolMode,
    /// The client capabilities with which the process was initialized.
    features: Vec<ClientFeature>,
    process: Arc<Process>,
}

#[derive(Clone)]
pub struct SessionEntry {
    pub process: Arc<Process>,
    pub session: Arc<Session>,
}

/// The delay before a user's next process may start.
struct Backoff {
    delay: Duration,
    ends_at: Instant,
}

impl Backoff {
    /// The first early exit causes no delay. Each further one doubles the delay of `previous`.
    fn from_previous(previous: Option<&Self>, now: Instant) -> Self {
        let delay = match previous {
            Some(previous) => (previous.delay * 2).clamp(INITIAL_BACKOFF, MAX_BACKOFF),
            None => Duration::ZERO,
        };
        Self { delay, ends_at: now + delay }
    }
}

impl ProcessPool {
    pub fn new(settings: Arc<StdioSettings>, invalid_line_count: Counter) -> Self {
        Self { settings, invalid_line_count, state: Mutex::default() }
    }

    /// Returns the process for a new session or a stateless request of `user`. A server configures itself for the
    /// `features` of its first client, so a client with more features gets another process.
    pub fn get_or_start_process(
        &self,
        user: UserKey,
        protocol_mode: ProtocolMode,
        features: &[ClientFeature],
        now: Instant,
    ) -> Result<Arc<Process>, RequestError> {
        let StdioSettings { mode, max_processes, .. } = *self.settings;
        let (user, protocol_mode, features) = match mode {
            ProcessMode::Shared => (None, ProtocolMode::Stateful, &[][..]),
            ProcessMode::PerUser | ProcessMode::PerSession => (user, protocol_mode, features),
        };
        let mut state = self.state.lock();
        state.record_exits(now);
        let is_reusable = mode != ProcessMode::PerSession || protocol_mode == ProtocolMode::Stateless;
        if is_reusable && let Some(process) = state.find_process(user, protocol_mode, features) {
            return Ok(process);
        }

        if state.is_closed {
            return Err(upstream_error(Executed::No, "the upstream is shutting down"));
        }
        if let Some(Backoff { delay, ends_at }) = state.backoffs.get(&user)
            && now < *ends_at
        {
            let reason = format!("the server's process keeps exiting, so its restart is delayed by {delay:?}");
            return Err(upstream_error(Executed::No, reason));
        }
        // callward's own process, which lists the tools, does not count against `max_processes`.
        let user_process_count = state.running_processes().filter(|entry| entry.user.is_some()).count();
        if user.is_some() && user_process_count >= max_processes && !state.evict_process_for(user) {
            let reason = format!("max_processes is reached ({max_processes})");
            return Err(ErrorType::Overloaded.to_error("The tool server is overloaded.").with_reason(reason));
        }

        let process = Process::spawn(self.settings.clone(), self.invalid_line_count.clone(), now)?;
        state.processes.push(ProcessEntry {
            user,
            protocol_mode,
            features: features.to_vec(),
            process: process.clone(),
        });
        Ok(process)
    }

    pub fn add_session(&self, process: Arc<Process>, session: Arc<Session>) {
        let mut state = self.state.lock();
        if let Some(evicted) = state.select_session_to_evict(session.user) {
            self.remove_session(&mut state, &evicted);
        }
        process.multiplexer.lock().add_session(session.clone());
        state.sessions.insert(session.id.clone(), SessionEntry { process, session });
    }

    /// Returns the session `id` and marks it as used at `now`. Returns `None` if it or its process has ended.
    pub fn get_session(&self, id: &[u8], now: Instant) -> Option<SessionEntry> {
        let entry = self.state.lock().sessions.get(str::from_utf8(id).ok()?)?.clone();
        if !entry.process.is_running() {
            return None;
        }
        *entry.session.last_used.lock() = now;
        Some(entry)
    }

    /// Ends the session of `entry`. If that stops its process, waits for the exit.
    pub async fn end_session(&self, entry: &SessionEntry) {
        self.remove_session(&mut self.state.lock(), entry);
        if !entry.process.is_running() {
            entry.process.stop_and_wait().await;
        }
    }

    fn remove_session(&self, state: &mut PoolState, SessionEntry { process, session }: &SessionEntry) {
        state.sessions.remove(&session.id);
        process.multiplexer.lock().remove_session(session);
        session.close();
        if self.settings.mode == ProcessMode::PerSession {
            process.stop();
        }
    }

    /// Ends the sessions, and then the processes, that have been idle for longer than `idle_timeout` at `now`.
    pub fn evict_idle(&self, now: Instant) {
        let idle_timeout = self.settings.idle_timeout;
        let mut state = self.state.lock();
        state.record_exits(now);
        state.backoffs.retain(|_, backoff| now < backoff.ends_at + MAX_BACKOFF);

        let sessions: Vec<_> = state.sessions.values().cloned().collect();
        for entry in sessions {
            let SessionEntry { process, session } = &entry;
            if session.has_listener() || process.multiplexer.lock().has_pending_request(session) {
                *session.last_used.lock() = now;
            }
            let idle_time = now.saturating_duration_since(*session.last_used.lock());
            if !process.is_running() || idle_time > idle_timeout {
                self.remove_session(&mut state, &entry);
            }
        }

        for ProcessEntry { process, .. } in state.running_processes() {
            let multiplexer = process.multiplexer.lock();
            let timeout =
                if multiplexer.is_starting() { idle_timeout.max(MIN_STARTUP_IDLE_TIMEOUT) } else { idle_timeout };
            let idle_time = now.saturating_duration_since(multiplexer.last_used());
            if !multiplexer.has_sessions() && !multiplexer.is_busy() && idle_time > timeout {
                process.stop();
            }
        }
    }

    /// Stops all processes and waits for their exit. No process starts afterwards.
    pub async fn close(&self) {
        let processes = {
            let mut state = self.state.lock();
            state.is_closed = true;
            std::mem::take(&mut state.processes)
        };
        futures_util::future::join_all(processes.iter().map(|entry| entry.process.stop_and_wait())).await;
    }
}

impl PoolState {
    fn running_processes(&self) -> impl Iterator<Item = &ProcessEntry> {
        self.processes.iter().filter(|entry| entry.process.is_running())
    }

    fn count_processes(&self, user: UserKey) -> usize {
        self.running_processes().filter(|entry| entry.user == user).count()
    }

    fn find_process(
        &self,
        user: UserKey,
        protocol_mode: ProtocolMode,
        features: &[ClientFeature],
    ) -> Option<Arc<Process>> {
        for entry in self.running_processes() {
            if entry.user == user
                && entry.protocol_mode == protocol_mode
                && features.iter().all(|feature| entry.features.contains(feature))
            {
                return Some(entry.process.clone());
            }
        }
        None
    }

    /// Increases the backoff for each new early crash, and removes the processes that have exited.
    fn record_exits(&mut self, now: Instant) {
        for ProcessEntry { user, process, .. } in &self.processes {
            if process.take_crash() && now < process.started_at + EARLY_EXIT_THRESHOLD {
                let backoff = Backoff::from_previous(self.backoffs.get(user), now);
                self.backoffs.insert(*user, backoff);
            }
        }
        self.processes.retain(|entry| !entry.process.has_exited());
    }

    /// Stops the least recently used idle process among the users who have at least two more processes than `user`,
    /// so that one user cannot hold all of `max_processes`. Returns false if there is no such process.
    fn evict_process_for(&self, user: UserKey) -> bool {
        let min_count = self.count_processes(user) + 2;
        let is_evictable = |entry: &&ProcessEntry| {
            entry.user.is_some()
                && self.count_processes(entry.user) >= min_count
                && !entry.process.multiplexer.lock().is_busy()
        };
        let candidates = self.running_processes().filter(is_evictable);
        let Some(oldest) = candidates.min_by_key(|entry| entry.process.multiplexer.lock().last_used()) else {
            return false;
        };
        oldest.process.stop();
        true
    }

    /// Returns the least recently used session of `user`, if that user has `MAX_SESSIONS_PER_USER` sessions.
    fn select_session_to_evict(&self, user: UserKey) -> Option<SessionEntry> {
        let user_sessions = || self.sessions.values().filter(|entry| entry.session.user == user);
        if self.sessions.len() < MAX_SESSIONS_PER_USER || user_sessions().count() < MAX_SESSIONS_PER_USER {
            return None;
        }
        user_sessions().min_by_key(|entry| *entry.session.last_used.lock()).cloned()
    }
}
