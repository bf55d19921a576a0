//! The processes are real children that run `cat`, which waits for input. Time is a parameter, so no test waits.

use super::*;
use crate::net::MemoryBudget;
use crate::upstream::ReplyLimits;
use crate::upstream::stdio::multiplexer::PendingRequest;

const IDLE_SECONDS: u64 = 10;
const USER_A: UserKey = Some([1; 32]);
const USER_B: UserKey = Some([2; 32]);
const USER_C: UserKey = Some([3; 32]);

struct TestPool {
    pool: ProcessPool,
    start: Instant,
}

impl TestPool {
    fn new(program: &str, mode: ProcessMode, max_processes: usize) -> Self {
        let settings = StdioSettings {
            name: "test".into(),
            command: vec![program.to_owned()],
            env: Vec::new(),
            directory: std::env::temp_dir(),
            mode,
            max_processes,
            idle_timeout: Duration::from_secs(IDLE_SECONDS),
            limits: ReplyLimits { response_bytes: 1024, json_depth: 16 },
        };
        Self { pool: ProcessPool::new(settings.into(), Counter::default()), start: Instant::now() }
    }

    fn get_time(&self, seconds: u64) -> Instant {
        self.start + Duration::from_secs(seconds)
    }

    fn get_process(&self, user: UserKey, seconds: u64) -> Result<Arc<Process>, RequestError> {
        self.pool.get_or_start_process(user, ProtocolMode::Stateful, &[], self.get_time(seconds))
    }

    fn open_session(&self, user: UserKey, seconds: u64) -> SessionEntry {
        let process = self.get_process(user, seconds).unwrap();
        let session = Arc::new(Session::new(user, false, self.get_time(seconds)));
        self.pool.add_session(process.clone(), session.clone());
        SessionEntry { process, session }
    }

    fn add_pending_request(&self, process: &Process, session: Option<&Arc<Session>>) {
        let request = PendingRequest {
            caller_id: "1".into(),
            progress_token: None,
            session: session.cloned(),
            sender: tokio::sync::mpsc::channel(1).0,
            memory_budget: MemoryBudget::unlimited(),
        };
        process.multiplexer.lock().register_request(request, self.start).unwrap();
    }

    fn has_session(&self, entry: &SessionEntry) -> bool {
        self.pool.state.lock().sessions.contains_key(&entry.session.id)
    }
}

#[tokio::test]
async fn mode_decides_which_sessions_share_a_process() {
    for (mode, expected) in [
        (ProcessMode::Shared, [true, true]),
        (ProcessMode::PerUser, [true, false]),
        (ProcessMode::PerSession, [false, false]),
    ] {
        let test = TestPool::new("cat", mode, 3);
        let first = test.get_process(USER_A, 0).unwrap();
        let is_shared = [USER_A, USER_B].map(|user| Arc::ptr_eq(&first, &test.get_process(user, 0).unwrap()));
        assert_eq!(is_shared, expected, "{mode:?}");
    }
}

#[tokio::test]
async fn full_pool_evicts_the_oldest_idle_process_of_a_user_with_two_more() {
    let test = TestPool::new("cat", ProcessMode::PerSession, 3);
    let entries = [0, 1, 2].map(|seconds| test.open_session(USER_A, seconds));
    test.add_pending_request(&entries[0].process, Some(&entries[0].session));
    for (user, is_granted, expected_running) in [
        (USER_A, false, [true, true, true]),
        // callward's own process needs no eviction.
        (None, true, [true, true, true]),
        // The oldest process is busy.
        (USER_B, true, [true, false, true]),
        (USER_B, false, [true, false, true]),
        (USER_C, true, [true, false, false]),
        (Some([4; 32]), false, [true, false, false]),
    ] {
        let error_type = test.get_process(user, 3).err().map(|refusal| refusal.kind);
        assert_eq!(error_type, if is_granted { None } else { Some(ErrorType::Overloaded) });
        assert_eq!(entries.each_ref().map(|entry| entry.process.is_running()), expected_running);
    }
}

#[tokio::test]
async fn idle_session_and_its_process_end_after_the_timeout() {
    let test = TestPool::new("cat", ProcessMode::PerUser, 1);
    let entry = test.open_session(USER_A, 0);
    test.pool.get_session(entry.session.id.as_bytes(), test.get_time(5)).unwrap();
    for (seconds, is_alive) in [(5 + IDLE_SECONDS, true), (6 + IDLE_SECONDS, false)] {
        test.pool.evict_idle(test.get_time(seconds));
        assert_eq!((test.has_session(&entry), entry.process.is_running()), (is_alive, is_alive));
    }
}

#[tokio::test]
async fn pending_request_or_a_callers_listener_keeps_a_session() {
    let test = TestPool::new("cat", ProcessMode::PerUser, 2);
    let entries = [USER_A, USER_B, None].map(|user| test.open_session(user, 0));
    test.add_pending_request(&entries[0].process, Some(&entries[0].session));
    let _listeners = [entries[1].session.stream_events(), entries[2].session.stream_events()];
    test.pool.evict_idle(test.get_time(1000));
    assert_eq!(entries.each_ref().map(|entry| test.has_session(entry)), [true, true, false]);
}

#[tokio::test]
async fn starting_process_has_a_longer_idle_timeout() {
    let test = TestPool::new("cat", ProcessMode::PerUser, 1);
    let process = test.get_process(None, 0).unwrap();
    test.add_pending_request(&process, None);
    for (seconds, is_running) in [(60, true), (61, false)] {
        test.pool.evict_idle(test.get_time(seconds));
        assert_eq!(process.is_running(), is_running);
    }
}

#[tokio::test]
async fn session_limit_evicts_only_the_same_users_least_recently_used_session() {
    let test = TestPool::new("cat", ProcessMode::Shared, 1);
    let other_user = test.open_session(USER_B, 0);
    let entries: Vec<_> =
        (1..=MAX_SESSIONS_PER_USER as u64).map(|seconds| test.open_session(USER_A, seconds)).collect();
    test.pool.get_session(entries[0].session.id.as_bytes(), test.get_time(2000)).unwrap();
    assert!(test.has_session(&entries[1]));
    test.open_session(USER_A, 2001);
    let is_open = [&other_user, &entries[0], &entries[1], &entries[2]].map(|entry| test.has_session(entry));
    assert_eq!(is_open, [true, true, false, true]);
}

#[test]
fn backoff_doubles_from_the_second_early_exit_up_to_the_maximum() {
    let mut previous = None;
    for expected_ms in [0, 250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000] {
        let backoff = Backoff::from_previous(previous.as_ref(), Instant::now());
        assert_eq!(backoff.delay, Duration::from_millis(expected_ms));
        previous = Some(backoff);
    }
}

#[tokio::test]
async fn repeated_early_exits_delay_only_that_users_restart() {
    let test = TestPool::new("true", ProcessMode::PerUser, 2);
    for _ in 0..2 {
        let process = test.get_process(USER_A, 0).unwrap();
        while process.is_running() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    assert_eq!(test.get_process(USER_A, 0).err().unwrap().executed, Executed::No);
    assert!(test.get_process(USER_B, 0).is_ok());
    assert!(test.get_process(USER_A, 1).is_ok());
}
