//! Data that the first release wrote, in each stored format, still opens. `README.md` says how it was made.
//! If a test here fails, fix the code: the data is never written again.

mod audit_log;
mod lock_file;
mod login;
mod sealed_values;

use std::path::{Path, PathBuf};

use crate::harness::*;

const SECRET: &str = "a fake secret that only the stored format tests use";

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sidecar/stored_formats/version-0.1.0").join(name)
}

fn read_fixture(name: &str) -> String {
    std::fs::read_to_string(get_fixture_path(name)).unwrap()
}

fn create_setup(upstream_url: &str) -> Setup {
    let setup = Setup::new(upstream_url, OPEN_POLICY);
    setup.write("secret.key", SECRET);
    setup
}
