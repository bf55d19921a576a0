//! Reads specs from files, directories, URLs and the on-disk cache of those URLs.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::{Method, StatusCode};
use url::Url;

use super::diagnostic::{DiagnosticSink, SpecDiagnostic, format_diagnostics};
use super::{RestAdapterSettings, SpecSource};
use crate::crypto::sha256;
use crate::file_watch::OpenForWriting;
use crate::net::{Destination, HttpClient, redact_url};
use crate::protocol::headers::JSON;
use crate::protocol::json::Document;

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_FETCHED_BYTES: usize = 8 << 20;

/// The content of each spec URL that has been fetched.
pub type FetchedSpecs = BTreeMap<Url, Bytes>;

#[derive(Debug, thiserror::Error)]
pub enum SpecLoadError {
    #[error("cannot fetch the spec {url}: {cause}")]
    Fetch { url: String, cause: String },
    #[error("cannot fetch the spec {url}: the server returned {status}, and no redirect is followed")]
    Redirect { url: String, status: StatusCode },
    #[error("cannot fetch the spec {url}: the server returned {status}")]
    Status { url: String, status: StatusCode },
    #[error("{}", format_diagnostics(.0))]
    Invalid(Vec<SpecDiagnostic>),
    #[error("the fetched specs are not loaded yet, because a spec file is being written")]
    IncompleteFile,
    #[error(transparent)]
    OpenForWriting(#[from] OpenForWriting),
    #[error("cannot cache specs in {}: {}", .0.display(), .1)]
    WriteCache(PathBuf, std::io::Error),
}

pub struct SpecText {
    /// The file or URL, for messages.
    pub origin: String,
    pub bytes: Bytes,
}

/// Reads the specs of `source`. An entry is `None` if it has a diagnostic, or if its URL is not fetched yet.
pub fn read_source(
    source: &SpecSource,
    fetched: &FetchedSpecs,
    report: &mut DiagnosticSink<'_>,
) -> Vec<Option<SpecText>> {
    let path = match source {
        SpecSource::Path(path) => path,
        SpecSource::Url(Destination { url, .. }) => {
            return vec![fetched.get(url).map(|bytes| SpecText { origin: redact_url(url), bytes: bytes.clone() })];
        }
    };
    let files = list_spec_files(path);
    if files.is_empty() {
        return vec![
            report.reject(format!("{} contains no .json file", path.display()), "put the specs in this directory"),
        ];
    }
    let read_file = |file: PathBuf| match std::fs::read(&file) {
        Ok(bytes) => Some(SpecText { origin: file.display().to_string(), bytes: bytes.into() }),
        Err(error) => {
            report.reject(format!("cannot read {}: {error}", file.display()), "name a spec file, a directory or a URL")
        }
    };
    files.into_iter().map(read_file).collect()
}

/// Returns the `.json` files in the directory `path`, sorted by name, or `path` itself if it is not a directory. Hidden
/// files are skipped, because editors use them as temporary copies.
pub fn list_spec_files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(path) else { return vec![path.to_owned()] };
    let visible = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let is_json = |file: &PathBuf| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let mut files: Vec<_> = visible.map(|entry| entry.path()).filter(is_json).collect();
    files.sort();
    files
}

pub fn list_watched_files(settings: &RestAdapterSettings) -> Vec<PathBuf> {
    let files = settings.specs.iter().flat_map(|source| match source {
        SpecSource::Path(path) => list_spec_files(path),
        SpecSource::Url(_) => Vec::new(),
    });
    files.collect()
}

pub fn list_destinations(settings: &RestAdapterSettings) -> impl Iterator<Item = &Destination> {
    settings.specs.iter().filter_map(|source| match source {
        SpecSource::Url(destination) => Some(destination),
        SpecSource::Path(_) => None,
    })
}

/// Uses a separate client, so that the backend's credentials are never sent to the host of a spec.
pub async fn fetch_spec(destination: &Destination) -> Result<Bytes, SpecLoadError> {
    let url = redact_url(&destination.url);
    let to_error = |cause: String| SpecLoadError::Fetch { url: url.clone(), cause };
    let client = HttpClient::new(destination.clone()).map_err(|error| to_error(error.to_string()))?;
    let mut request = client.build_request(Method::GET, Bytes::new());
    request.headers_mut().insert(ACCEPT, JSON);
    let response = client.fetch(request, MAX_FETCHED_BYTES, FETCH_TIMEOUT).await;
    let response = response.map_err(|error| to_error(error.to_string()))?;
    match response.status() {
        StatusCode::OK => Ok(response.into_body()),
        status if status.is_redirection() => Err(SpecLoadError::Redirect { url, status }),
        status => Err(SpecLoadError::Status { url, status }),
    }
}

fn get_cache_path(directory: &Path, url: &Url) -> PathBuf {
    directory.join(hex::encode(sha256(url.as_str().as_bytes())) + ".json")
}

/// Ignores a corrupt copy, which would otherwise prevent the start that replaces it.
pub fn read_cache(settings: &RestAdapterSettings) -> FetchedSpecs {
    let mut specs = FetchedSpecs::new();
    for Destination { url, .. } in list_destinations(settings) {
        if let Ok(bytes) = std::fs::read(get_cache_path(&settings.cache_dir, url)).map(Bytes::from)
            && Document::parse(bytes.clone()).is_ok()
        {
            specs.insert(url.clone(), bytes);
        }
    }
    specs
}

/// Replaces each copy atomically, because replicas may share `directory`.
pub fn write_cache(directory: &Path, fetched: &FetchedSpecs) -> Result<(), SpecLoadError> {
    let write = |(url, bytes): (&Url, &Bytes)| -> std::io::Result<()> {
        std::fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(bytes)?;
        file.persist(get_cache_path(directory, url))?;
        Ok(())
    };
    fetched.iter().try_for_each(write).map_err(|error| SpecLoadError::WriteCache(directory.to_owned(), error))
}
