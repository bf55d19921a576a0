//! Splits a configuration into parts that fail independently, so that a reload can apply the valid ones.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::diagnostic::Severity;
use super::{Config, Diagnostic, Diagnostics, Loader, ServerConfig, StaticConfig, read_parts};
use crate::authn::IssuerSettings;
use crate::listener::TlsSettings;
use crate::own_secrets::OwnSecretSource;

/// The result of reading one part of the configuration.
pub struct Part<T> {
    /// `None` if the part has an error.
    pub value: Option<T>,
    pub errors: Vec<Diagnostic>,
    /// The files that the part references.
    pub files: Vec<PathBuf>,
}

/// The sections outside `servers`.
pub struct SharedSettings {
    pub static_config: StaticConfig,
    pub tls: TlsSettings,
    pub issuers: Vec<IssuerSettings>,
}

pub struct ConfigParts {
    pub shared: Part<SharedSettings>,
    pub servers: Vec<(Arc<str>, Part<ServerConfig>)>,
    pub own_secrets: Vec<OwnSecretSource>,
    pub file_hash: [u8; 32],
}

impl ConfigParts {
    /// Moves the errors of all parts back into `loader`, so that any of them fails the whole configuration.
    pub(super) fn into_config(self, loader: &Loader) -> Option<Config> {
        let Self { shared, servers: parts, own_secrets, file_hash } = self;
        let mut diagnostics = loader.diagnostics.borrow_mut();
        diagnostics.extend(shared.errors);
        let mut servers = Vec::new();
        for (_, part) in parts {
            diagnostics.extend(part.errors);
            if let Some(server) = part.value {
                servers.push(server);
            }
        }
        let SharedSettings { static_config, tls, issuers } = shared.value?;
        Some(Config { static_config, tls, issuers, servers, own_secrets, file_hash })
    }
}

impl Loader {
    /// Reads the configuration for a reload. The servers get the `limits` and `state_dir` of `running`, because those
    /// keys require a restart. An error outside all parts, such as invalid YAML, fails the whole reload.
    pub fn read_for_reload(&self, path: &Path, running: &StaticConfig) -> Result<ConfigParts, Diagnostics> {
        self.read(path, |root| read_parts(root, Some(running)))
    }

    /// Runs `read`, and moves the errors that it reports into the part.
    pub(super) fn read_part<T>(&self, read: impl FnOnce() -> Option<T>) -> Part<T> {
        let (diagnostic_count, file_count) = (self.diagnostics.borrow().len(), self.dependencies.borrow().len());
        let value = read();
        let is_error = |diagnostic: &mut Diagnostic| diagnostic.severity == Severity::Error;
        let errors: Vec<_> = self.diagnostics.borrow_mut().extract_if(diagnostic_count.., is_error).collect();
        let files = self.dependencies.borrow().iter().skip(file_count).cloned().collect();
        Part { value: if errors.is_empty() { value } else { None }, errors, files }
    }
}
