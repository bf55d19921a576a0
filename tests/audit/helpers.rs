//! Builds audit logs for the tests.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use callward::audit::chain::Chain;
use callward::crypto::{Purpose, Secret};
use serde_json::{Value, json};

pub fn create_secret() -> Secret {
    Secret::new(b"a throwaway secret that only these tests use").unwrap()
}

pub fn create_other_secret() -> Secret {
    Secret::new(b"another throwaway secret, for a rotation").unwrap()
}

pub fn parse_time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap()
}

/// Writes the lines of one callward process, with timestamps one second apart.
pub struct Process {
    pub chain: Chain,
    pub now: SystemTime,
}

impl Process {
    pub fn new(secret: &Secret) -> Self {
        Self { chain: Chain::new(secret.derive_hmac_key(Purpose::AuditChain)), now: parse_time("2026-03-01T00:00:00Z") }
    }

    /// Returns a new chain whose timestamps continue from this one's.
    pub fn create_successor(&self) -> Self {
        Self { now: self.now, ..Self::new(&create_secret()) }
    }

    /// `members` is the text of a JSON object without its braces.
    pub fn write_members(&mut self, members: &str) -> String {
        let mut line = Vec::new();
        self.chain.append_line(self.now, format!(",{members}").as_bytes(), &mut line);
        self.now += Duration::from_secs(1);
        String::from_utf8(line).unwrap()
    }

    pub fn write_record(&mut self, fields: Value) -> String {
        let object = fields.to_string();
        self.write_members(object.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap())
    }

    pub fn write_event(&mut self, name: &str) -> String {
        self.write_record(json!({"event": name}))
    }

    pub fn write_reopen(&mut self) -> String {
        self.write_record(json!({"event": "reopen", "previous": hex::encode(self.chain.get_head().mac)}))
    }

    pub fn write_call(&mut self) -> String {
        self.write_record(json!({"user": "用户-1", "tool": "get_balance", "decision": "allowed"}))
    }

    /// Returns a `start` record, `calls` request records and a `stop` record.
    pub fn write_run(&mut self, calls: usize) -> Vec<String> {
        [
            vec![self.write_event("start")],
            (0..calls).map(|_| self.write_call()).collect(),
            vec![self.write_event("stop")],
        ]
        .concat()
    }
}

/// Temporary files named `0`, `1` and so on.
pub struct TempFiles {
    pub paths: Vec<PathBuf>,
    _directory: tempfile::TempDir,
}

pub fn write_files(contents: &[impl AsRef<[u8]>]) -> TempFiles {
    let directory = tempfile::tempdir().unwrap();
    let paths: Vec<_> = (0..contents.len()).map(|index| directory.path().join(index.to_string())).collect();
    paths.iter().zip(contents).for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
    TempFiles { paths, _directory: directory }
}
