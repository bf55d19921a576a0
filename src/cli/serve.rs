//! `callward serve`

use std::collections::HashSet;
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::{ConfigFile, Failure, block_on, listen_for_termination};
use crate::app::App;
use crate::config::Loader;
use crate::file_watch::{FileWatcher, Fingerprint, OpenForWriting};
use crate::types::escape_control_characters;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  callward serve -c callward.yaml\n\n\
    Files reload when they change. SIGHUP also reopens the audit log, and SIGTERM finishes open calls and exits.")]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let path = &args.config.path;
    let mut watcher = FileWatcher::default();
    // The load is repeated until no file has changed since it was read.
    let (config, warnings, files) = loop {
        let loader = Loader::default();
        let config = loader.load_config(path);
        let warnings = loader.diagnostics();
        let files = loader.into_fingerprint();
        if wait_until_complete(&mut watcher, &files)? == files {
            break (config?, warnings, files);
        }
    };
    write!(anstream::stderr(), "{}", warnings.render())?;
    block_on(async {
        let stop = listen_for_termination()?;
        App::start(path, config, files).await?.run_until(stop).await;
        Ok(ExitCode::SUCCESS)
    })
}

/// Waits until no writer has one of `files` open and all are stable. Returns their versions at that point.
fn wait_until_complete(watcher: &mut FileWatcher, files: &Fingerprint) -> std::io::Result<Fingerprint> {
    let mut reported_paths = HashSet::new();
    loop {
        let current = files.reread();
        let incomplete = watcher.find_incomplete_after_read(&current, Instant::now());
        if incomplete.is_empty() {
            return Ok(current);
        }
        for path in incomplete {
            if watcher.has_writer(&path) && reported_paths.insert(path.clone()) {
                writeln!(anstream::stderr(), "{}", escape_control_characters(&OpenForWriting(path).to_string()))?;
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
