//! A mock backend that returns the response that the test last set.

use std::cell::Cell;
use std::sync::Arc;

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use crate::harness::{Mock, build_raw_reply};

pub const JSON: &str = "application/json";

pub struct BackendRequest {
    /// The method and the target, as in `GET /a?b=c`.
    pub line: String,
    pub headers: HeaderMap,
    pub body: String,
}

pub struct Backend {
    pub url: String,
    mock: Mock,
    reply: Arc<Mutex<(u16, String, String)>>,
    taken_count: Cell<usize>,
    /// A separate runtime, so that the mock responds while a test blocks.
    _runtime: Runtime,
}

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

impl Backend {
    /// The initial response is `{}`.
    pub fn start() -> Self {
        let reply = Arc::new(Mutex::new((200, JSON.to_owned(), "{}".to_owned())));
        let (runtime, current) = (runtime(), reply.clone());
        let mock = runtime.block_on(Mock::start(move |_| {
            let (status, media_type, body) = current.lock().clone();
            let mut response = build_raw_reply(status, &media_type, body);
            // Following a redirect would show as a second request.
            response.headers_mut().insert("location", "/moved".parse().unwrap());
            Some(response)
        }));
        Self {
            url: format!("http://127.0.0.1:{}", mock.port),
            mock,
            reply,
            taken_count: Cell::new(0),
            _runtime: runtime,
        }
    }

    pub fn set_response(&self, status: u16, media_type: &str, body: impl Into<String>) {
        *self.reply.lock() = (status, media_type.into(), body.into());
    }

    /// Returns the requests since the previous call.
    pub fn take(&self) -> Vec<BackendRequest> {
        let all = self.mock.requests();
        let taken_count = self.taken_count.replace(all.len());
        let new = all.into_iter().skip(taken_count);
        new.map(|seen| BackendRequest {
            line: format!("{} {}", seen.http_method, seen.path),
            headers: seen.headers,
            body: seen.body,
        })
        .collect()
    }

    #[track_caller]
    pub fn take_single_request(&self) -> BackendRequest {
        let mut seen = self.take();
        assert_eq!(seen.len(), 1, "the number of requests");
        seen.remove(0)
    }

    #[track_caller]
    pub fn assert_no_requests(&self) {
        assert_eq!(self.take().into_iter().map(|seen| seen.line).collect::<Vec<_>>(), [""; 0]);
    }
}
