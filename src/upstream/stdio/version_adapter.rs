//! Serves requests of the stateless revision from a shared process that uses a session-based revision.
//!
//! A process uses one revision, and a second process could overwrite the first one's data. The shared process is
//! therefore initialized as a session-based server, and stateless requests are converted here.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;

use super::process::Process;
use super::session::Session;
use super::{CallerMessage, get_user_key};
use crate::protocol::json::{Document, Edits, Node, Type, quote_string};
use crate::protocol::mcp::{META_SUBSCRIPTION, META_VERSION, Method, STATEFUL_VERSIONS, STATELESS_VERSION};
use crate::protocol::rpc;
use crate::protocol::sse::Event;
use crate::types::{Executed, RequestError};
use crate::upstream::{ReplyBody, UpstreamReply, UpstreamRequest, upstream_error};

/// Keys with JSON values, which the stateless revision requires in a result.
type ResultMembers = &'static [(&'static str, &'static str)];

const RESULT_TYPE: (&str, &str) = ("resultType", r#""complete""#);
const RESULT_MEMBERS: ResultMembers = &[RESULT_TYPE];
/// A result of a cacheable method must also state its cache lifetime and scope.
const CACHEABLE_RESULT_MEMBERS: ResultMembers = &[RESULT_TYPE, ("ttlMs", "0"), ("cacheScope", r#""private""#)];

const RESERVED_META_PREFIX: &str = "io.modelcontextprotocol/";
/// A protocol error is short, so a larger message is not parsed to look for one.
const MAX_ERROR_BYTES: usize = 64 * 1024;

/// Handles a stateless `request`. `initialize_result` is the `result` of the response of `process` to `initialize`.
pub async fn forward_request(
    process: &Arc<Process>,
    initialize_result: Node<'_>,
    request: &CallerMessage,
    upstream_request: &UpstreamRequest,
) -> Result<UpstreamReply, RequestError> {
    let id = request.response_id();
    let version = request.find_param(&["_meta", META_VERSION]);
    if !version.is_some_and(|version| version.eq_str(STATELESS_VERSION)) {
        return Ok(UpstreamReply::from_json(StatusCode::BAD_REQUEST, build_version_error(id, version)));
    }
    let members = match request.method {
        Some(Method::Discover) => {
            return Ok(UpstreamReply::from_json(
                StatusCode::OK,
                rpc::build_result(id, &build_discover_result(initialize_result)),
            ));
        }
        Some(Method::Listen) => return Ok(open_subscription(process, request, upstream_request)),
        Some(method) if method.is_descriptive() || method == Method::ReadResource => CACHEABLE_RESULT_MEMBERS,
        _ => RESULT_MEMBERS,
    };
    let mut reply = process.forward_message(&remove_reserved_meta(request)?, None, upstream_request).await?;
    reply.body = match reply.body {
        ReplyBody::Buffered(message) => ReplyBody::Buffered(add_result_members(message, members)?),
        ReplyBody::Events(events) => ReplyBody::Events(
            events
                .map(move |event| match event?.data {
                    Some(message) => Ok(Event::from_message(add_result_members(message, members)?)),
                    None => Ok(Event::default()),
                })
                .boxed(),
        ),
        ReplyBody::Empty => ReplyBody::Empty,
    };
    Ok(set_error_status(reply))
}

/// Parses a message that has already passed the `json_depth` limit. `executed` goes into the error.
fn reparse_message(message: Bytes, executed: Executed) -> Result<Document, RequestError> {
    Document::parse_with_max_depth(message, usize::MAX).map_err(|error| upstream_error(executed, error.to_string()))
}

/// Removes the `_meta` keys by which the process would recognize `request` as stateless.
fn remove_reserved_meta(request: &CallerMessage) -> Result<CallerMessage, RequestError> {
    let mut edits = Edits::default();
    if let Some(meta) = request.find_param(&["_meta"]) {
        edits.retain_members(meta, |key| !key.as_str().is_some_and(|key| key.starts_with(RESERVED_META_PREFIX)));
    }
    let document = reparse_message(edits.apply(request.document.bytes()), Executed::No)?;
    Ok(CallerMessage { document, method: request.method })
}

/// Sets `members` in the `result` object of `message`. A message without one is returned unchanged.
fn add_result_members(message: Bytes, members: ResultMembers) -> Result<Bytes, RequestError> {
    let message = reparse_message(message, Executed::Unknown)?;
    let mut edits = Edits::default();
    if let Some(result) = message.root().get("result")
        && result.kind() == Type::Object
    {
        edits.set_members(result, &[], members);
    }
    Ok(edits.apply(message.bytes()))
}

/// Returns all supported protocol versions as a JSON array.
fn format_supported_versions() -> String {
    format!(r#"["{STATELESS_VERSION}","{}"]"#, STATEFUL_VERSIONS.join(r#"",""#))
}

fn build_version_error(id: &str, requested: Option<Node<'_>>) -> Bytes {
    let (code, requested) = match requested {
        Some(version) => (rpc::UNSUPPORTED_VERSION, version.raw_json()),
        None => (rpc::INVALID_PARAMS, "null"),
    };
    let data = format!(r#"{{"supported":{},"requested":{requested}}}"#, format_supported_versions());
    rpc::build_error(id, code, "Unsupported protocol version", Some(&data))
}

/// Builds the result of `server/discover`, as JSON text.
fn build_discover_result(initialize_result: Node<'_>) -> String {
    let get_object = |key| initialize_result.get(key).map_or("{}", Node::raw_json);
    let mut result = format!(
        r#"{{"resultType":"complete","ttlMs":0,"cacheScope":"private","supportedVersions":{},"capabilities":{}"#,
        format_supported_versions(),
        get_object("capabilities"),
    );
    result += &format!(r#","_meta":{{"io.modelcontextprotocol/serverInfo":{}}}"#, get_object("serverInfo"));
    if let Some(instructions) = initialize_result.get("instructions") {
        result += &format!(r#","instructions":{}"#, instructions.raw_json());
    }
    result + "}"
}

/// Handles `subscriptions/listen`. Only list changes are supported, and the acknowledgement names only those.
fn open_subscription(
    process: &Arc<Process>,
    request: &CallerMessage,
    upstream_request: &UpstreamRequest,
) -> UpstreamReply {
    let mut accepted_members = Vec::new();
    let mut methods = Vec::new();
    for list in ["tools", "resources", "prompts"] {
        let key = format!("{list}ListChanged");
        if request.find_param(&["notifications", &key]).and_then(Node::as_bool) == Some(true) {
            accepted_members.push(format!(r#""{key}":true"#));
            methods.push(format!("notifications/{list}/list_changed"));
        }
    }
    let meta = format!(r#""_meta":{{{}:{}}}"#, quote_string(META_SUBSCRIPTION), request.response_id());
    let params = format!(r#"{{"notifications":{{{}}},{meta}}}"#, accepted_members.join(","));
    let acknowledgement = rpc::build_notification("notifications/subscriptions/acknowledged", &params);

    let subscription = Subscription::new(process, upstream_request, methods, format!("{{{meta}}}"));
    let notifications = subscription.session.stream_events().filter_map(move |event| {
        std::future::ready(match event {
            Ok(event) => subscription.convert_event(event).map(Ok),
            Err(refusal) => Some(Err(refusal)),
        })
    });
    let events = stream::iter([Ok(Event::from_message(acknowledgement))]).chain(notifications);
    UpstreamReply::new(StatusCode::OK, ReplyBody::Events(events.boxed()))
}

/// A session that only receives the notifications of a process. Dropping this removes the session.
struct Subscription {
    process: Arc<Process>,
    session: Arc<Session>,
    /// The notification methods that the caller subscribed to.
    methods: Vec<String>,
    /// The `params` of each notification, as JSON text with the subscription ID.
    params: String,
}

impl Subscription {
    fn new(process: &Arc<Process>, upstream_request: &UpstreamRequest, methods: Vec<String>, params: String) -> Self {
        let session = Arc::new(Session::new(get_user_key(upstream_request), false, Instant::now()));
        process.multiplexer.lock().add_session(session.clone());
        Self { process: process.clone(), session, methods, params }
    }

    /// Returns the stateless form of `event`, or `None` if it is not a subscribed notification.
    fn convert_event(&self, event: Event) -> Option<Event> {
        let notification = Document::parse(event.data?).ok()?;
        let method = notification.root().get("method")?;
        let method = self.methods.iter().find(|subscribed| method.eq_str(subscribed))?;
        Some(Event::from_message(rpc::build_notification(method, &self.params)))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.process.multiplexer.lock().remove_session(&self.session);
    }
}

/// Returns the JSON-RPC error code, if the body of `reply` is an error response.
pub fn get_error_code(reply: &UpstreamReply) -> Option<i32> {
    match &reply.body {
        ReplyBody::Buffered(message) if message.len() < MAX_ERROR_BYTES => {
            let message = Document::parse(message.clone()).ok()?;
            rpc::get_error_code(message.root().get("error")?)
        }
        _ => None,
    }
}

/// Sets the HTTP status that the stateless revision assigns to the error code in `reply`, if it assigns one.
pub fn set_error_status(reply: UpstreamReply) -> UpstreamReply {
    let status = match get_error_code(&reply) {
        Some(rpc::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
        Some(rpc::UNSUPPORTED_VERSION..=rpc::HEADER_MISMATCH) => StatusCode::BAD_REQUEST,
        _ => reply.status,
    };
    UpstreamReply { status, ..reply }
}
