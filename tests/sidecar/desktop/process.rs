//! Child processes with line-based input and output, and a temporary home directory for them.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

pub struct HomeDirectory(TempDir);

pub struct Process {
    child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

pub struct ProcessOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl HomeDirectory {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Replaces the file atomically, and returns its path.
    pub fn write(&self, name: &str, contents: &str) -> String {
        std::fs::write(self.get_path("new"), contents).unwrap();
        std::fs::rename(self.get_path("new"), self.get_path(name)).unwrap();
        self.get_path(name).to_str().unwrap().to_owned()
    }

    pub fn login_file(&self) -> PathBuf {
        let mut files = std::fs::read_dir(self.get_path("state/callward")).unwrap().map(|entry| entry.unwrap().path());
        files.find(|path| path.extension().is_some_and(|extension| extension == "json")).unwrap()
    }

    pub fn stored_login(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.login_file()).unwrap()).unwrap()
    }

    /// Sets fields of the stored tokens, so that a test need not wait for them to expire.
    pub fn edit_tokens(&self, fields: Value) {
        let mut login = self.stored_login();
        login["tokens"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        std::fs::write(self.login_file(), login.to_string()).unwrap();
    }

    pub fn start(&self, arguments: &[&str]) -> Process {
        let mut command = Command::new(crate::harness::get_binary_path());
        Process::spawn(command.args(arguments).env("XDG_STATE_HOME", self.get_path("state")).current_dir(self.0.path()))
    }
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self {
            stdout: spawn_line_reader(child.stdout.take().unwrap()),
            stderr: spawn_line_reader(child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn send(&mut self, line: impl std::fmt::Display) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn send_request(&mut self, id: u32, method: &str, params: Value) {
        self.send(json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
    }

    pub fn send_notification(&mut self, method: &str, params: Value) {
        self.send(json!({"jsonrpc": "2.0", "method": method, "params": params}));
    }

    /// Returns the next line of standard output.
    pub fn read_line(&self) -> String {
        let line = self.stdout.recv_timeout(TEST_TIMEOUT);
        line.unwrap_or_else(|_| panic!("no output: {:?}", Vec::from_iter(self.stderr.try_iter())))
    }

    pub fn receive_message(&self) -> Value {
        serde_json::from_str(&self.read_line()).unwrap()
    }

    /// Reads an error for `id`, whose message must have all of `parts`.
    #[track_caller]
    pub fn expect_error(&self, id: u32, parts: &[&str]) -> Value {
        let response = self.receive_message();
        let message = response["error"]["message"].as_str().unwrap_or_default();
        assert!(response["id"] == id && parts.iter().all(|part| message.contains(part)), "{response}");
        response["error"].clone()
    }

    /// Waits for a line of standard error that contains `prefix`, and returns the text after it.
    pub fn wait_for_log(&self, prefix: &str) -> String {
        let mut skipped = Vec::new();
        while let Ok(line) = self.stderr.recv_timeout(TEST_TIMEOUT) {
            match line.split_once(prefix) {
                Some((_, rest)) => return rest.to_owned(),
                None => skipped.push(line),
            }
        }
        panic!("no line has {prefix}: {skipped:?}")
    }

    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    pub fn terminate(&self) {
        let pid = rustix::process::Pid::from_child(&self.child);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    }

    /// Waits for the exit, and returns the unread output.
    pub fn wait_for_exit(mut self) -> ProcessOutput {
        self.close_input();
        let (stdout, stderr) = (read_remaining_lines(&self.stdout), read_remaining_lines(&self.stderr));
        ProcessOutput { code: self.child.wait().unwrap().code(), stdout, stderr }
    }

    #[track_caller]
    pub fn assert_clean_exit(self) {
        let ProcessOutput { code, stdout, stderr } = self.wait_for_exit();
        assert_eq!((code, stdout.as_str()), (Some(0), ""), "{stderr}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl ProcessOutput {
    #[track_caller]
    pub fn assert_failed(&self, expected_text: &str) {
        assert!(
            self.code == Some(2) && self.stdout.is_empty() && self.stderr.contains(expected_text),
            "{}",
            self.stderr
        );
    }
}

fn spawn_line_reader(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || BufReader::new(pipe).lines().try_for_each(|line| sender.send(line.unwrap())));
    receiver
}

fn read_remaining_lines(lines: &Receiver<String>) -> String {
    let mut text = String::new();
    loop {
        match lines.recv_timeout(TEST_TIMEOUT) {
            Ok(line) => text += &(line + "\n"),
            Err(RecvTimeoutError::Disconnected) => return text,
            Err(RecvTimeoutError::Timeout) => panic!("the process did not exit: {text}"),
        }
    }
}
