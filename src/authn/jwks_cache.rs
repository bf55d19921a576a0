//! Holds an issuer's current keys, and refreshes them from their file or URL.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::error::JwksError;
use super::jwks::KeySet;
use super::jwks_fetch::JwksEndpoint;
use crate::file_watch::Watched;
use crate::net::Destination;

const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
/// The minimum time between fetches that are caused by unknown keys or by failures.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(5);
/// The time after the last successful fetch for which the keys stay in use while the provider is unreachable.
const MAX_KEY_AGE: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, PartialEq)]
pub enum KeyLocation {
    File(PathBuf),
    Url(Destination),
    /// The `jwks_uri` in the metadata of `issuer`.
    Discovery {
        issuer: Destination,
        allow_plaintext: bool,
    },
}

pub(super) enum JwksCache {
    File {
        keys: Watched<KeySet, JwksError>,
        /// The error of a reload that a request started. The next call of `maintain` returns it.
        unreported_error: Mutex<Option<Arc<JwksError>>>,
    },
    Remote(Arc<RemoteJwks>),
}

pub(super) struct RemoteJwks {
    issuer: String,
    endpoint: JwksEndpoint,
    keys: ArcSwap<KeySet>,
    /// Held during a fetch, so that concurrent requests share one fetch.
    refresh_lock: tokio::sync::Mutex<()>,
    schedule: Mutex<RefreshSchedule>,
}

impl JwksCache {
    pub fn new(issuer: &str, location: KeyLocation) -> Result<Self, JwksError> {
        let endpoint = match location {
            KeyLocation::File(path) => {
                let keys = Watched::new([path.clone()], move || KeySet::read(&path))?;
                return Ok(Self::File { keys, unreported_error: Mutex::default() });
            }
            KeyLocation::Url(destination) => JwksEndpoint::Url(destination),
            KeyLocation::Discovery { issuer, allow_plaintext } => JwksEndpoint::Discovery { issuer, allow_plaintext },
        };
        Ok(Self::Remote(Arc::new(RemoteJwks {
            issuer: issuer.to_owned(),
            endpoint,
            keys: ArcSwap::default(),
            refresh_lock: tokio::sync::Mutex::default(),
            schedule: Mutex::default(),
        })))
    }

    pub fn keys(&self) -> Guard<Arc<KeySet>> {
        match self {
            Self::File { keys, .. } => keys.get(),
            Self::Remote(remote) => remote.keys.load(),
        }
    }

    /// Refreshes the keys because none verifies a token, which happens after a key rotation. The error says why the
    /// keys may be out of date.
    pub async fn refresh_on_unknown_key(&self) -> Result<(), Arc<JwksError>> {
        match self {
            Self::File { keys, unreported_error } => {
                keys.refresh().map_err(Arc::new).inspect_err(|error| *unreported_error.lock() = Some(error.clone()))
            }
            Self::Remote(remote) => remote.refresh_on_demand().await,
        }
    }

    /// Reloads a changed file, or starts a fetch that is due. Returns each error once.
    pub fn maintain(&self) -> Result<(), Arc<JwksError>> {
        match self {
            Self::File { keys, unreported_error } => match unreported_error.lock().take() {
                Some(error) => Err(error),
                None => keys.refresh().map_err(Arc::new),
            },
            Self::Remote(remote) => remote.refresh_if_due(Instant::now()),
        }
    }
}

