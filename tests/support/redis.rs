//! Real `redis-server` processes on free loopback ports, each in its own temporary directory and killed on drop.
#![allow(dead_code, reason = "each test target uses only some of these items")]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing, clippy::panic, reason = "test code")]

use std::collections::HashMap;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use redis::{FromRedisValue, RedisResult, Value};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Only a failing test waits this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub fn wait_until_blocking(description: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TEST_TIMEOUT, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Returns a port below the ephemeral range, so that no other socket takes it while its server is down.
fn find_free_port() -> u16 {
    let mut candidates = std::iter::repeat_with(|| rand::random_range(10_000..26_000));
    candidates.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub struct Redis {
    directory: TempDir,
    port: u16,
    is_sentinel: bool,
    process: Mutex<Option<Child>>,
}

impl Redis {
    /// Starts a server with an append-only file, which idempotency records require. For speed, it never calls `fsync`.
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// `config` has additional lines of `redis.conf`, in which `{port}` is the server's port and `{spare}` another free one.
    /// The methods here use a Unix socket, so they also work if the port requires TLS.
    pub fn start_with(config: &str) -> Self {
        Self::launch(config, false)
    }

    /// Starts a sentinel that reports `primary` with `epoch`. Its quorum is unreachable, so it never fails over.
    pub fn start_sentinel(primary: &Redis, epoch: u64) -> Self {
        let (name, port) = (SentinelGroup::MASTER, primary.port);
        Self::launch(&format!("sentinel monitor {name} 127.0.0.1 {port} 9\nsentinel config-epoch {name} {epoch}"), true)
    }

    fn launch(config: &str, is_sentinel: bool) -> Self {
        let mut log = String::new();
        // Another process may take a port between `find_free_port` and the server's bind.
        for _ in 0..5 {
            let directory = tempfile::tempdir().unwrap();
            let redis = Self { directory, port: find_free_port(), is_sentinel, process: Mutex::new(None) };
            let storage =
                if is_sentinel { "" } else { "save \"\"\nappendonly yes\nappendfsync no\nrepl-diskless-sync-delay 0" };
            let config =
                format!("bind 127.0.0.1\nport {{port}}\nunixsocket socket\nlogfile log\n{storage}\n{config}\n")
                    .replace("{port}", &redis.port.to_string())
                    .replace("{spare}", &find_free_port().to_string());
            std::fs::write(redis.directory.path().join("redis.conf"), config).unwrap();
            if redis.spawn() {
                return redis;
            }
            log = redis.read_log();
        }
        panic!("redis-server does not start:\n{log}");
    }

    /// Returns false if the server exits during startup.
    fn spawn(&self) -> bool {
        let mut command = Command::new("redis-server");
        command.arg(self.directory.path().join("redis.conf")).args(self.is_sentinel.then_some("--sentinel"));
        command.current_dir(self.directory.path()).stdin(Stdio::null());
        let mut process = self.process.lock().unwrap();
        let child = process.insert(command.spawn().expect("these tests need redis-server on the PATH"));
        let mut exited = false;
        wait_until_blocking("redis-server replies", || {
            exited = child.try_wait().unwrap().is_some();
            exited || self.try_query::<String>(&["PING"]).is_ok()
        });
        !exited
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    pub fn connect(&self) -> RedisResult<redis::Connection> {
        let client = redis::Client::open(format!("unix://{}", self.directory.path().join("socket").display()))?;
        client.get_connection_with_timeout(TEST_TIMEOUT)
    }

    /// Panics if the server replies with an error.
    pub fn run_command(&self, arguments: &[&str]) -> Value {
        self.query(arguments)
    }

    pub fn query<T: FromRedisValue>(&self, arguments: &[&str]) -> T {
        self.try_query(arguments).unwrap_or_else(|error| panic!("{arguments:?}: {error}"))
    }

    pub fn try_query<T: FromRedisValue>(&self, arguments: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(arguments).query(&mut self.connect()?)
    }

    /// Returns the value of `field` in `INFO`, or an empty string if it is absent.
    pub fn get_info_field(&self, field: &str) -> String {
        let info: String = self.query(&["INFO", "everything"]);
        info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap_or_default().to_owned()
    }

    /// Returns one line for each key, with the key and its value. All values must be strings.
    pub fn dump(&self) -> Vec<u8> {
        let mut connection = self.connect().unwrap();
        let keys: Vec<Vec<u8>> = redis::cmd("KEYS").arg("*").query(&mut connection).unwrap();
        let line = |key: Vec<u8>| {
            let value: Option<Vec<u8>> = redis::cmd("GET").arg(&key).query(&mut connection).unwrap();
            [&key[..], b" ", &value.unwrap_or_default(), b"\n"].concat()
        };
        keys.into_iter().flat_map(line).collect()
    }

    /// Sends SIGKILL.
    pub fn kill(&self) {
        if let Some(mut child) = self.process.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Kills the server if it runs, and starts it again on the same port and files.
    pub fn restart(&self) {
        self.kill();
        assert!(self.spawn(), "redis-server does not start again:\n{}", self.read_log());
    }

    /// Sends SIGSTOP, so connections stay open but get no replies.
    pub fn pause(&self) {
        self.send_signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.send_signal(Signal::CONT);
    }

    fn send_signal(&self, signal: Signal) {
        kill_process(
            Pid::from_child(self.process.lock().unwrap().as_ref().expect("the server is not running")),
            signal,
        )
        .unwrap();
    }

    pub fn is_primary(&self) -> bool {
        self.process.lock().unwrap().is_some() && self.get_info_field("role") == "master"
    }

    /// Waits until this replica has reached the current replication offset of `primary`.
    pub fn wait_for_replication(&self, primary: &Redis) {
        wait_until_blocking("the replica is linked", || self.get_info_field("master_link_status") == "up");
        let offset = |server: &Redis| server.get_info_field("master_repl_offset").parse::<u64>().unwrap();
        let target = offset(primary);
        wait_until_blocking("the replica has caught up", || offset(self) >= target);
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A primary, its replica and three sentinels.
pub struct SentinelGroup {
    /// The first starts as the primary.
    pub servers: [Redis; 2],
    pub sentinels: [Redis; 3],
}

impl SentinelGroup {
    pub const MASTER: &str = "main";

    pub fn start() -> Self {
        Self::start_with("", "")
    }

    pub fn start_with(server_config: &str, sentinel_config: &str) -> Self {
        let primary = Redis::start_with(server_config);
        let (name, port) = (Self::MASTER, primary.port);
        let replica = Redis::start_with(&format!("replicaof 127.0.0.1 {port}\n{server_config}"));
        replica.wait_for_replication(&primary);
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {port} 2\nsentinel down-after-milliseconds {name} 2000\n\
             sentinel failover-timeout {name} 3000\n{sentinel_config}"
        );
        let sentinels = [(); 3].map(|()| Redis::launch(&config, true));
        for sentinel in &sentinels {
            wait_until_blocking("the sentinels know each other and the replica", || {
                let state: HashMap<String, String> = sentinel.query(&["SENTINEL", "MASTER", name]);
                state["num-other-sentinels"] == "2" && state["num-slaves"] == "1"
            });
        }
        Self { servers: [primary, replica], sentinels }
    }

    /// Returns the sentinels' URLs.
    pub fn urls(&self) -> Vec<String> {
        self.sentinels.iter().map(Redis::url).collect()
    }

    /// Returns the primary according to the first sentinel.
    pub fn primary(&self) -> &Redis {
        let (_, port): (String, u16) = self.sentinels[0].query(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::MASTER]);
        self.servers.iter().find(|server| server.port == port).unwrap()
    }

    /// Makes the sentinels promote the replica while the primary is healthy.
    pub fn fail_over(&self) {
        let old = self.primary().port;
        wait_until_blocking("the replica is promoted", || {
            if self.primary().port != old {
                return true;
            }
            // The command fails during a failover, and until the sentinel has received the replica's `INFO`.
            let _ = self.sentinels[0].try_query::<Value>(&["SENTINEL", "FAILOVER", Self::MASTER]);
            false
        });
    }
}

/// Three primaries, and a replica of the first.
pub struct Cluster {
    pub primaries: [Redis; 3],
    pub replica: Redis,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with("")
    }

    pub fn start_with(config: &str) -> Self {
        let config = format!(
            "cluster-enabled yes\ncluster-port {{spare}}\ncluster-node-timeout 2000\n\
             cluster-replica-validity-factor 0\nrepl-ping-replica-period 1\n{config}"
        );
        let cluster =
            Self { primaries: [(); 3].map(|()| Redis::start_with(&config)), replica: Redis::start_with(&config) };
        let slots = [("1", "0", "5460"), ("2", "5461", "10922"), ("3", "10923", "16383")];
        for (primary, (epoch, first, last)) in cluster.primaries.iter().zip(slots) {
            primary.run_command(&["CLUSTER", "SET-CONFIG-EPOCH", epoch]);
            primary.run_command(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
        }
        for (index, node) in cluster.nodes().enumerate() {
            let (_, bus_port): (String, String) = node.query(&["CONFIG", "GET", "cluster-port"]);
            for other in cluster.nodes().take(index) {
                other.run_command(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string(), &bus_port]);
            }
        }
        let first = &cluster.primaries[0];
        let id: String = first.query(&["CLUSTER", "MYID"]);
        wait_until_blocking("the replica follows", || {
            cluster.replica.try_query::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok()
        });
        cluster.replica.wait_for_replication(first);
        for node in cluster.nodes() {
            wait_until_blocking("the cluster has formed", || {
                node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
                    && node.query::<String>(&["CLUSTER", "NODES"]).contains("slave")
            });
        }
        cluster
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Redis> {
        self.primaries.iter().chain([&self.replica])
    }

    pub fn urls(&self) -> Vec<String> {
        self.nodes().map(Redis::url).collect()
    }

    pub fn dump(&self) -> Vec<u8> {
        self.primaries.iter().flat_map(Redis::dump).collect()
    }
}
