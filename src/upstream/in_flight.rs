//! Tracks the requests that are open at an upstream in the session-based revisions, in both directions.
//!
//! A server routes a response by session and request ID alone. With two open requests under one ID, a caller could
//! get the first one's result under the second one's output rule, so the second gets an alias. This replica does not
//! see every use of an ID, so a request with its own output rule always gets one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::crypto::sha256;
use crate::types::RequestId;

/// With this many entries, every new request gets an alias and no new server request pauses a timeout.
const MAX_ENTRIES: usize = 100_000;
/// How long an ID stays reserved if its caller disconnected before the response.
const ABANDONED_ID_TTL: Duration = Duration::from_secs(3600);
/// The longest time for which one server request pauses the timeout of a call.
const MAX_PAUSE: Duration = Duration::from_secs(600);
/// How long the time of the last response is kept, so that the next tick of a call can still read it.
const LAST_RESPONSE_TTL: Duration = Duration::from_secs(5);
const MAX_SERVER_REQUESTS_PER_SESSION: usize = 64;
/// JavaScript parses an integer with more digits inexactly.
const MAX_EXACT_DIGITS: usize = 15;
const ALIAS_PREFIX: &str = "\"callward-";

type Digest = [u8; 32];
type RequestTable = Arc<Mutex<HashMap<Digest, Vec<InFlightEntry>>>>;

/// A user, and the upstream's session in which the user's messages travel, if there is one.
#[derive(Clone, Copy)]
pub struct SessionScope<'a> {
    pub session: Option<&'a HeaderValue>,
    pub user_key: &'a Digest,
}

impl SessionScope<'_> {
    fn to_digest(self) -> Digest {
        match self.session {
            Some(session) => sha256(session.as_bytes()),
            None => *self.user_key,
        }
    }
}

#[derive(Default)]
pub struct InFlightRequests {
    client_requests: RequestTable,
    server_requests: Mutex<HashMap<Digest, PendingServerRequests>>,
}

struct InFlightEntry {
    user_key: Digest,
    request_id: RequestId,
    alias: Option<String>,
    abandoned_at: Option<Instant>,
}

struct PendingServerRequests {
    /// The digest of each ID, and when the server sent it.
    pending: Vec<(Digest, Instant)>,
    last_response_at: Instant,
}

/// Reserves a JSON-RPC ID until it is dropped.
pub struct InFlightGuard {
    table: RequestTable,
    key: Digest,
    request_id: RequestId,
    /// The JSON text of the ID that the upstream receives in place of the caller's.
    pub alias: Option<String>,
    /// While this is true, the response can still arrive on another stream, and the ID stays reserved after the drop.
    pub may_arrive_later: bool,
}

/// `1` and `"1"` get one key, since some servers do not distinguish them.
fn hash_rpc_id(session: Option<&HeaderValue>, rpc_id: &str) -> Digest {
    let session = session.map_or(&[][..], HeaderValue::as_bytes);
    sha256(&[session, b"\n", rpc_id.trim_matches('"').as_bytes()].concat())
}

impl InFlightRequests {
    /// Reserves `rpc_id`, which is JSON text, for the request `request_id`. `has_own_output_rule` is true if its result
    /// is not filtered by the policy's defaults.
    pub fn register_request(
        &self,
        scope: SessionScope<'_>,
        rpc_id: &str,
        request_id: RequestId,
        has_own_output_rule: bool,
    ) -> InFlightGuard {
        let has_session = scope.session.is_some();
        let key = hash_rpc_id(scope.session, rpc_id);
        let mut table = self.client_requests.lock();
        let is_table_full = table.len() >= MAX_ENTRIES;
        let entries = table.entry(key).or_default();
        // Without a session each response has its own connection, so only another user's cancellation can collide.
        let is_in_use =
            entries.iter().any(|entry| entry.alias.is_none() && (has_session || entry.user_key != *scope.user_key));
        let is_long_integer = !rpc_id.starts_with('"') && rpc_id.len() > MAX_EXACT_DIGITS;
        let is_ambiguous = rpc_id == "-0" || rpc_id.starts_with(ALIAS_PREFIX) || (has_session && is_long_integer);
        let needs_alias = is_table_full || is_in_use || is_ambiguous || (has_session && has_own_output_rule);
        let alias = needs_alias.then(|| format!("{ALIAS_PREFIX}{request_id}\""));
        entries.push(InFlightEntry { user_key: *scope.user_key, request_id, alias: alias.clone(), abandoned_at: None });
        InFlightGuard { table: self.client_requests.clone(), key, request_id, alias, may_arrive_later: has_session }
    }

    /// Returns the upstream's ID for this user's request `rpc_id`, or `None` if that ID could be another user's.
    pub fn resolve_cancelled_id(&self, scope: SessionScope<'_>, rpc_id: String) -> Option<String> {
        let table = self.client_requests.lock();
        let mut entries = table.get(&hash_rpc_id(scope.session, &rpc_id)).into_iter().flatten();
        match entries.rfind(|entry| entry.user_key == *scope.user_key) {
            Some(entry) => Some(entry.alias.clone().unwrap_or(rpc_id)),
            None if scope.session.is_some() => Some(rpc_id),
            None => None,
        }
    }

    /// Records that the server has sent the client the request `rpc_id`, and waits for its response.
    pub fn register_server_request(&self, scope: SessionScope<'_>, rpc_id: &str) {
        let mut table = self.server_requests.lock();
        if table.len() >= MAX_ENTRIES {
            return;
        }
        let now = Instant::now();
        let requests = table
            .entry(scope.to_digest())
            .or_insert(PendingServerRequests { pending: Vec::new(), last_response_at: now });
        if requests.pending.len() < MAX_SERVER_REQUESTS_PER_SESSION {
            requests.pending.push((hash_rpc_id(None, rpc_id), now));
        }
    }