impl RemoteJwks {
    async fn refresh_on_demand(&self) -> Result<(), Arc<JwksError>> {
        let _guard = self.refresh_lock.lock().await;
        if self.schedule.lock().try_start_on_demand(Instant::now()) {
            self.refresh_keys().await;
            self.schedule.lock().last_on_demand_fetch = Some(Instant::now());
        }
        match &self.schedule.lock().last_error {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    fn refresh_if_due(self: &Arc<Self>, now: Instant) -> Result<(), Arc<JwksError>> {
        let mut schedule = self.schedule.lock();
        if schedule.has_expired_keys(now) {
            self.keys.store(Arc::default());
        }
        if schedule.try_start_periodic(now) {
            let remote = self.clone();
            tokio::spawn(async move {
                if let Ok(_guard) = remote.refresh_lock.try_lock() {
                    remote.refresh_keys().await;
                }
            });
        }
        match schedule.unreported_error.take() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    async fn refresh_keys(&self) {
        let result = self.endpoint.fetch_keys(&self.issuer).await;
        let mut schedule = self.schedule.lock();
        let error = match result {
            Ok(keys) => {
                self.keys.store(Arc::new(keys));
                None
            }
            Err(cause) => Some(Arc::new(JwksError::Fetch { issuer: self.issuer.clone(), cause: Box::new(cause) })),
        };
        schedule.finish_fetch(error, Instant::now());
    }
}

#[derive(Default)]
struct RefreshSchedule {
    last_success: Option<Instant>,
    last_attempt: Option<Instant>,
    /// The start or, once it has finished, the end of the last fetch that an unknown key caused.
    last_on_demand_fetch: Option<Instant>,
    /// `None` if the last fetch succeeded.
    last_error: Option<Arc<JwksError>>,
    unreported_error: Option<Arc<JwksError>>,
}

impl RefreshSchedule {
    fn has_expired_keys(&self, now: Instant) -> bool {
        self.last_success.is_some_and(|time| now - time > MAX_KEY_AGE)
    }

    fn try_start_periodic(&mut self, now: Instant) -> bool {
        let interval = if self.last_error.is_some() { MIN_FETCH_INTERVAL } else { REFRESH_INTERVAL };
        if self.last_attempt.is_some_and(|time| now - time < interval) {
            return false;
        }
        self.last_attempt = Some(now);
        true
    }

    /// Records the start time, so that a client cannot bypass `MIN_FETCH_INTERVAL` by disconnecting during the fetch.
    fn try_start_on_demand(&mut self, now: Instant) -> bool {
        if self.last_on_demand_fetch.is_some_and(|time| now - time < MIN_FETCH_INTERVAL) {
            return false;
        }
        self.last_on_demand_fetch = Some(now);
        true
    }

    fn finish_fetch(&mut self, error: Option<Arc<JwksError>>, now: Instant) {
        self.last_attempt = Some(now);
        if error.is_none() {
            self.last_success = Some(now);
        }
        self.unreported_error = error.clone();
        self.last_error = error;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::authn::jwks_fetch::FetchError;

    const SECOND: Duration = Duration::from_secs(1);

    fn create_fetch_error() -> Arc<JwksError> {
        Arc::new(JwksError::Fetch { issuer: "issuer".to_owned(), cause: Box::new(FetchError::NoJwksUri) })
    }

    #[test]
    fn periodic_fetch_interval_depends_on_the_last_result() {
        for (error, interval) in [(None, REFRESH_INTERVAL), (Some(create_fetch_error()), MIN_FETCH_INTERVAL)] {
            let (mut schedule, start) = (RefreshSchedule::default(), Instant::now());
            assert!(schedule.try_start_periodic(start));
            schedule.finish_fetch(error, start);
            let times = [start + interval - SECOND, start + interval, start + interval + SECOND];
            assert_eq!(times.map(|now| schedule.try_start_periodic(now)), [false, true, false]);
        }
    }

    #[test]
    fn unfinished_on_demand_fetch_counts_against_the_minimum_interval() {
        let (mut schedule, start) = (RefreshSchedule::default(), Instant::now());
        let times = [start, start + MIN_FETCH_INTERVAL - SECOND, start + MIN_FETCH_INTERVAL];
        assert_eq!(times.map(|now| schedule.try_start_on_demand(now)), [true, false, true]);
    }

    #[test]
    fn keys_expire_unless_a_fetch_succeeds() {
        for (error, is_expired) in [(None, false), (Some(create_fetch_error()), true)] {
            let (mut schedule, start) = (RefreshSchedule::default(), Instant::now());
            schedule.finish_fetch(None, start);
            schedule.finish_fetch(error, start + MAX_KEY_AGE);
            assert!(!schedule.has_expired_keys(start + MAX_KEY_AGE));
            assert_eq!(schedule.has_expired_keys(start + MAX_KEY_AGE + SECOND), is_expired);
        }
    }
}
