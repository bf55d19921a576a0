//! The readiness state and the metrics that the admin listener serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use arc_swap::ArcSwapOption;
use async_trait::async_trait;

use crate::api::Api;
use crate::authn::Authenticator;
use crate::listener::{Health, Listener, NotReady};
use crate::pipeline::{Reauthenticator, Services};

pub struct AppState {
    pub services: Arc<Services>,
    pub api: Arc<Api>,
    pub listener: Arc<Listener>,
    pub authenticator: ArcSwapOption<Authenticator>,
    pub buffered_bytes: Arc<AtomicUsize>,
}

impl AppState {
    pub fn new(services: Arc<Services>, api: Arc<Api>, listener: Arc<Listener>) -> Self {
        Self { services, api, listener, authenticator: ArcSwapOption::empty(), buffered_bytes: Arc::default() }
    }
}

#[async_trait]
impl Health for AppState {
    async fn readiness(&self) -> Result<(), NotReady> {
        if self.api.is_shutting_down() {
            return Err(NotReady::ShuttingDown);
        }
        self.services.recorder.audit.check_writable().map_err(|_| NotReady::AuditLog)?;
        if !self.authenticator.load().as_ref().is_some_and(|authenticator| authenticator.is_ready()) {
            return Err(NotReady::NoKeys);
        }
        if !self.services.rate_limits_fail_open
            && self.services.run_store_operation(self.services.store.check_health()).await.is_err()
        {
            return Err(NotReady::Store);
        }
        Ok(())
    }

    fn metrics(&self) -> String {
        let recorder = &self.services.recorder;
        let expires = self.listener.tls.load().get().expires;
        let metrics = &recorder.metrics;
        metrics.buffered_bytes.set(self.buffered_bytes.load(Relaxed) as i64);
        metrics.audit_writable.set(recorder.audit.check_writable().is_ok().into());
        metrics
            .certificate_expiry
            .set(expires.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_secs() as i64));
        metrics.render()
    }
}