    /// Records that the server's request `rpc_id` has its response, or was cancelled.
    pub fn complete_server_request(&self, scope: SessionScope<'_>, rpc_id: &str) {
        let mut table = self.server_requests.lock();
        let key = hash_rpc_id(None, rpc_id);
        if let Some(requests) = table.get_mut(&scope.to_digest())
            && let Some(index) = requests.pending.iter().position(|(pending_key, _)| *pending_key == key)
        {
            requests.pending.swap_remove(index);
            requests.last_response_at = Instant::now();
        }
    }

    /// Returns how much of the time since `start` the server may have spent waiting for the client.
    pub fn get_pause_since(&self, scope: SessionScope<'_>, start: Instant) -> Duration {
        match self.server_requests.lock().get(&scope.to_digest()) {
            Some(requests) if requests.pending.is_empty() => requests.last_response_at.saturating_duration_since(start),
            Some(_) => start.elapsed(),
            None => Duration::ZERO,
        }
    }

    pub fn remove_expired(&self) {
        self.client_requests.lock().retain(|_, entries| {
            entries.retain(|entry| entry.abandoned_at.is_none_or(|time| time.elapsed() < ABANDONED_ID_TTL));
            !entries.is_empty()
        });
        self.server_requests.lock().retain(|_, requests| {
            requests.pending.retain(|(_, sent_at)| sent_at.elapsed() < MAX_PAUSE);
            !requests.pending.is_empty() || requests.last_response_at.elapsed() < LAST_RESPONSE_TTL
        });
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        let Some(entries) = table.get_mut(&self.key) else { return };
        let stays_reserved = self.may_arrive_later && self.alias.is_none();
        match entries.iter_mut().find(|entry| entry.request_id == self.request_id) {
            Some(entry) if stays_reserved => entry.abandoned_at = Some(Instant::now()),
            _ => entries.retain(|entry| entry.request_id != self.request_id),
        }
        if entries.is_empty() {
            table.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    static SESSION: HeaderValue = HeaderValue::from_static("session");
    static IN_SESSION: SessionScope<'_> = SessionScope { session: Some(&SESSION), user_key: &[1; 32] };
    static SESSIONLESS: SessionScope<'_> = SessionScope { session: None, user_key: &[1; 32] };
    static OTHER_USER: SessionScope<'_> = SessionScope { session: None, user_key: &[2; 32] };

    fn register_id(requests: &InFlightRequests, scope: SessionScope<'_>, rpc_id: &str) -> InFlightGuard {
        requests.register_request(scope, rpc_id, RequestId::random(), false)
    }

    #[test]
    fn an_id_gets_an_alias_if_it_could_be_confused_with_another() {
        let cases = [
            (IN_SESSION, IN_SESSION, "2", false),
            (IN_SESSION, IN_SESSION, "1", true),
            (IN_SESSION, IN_SESSION, "\"1\"", true),
            (IN_SESSION, IN_SESSION, "-0", true),
            (IN_SESSION, IN_SESSION, "9007199254740993", true),
            (IN_SESSION, IN_SESSION, "\"callward-1\"", true),
            (SESSIONLESS, SESSIONLESS, "1", false),
            (SESSIONLESS, OTHER_USER, "1", true),
        ];
        for (first_scope, second_scope, second_id, expects_alias) in cases {
            let requests = InFlightRequests::default();
            let first = register_id(&requests, first_scope, "1");
            assert_eq!(first.alias, None);
            assert_eq!(register_id(&requests, second_scope, second_id).alias.is_some(), expects_alias, "{second_id}");
        }
        assert!(
            InFlightRequests::default().register_request(IN_SESSION, "1", RequestId::random(), true).alias.is_some()
        );
    }

    #[test]
    fn a_cancellation_resolves_only_to_its_own_users_request() {
        let requests = InFlightRequests::default();
        let _first = register_id(&requests, SESSIONLESS, "1");
        assert_eq!(requests.resolve_cancelled_id(OTHER_USER, "1".into()), None);
        let second = register_id(&requests, OTHER_USER, "1");
        assert_eq!(requests.resolve_cancelled_id(OTHER_USER, "1".into()), second.alias);
        assert_eq!(requests.resolve_cancelled_id(SESSIONLESS, "1".into()).as_deref(), Some("1"));
    }

    #[tokio::test(start_paused = true)]
    async fn an_abandoned_id_stays_reserved_until_its_ttl_ends() {
        let requests = InFlightRequests::default();
        drop(register_id(&requests, IN_SESSION, "1"));
        requests.remove_expired();
        assert!(register_id(&requests, IN_SESSION, "1").alias.is_some());
        advance(ABANDONED_ID_TTL).await;
        requests.remove_expired();
        let mut completed = register_id(&requests, IN_SESSION, "1");
        assert_eq!(completed.alias, None);
        completed.may_arrive_later = false;
        drop(completed);
        assert!(requests.client_requests.lock().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_request_pauses_the_timeout_until_its_response_or_max_pause() {
        let requests = InFlightRequests::default();
        let start = Instant::now();
        requests.register_server_request(IN_SESSION, "1");
        advance(Duration::from_secs(3)).await;
        requests.complete_server_request(IN_SESSION, "1");
        advance(Duration::from_secs(1)).await;
        assert_eq!(requests.get_pause_since(IN_SESSION, start), Duration::from_secs(3));
        assert_eq!(requests.get_pause_since(OTHER_USER, start), Duration::ZERO);

        requests.register_server_request(IN_SESSION, "2");
        advance(MAX_PAUSE).await;
        requests.remove_expired();
        assert_eq!(requests.get_pause_since(IN_SESSION, start), Duration::ZERO);
    }
}
