//! Rejects a stdio command that references callward's own files, since its tools could read the keys or rewrite the
//! policy.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use url::Url;

use super::StaticConfig;
use crate::upstream::stdio::StdioSettings;

pub const EXPOSURE_HELP: &str = "give the server a directory of its own, or move callward's configuration, policies, \
    keys, `state_dir` and audit log out of that directory";

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ash", "ksh"];
/// These variables locate code and temporary files for a runtime. They do not select the data that a server serves.
const RUNTIME_VARIABLES: [&str; 7] =
    ["HOME", "TMPDIR", "PATH", "PYTHONPATH", "NODE_PATH", "CLASSPATH", "LD_LIBRARY_PATH"];

/// The paths that must not be passed to a child process.
#[derive(Default)]
pub struct ProtectedPaths {
    /// A directory that contains one of these files is rejected.
    pub files: Vec<PathBuf>,
    /// The same applies to these paths. In addition, each path itself and anything below it is rejected.
    pub private: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("{setting} gives the server {}, which exposes {} to its tools", given.display(), exposed.display())]
pub struct ExposureError {
    setting: String,
    given: PathBuf,
    exposed: PathBuf,
}

impl ProtectedPaths {
    /// Protects the state directory and the audit log of `config`.
    pub(super) fn add_output_paths(&mut self, config: &StaticConfig) {
        self.private.push(config.state_dir.clone());
        if let Some(audit_path) = &config.audit.audit_path {
            self.private.push(audit_path.clone());
        }
    }

    /// Checks the arguments and the environment of `stdio`, including the words of a script that it passes to a shell.
    pub fn check_command(&self, stdio: &StdioSettings) -> Result<(), ExposureError> {
        let mut is_shell = false;
        for (index, argument) in stdio.command.iter().enumerate() {
            if index > 0 {
                let shell_words = if is_shell { list_shell_arguments(argument) } else { Vec::new() };
                for word in shell_words.into_iter().chain([argument.as_str()]) {
                    self.check_value(stdio, word, &format!("argument {index} of `command`"))?;
                }
            }
            is_shell |= Path::new(argument).file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell));
        }
        for (name, value) in stdio.env.iter().filter(|(name, _)| !RUNTIME_VARIABLES.contains(&name.as_str())) {
            self.check_value(stdio, value, &format!("the variable {name} in `env`"))?;
        }
        Ok(())
    }

    fn check_value(&self, stdio: &StdioSettings, value: &str, setting: &str) -> Result<(), ExposureError> {
        for candidate in list_path_candidates(value) {
            let given = resolve_path(&stdio.directory.join(expand_path(candidate, stdio)));
            if let Some(exposed) = self.find_exposed(&given) {
                return Err(ExposureError { setting: setting.to_owned(), given, exposed: exposed.clone() });
            }
        }
        Ok(())
    }

    fn find_exposed(&self, given: &Path) -> Option<&PathBuf> {
        if let Some(private) = self.private.iter().find(|private| is_within(given, &resolve_path(private))) {
            return Some(private);
        }
        if given.is_file() {
            return None;
        }
        let is_contained = |path: &&PathBuf| list_locations(path).iter().any(|location| is_within(location, given));
        self.files.iter().chain(&self.private).find(is_contained)
    }
}

/// Returns the words of `script` except each command name, because `.` in that position is the `source` built-in.
fn list_shell_arguments(script: &str) -> Vec<&str> {
    script.split([';', '&', '|', '\n']).flat_map(|command| command.split_whitespace().skip(1)).collect()
}

/// Returns the parts of `value` that may be paths, as in `--root=DIR`, `-dDIR`, `A,B`, `DIR:/mount` and `{"root":"DIR"}`.
fn list_path_candidates(value: &str) -> Vec<&str> {
    let mut candidates = vec![value];
    if let Some((_, option_value)) = value.split_once('=') {
        candidates.push(option_value);
    }
    if value.starts_with('-')
        && !value.starts_with("--")
        && let Some(option_value) = value.get(2..)
        && option_value.starts_with(['/', '.', '~'])
    {
        candidates.push(option_value);
    }
    for item in value.split(['=', ',', ';', '"', '\'', '[', ']']).map(str::trim) {
        candidates.push(item);
        if !item.contains("://") {
            candidates.extend(item.split(':'));
        }
    }
    candidates.retain(|candidate| !candidate.is_empty());
    candidates.sort_unstable();
    candidates.dedup();
    candidates
}

/// Expands `candidate` as servers and shells do: a `file:` URL, `~`, `$HOME`, `$PWD`, or a directory with a glob.
fn expand_path(candidate: &str, stdio: &StdioSettings) -> PathBuf {
    if let Ok(url) = Url::parse(candidate)
        && url.scheme() == "file"
        && let Ok(path) = url.to_file_path()
    {
        return path;
    }
    let child_home = stdio.env.iter().find(|(name, _)| name == "HOME").map(|(_, home)| PathBuf::from(home));
    let mut path = PathBuf::new();
    for (index, component) in Path::new(candidate).components().enumerate() {
        match component.as_os_str().to_str() {
            Some("~" | "$HOME" | "${HOME}") if index == 0 => {
                if let Some(home) = child_home.clone().or_else(std::env::home_dir) {
                    path.push(home);
                }
            }
            Some("$PWD" | "${PWD}") if index == 0 => path.push("."),
            Some("*" | "**") if index > 0 => break,
            _ => path.push(component),
        }
    }
    path
}

/// Returns `path` as an absolute path without symlinks. It need not exist yet.
fn resolve_path(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for component in Path::new(".").join(path).components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
        }
        if let Ok(real_path) = resolved.canonicalize() {
            resolved = real_path;
        }
    }
    resolved
}

/// Returns the resolved `path` and the directory of each symlink in it, because replacing a link replaces the file.
fn list_locations(path: &Path) -> Vec<PathBuf> {
    let links = path.ancestors().filter(|ancestor| ancestor.is_symlink());
    links.filter_map(Path::parent).chain([path]).map(resolve_path).collect()
}

/// Returns whether `path` is `directory` or below it. Inodes are also compared, for bind mounts and case-insensitive
/// file systems.
fn is_within(path: &Path, directory: &Path) -> bool {
    let get_file_id = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    path.starts_with(directory)
        || get_file_id(directory).is_some_and(|id| path.ancestors().any(|ancestor| get_file_id(ancestor) == Some(id)))
}
