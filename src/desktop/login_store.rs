//! Stored logins: one file for each server URL, readable only by its owner.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::provider::{Provider, Tokens};
use crate::crypto::sha256;

pub const STATE_HOME_VARIABLE: &str = "XDG_STATE_HOME";

const FORMAT_VERSION: u64 = 1;
const DIRECTORY_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
pub struct Login {
    pub provider: Provider,
    pub tokens: Tokens,
}

#[derive(Debug, thiserror::Error)]
pub enum LoginStoreError {
    #[error("there is no home directory; set {STATE_HOME_VARIABLE}")]
    NoHomeDirectory,
    #[error("you are not signed in; run `{login_command}`")]
    NotSignedIn { login_command: String },
    #[error("cannot use {}: {source}; run `{login_command}`", path.display())]
    Read { path: PathBuf, source: LoginFileError, login_command: String },
    #[error("cannot write {}: {source}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot write {}: another process has held its lock for {LOCK_TIMEOUT:?}", .0.display())]
    LockTimeout(PathBuf),
}

#[derive(Debug, thiserror::Error)]
pub enum LoginFileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is open to other users (mode {0:o}, expected {FILE_MODE:o})")]
    InsecureMode(u32),
    /// This has no source, because the parser's message could quote a token.
    #[error("it is corrupt")]
    Corrupt,
    #[error("another version of callward wrote it (expected format version {FORMAT_VERSION})")]
    UnsupportedVersion,
}

pub struct LoginStore {
    url: Url,
    directory: PathBuf,
    path: PathBuf,
}

/// An exclusive lock on one login, across processes. Dropping it releases the lock.
pub struct LoginGuard<'a> {
    store: &'a LoginStore,
    _lock_file: File,
}

/// Returns `XDG_STATE_HOME` if it is an absolute path. The XDG specification says to ignore a relative one.
pub fn get_state_home_override() -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(STATE_HOME_VARIABLE)?);
    if path.is_absolute() { Some(path) } else { None }
}

impl LoginStore {
    pub fn new(url: &Url) -> Result<Self, LoginStoreError> {
        let state_home = match get_state_home_override() {
            Some(path) => path,
            None => std::env::home_dir().ok_or(LoginStoreError::NoHomeDirectory)?.join(".local/state"),
        };
        let directory = state_home.join("callward");
        let path = directory.join(format!("login-{}.json", hex::encode(sha256(url.as_str().as_bytes()))));
        Ok(Self { url: url.clone(), directory, path })
    }

    /// The command that replaces this login, for error messages.
    pub fn login_command(&self) -> String {
        format!("callward login {}", self.url)
    }

    /// Reads the login without the lock, because the file is only replaced atomically.
    pub fn load(&self) -> Result<Login, LoginStoreError> {
        self.read_file().map_err(|source| match source {
            LoginFileError::Io(error) if error.kind() == io::ErrorKind::NotFound => {
                LoginStoreError::NotSignedIn { login_command: self.login_command() }
            }
            source => LoginStoreError::Read { path: self.path.clone(), source, login_command: self.login_command() },
        })
    }

    fn read_file(&self) -> Result<Login, LoginFileError> {
        let mut file = File::open(&self.path)?;
        let mode = file.metadata()?.permissions().mode() & 0o777;
        if mode & 0o077 != 0 {
            return Err(LoginFileError::InsecureMode(mode));
        }
        let mut contents = Vec::new();
        file.read_to_end(&mut contents)?;
        let stored: Value = serde_json::from_slice(&contents).map_err(|_| LoginFileError::Corrupt)?;
        if stored.get("version").and_then(Value::as_u64) != Some(FORMAT_VERSION) {
            return Err(LoginFileError::UnsupportedVersion);
        }
        serde_json::from_value(stored).map_err(|_| LoginFileError::Corrupt)
    }

    pub async fn lock(&self) -> Result<LoginGuard<'_>, LoginStoreError> {
        match tokio::time::timeout(LOCK_TIMEOUT, self.acquire_lock_file()).await {
            Ok(Ok(lock_file)) => Ok(LoginGuard { store: self, _lock_file: lock_file }),
            Ok(Err(source)) => Err(LoginStoreError::Write { path: self.path.clone(), source }),
            Err(_) => Err(LoginStoreError::LockTimeout(self.path.clone())),
        }
    }

    /// Locks a separate file, because each save replaces the login file. It polls, because a blocking lock call
    /// cannot be cancelled by `LOCK_TIMEOUT`.
    async fn acquire_lock_file(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(&self.directory)?;
        std::fs::set_permissions(&self.directory, Permissions::from_mode(DIRECTORY_MODE))?;
        let file = File::options().append(true).create(true).mode(FILE_MODE).open(self.path.with_extension("lock"))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_POLL_INTERVAL).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    fn replace_file(&self, Login { provider, tokens }: &Login) -> io::Result<()> {
        let stored =
            json!({"version": FORMAT_VERSION, "url": self.url.as_str(), "provider": provider, "tokens": tokens});
        let mut file =
            tempfile::Builder::new().permissions(Permissions::from_mode(FILE_MODE)).tempfile_in(&self.directory)?;
        file.write_all(stored.to_string().as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&self.path)?;
        // The directory is synced so that a crash cannot restore a refresh token that was already used.
        File::open(&self.directory)?.sync_all()
    }
}

impl LoginGuard<'_> {
    pub fn save(&self, login: &Login) -> Result<(), LoginStoreError> {
        let store = self.store;
        store.replace_file(login).map_err(|source| LoginStoreError::Write { path: store.path.clone(), source })
    }
}
