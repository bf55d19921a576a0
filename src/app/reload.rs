//! Periodic maintenance and reloading. Each part reloads independently, so that an invalid policy delays neither a
//! revocation nor another server.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Instant;

use super::App;
use super::error::{MAX_LOGGED_DIAGNOSTICS, ReloadError};
use super::server_registry::ServerUpdate;
use crate::config::{ConfigParts, DEVELOPMENT_ISSUER, Loader, Part, SharedSettings};

/// The files that triggered a reload, and those that are still being written.
struct FileChanges {
    changed: Vec<PathBuf>,
    incomplete: Vec<PathBuf>,
}

impl FileChanges {
    fn is_incomplete<T>(&self, part: &Part<T>) -> bool {
        part.files.iter().any(|path| self.incomplete.contains(path))
    }

    fn is_changed<T>(&self, part: &Part<T>) -> bool {
        part.files.iter().any(|path| self.changed.contains(path))
    }
}

impl App {
    /// Reloads the files that have changed. `is_forced`, which SIGHUP sets, also reopens the audit log and reloads an
    /// unchanged configuration.
    pub(super) fn maintain(&mut self, is_forced: bool) {
        let status = self.status.clone();
        status.services.own_secrets.refresh();
        // The configuration also references the certificate and JWKS files, so its reload writes their audit record.
        if let Err(error) = status.listener.maintain() {
            self.log_failure("certificates", &error);
        }
        if let Some(authenticator) = status.authenticator.load_full() {
            for error in authenticator.maintain() {
                self.log_failure("keys", &error);
            }
        }
        for (server, error) in self.registry.maintain() {
            self.record_failure("upstream", Some(&server), &error);
        }
        status.services.store.run_maintenance();
        if is_forced && let Err(error) = status.services.recorder.audit.reopen() {
            self.log_failure("audit", &error);
        }
        self.reload_if_changed(is_forced);
    }

    fn reload_if_changed(&mut self, is_forced: bool) {
        let current = self.watcher.loaded().reread();
        let mut changed = current.list_changes(self.watcher.loaded());
        let incomplete = self.watcher.find_incomplete(&current, Instant::now());
        changed.retain(|path| !incomplete.contains(path));
        if incomplete.contains(&self.config_path) || (changed.is_empty() && !is_forced) {
            return;
        }
        if is_forced {
            changed.push(self.config_path.clone());
        }

        let loader = Loader::default();
        let parts = loader.read_for_reload(&self.config_path, &self.static_config);
        let warnings = loader.diagnostics();
        let files = loader.into_fingerprint();
        let incomplete = self.watcher.find_incomplete_after_read(&files, Instant::now());
        self.watcher.accept(files, &incomplete);
        if incomplete.contains(&self.config_path) {
            return;
        }
        let result = match parts {
            Ok(parts) => self.apply_parts(parts, &FileChanges { changed, incomplete }),
            Err(diagnostics) => Err(ReloadError::Invalid(diagnostics.errors().cloned().collect())),
        };
        match result {
            Ok(false) => {}
            Ok(true) => {
                for warning in warnings.0.iter().take(MAX_LOGGED_DIAGNOSTICS) {
                    tracing::warn!("{warning}");
                }
                self.status.services.recorder.write_event("reload", |fields| self.registry.add_hashes(fields));
                tracing::info!("the configuration is reloaded");
            }
            Err(error) => self.record_failure("configuration", None, &error),
        }
    }

    /// Publishes the parts that are valid and complete. Returns whether there was anything to publish.
    fn apply_parts(&mut self, parts: ConfigParts, changes: &FileChanges) -> Result<bool, ReloadError> {
        let ConfigParts { shared, servers, own_secrets, file_hash } = parts;
        let is_edited = file_hash != self.file_hash;
        let mut has_update = is_edited || changes.changed.contains(&self.config_path) || changes.is_changed(&shared);
        let shared = self.select_usable(shared, None, changes);
        // An edit may span `tls`, `issuers` and `servers`, so the servers are published without the shared
        // settings only if the configuration file is unchanged.
        if shared.is_none() && is_edited {
            return Ok(false);
        }
        has_update &= shared.is_some();
        if let Some(shared) = &shared {
            self.check_shared_settings(shared)?;
        }
        let mut updates = Vec::new();
        for (name, part) in servers {
            let is_changed = changes.is_changed(&part);
            match self.select_usable(part, Some(&name), changes) {
                Some(config) => {
                    has_update |= is_changed;
                    updates.push(ServerUpdate::Replace(Box::new(config)));
                }
                None => updates.push(ServerUpdate::Keep(name)),
            }
        }
        if has_update {
            self.status.services.own_secrets.add_sources(own_secrets);
            self.registry.publish(shared.map(|shared| (shared.tls, shared.issuers)), updates)?;
            self.file_hash = file_hash;
        }
        Ok(has_update)
    }

    /// Returns the value of `part` if it is valid and complete. Records its errors, unless a file is still being written.
    fn select_usable<T>(&self, part: Part<T>, server: Option<&str>, changes: &FileChanges) -> Option<T> {
        if changes.is_incomplete(&part) {
            return None;
        }
        if part.value.is_none() {
            self.record_failure("configuration", server, &ReloadError::Invalid(part.errors));
        }
        part.value
    }

    fn check_shared_settings(&self, shared: &SharedSettings) -> Result<(), ReloadError> {
        let restart_required_keys = shared.static_config.list_changed_keys(&self.static_config);
        if !restart_required_keys.is_empty() {
            tracing::warn!("a restart is needed for the change to: {}", restart_required_keys.join(", "));
        }
        if shared.issuers.iter().any(|issuer| issuer.issuer == DEVELOPMENT_ISSUER) && !self.address.ip().is_loopback() {
            return Err(ReloadError::DevelopmentIssuer(self.address));
        }
        Ok(())
    }

    fn log_failure(&self, part: &'static str, error: &dyn Display) {
        self.status.services.recorder.metrics.count_reload_failure(part);
        tracing::error!("reloading the {part} failed, so the last good state stays: {error}");
    }

    /// Logs the failure and writes a `reload_failed` record. `error` can quote a file or an upstream, so it is masked.
    fn record_failure(&self, part: &'static str, server: Option<&str>, error: &dyn Display) {
        self.status.services.recorder.write_event("reload_failed", |fields| {
            fields.add_trusted("part", part);
            if let Some(server) = server {
                fields.add_trusted("server", server);
            }
            fields.add_masked("reason", &error.to_string());
        });
        match server {
            Some(server) => self.log_failure(part, &format!("{server}: {error}")),
            None => self.log_failure(part, error),
        }
    }
}
