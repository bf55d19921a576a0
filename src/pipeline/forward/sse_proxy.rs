//! Forwards an event stream from the upstream, one event at a time, while the caller remains authorized.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use super::upstream_call::UpstreamCall;
use crate::pipeline::response::{
    RedactedMessage, ScannedMessage, ServerRequestAction, UpstreamResponse, filter_notification, filter_server_request,
    is_response_to, parse_envelope, reauthorize,
};
use crate::pipeline::sealed_ids::Resumption;
use crate::pipeline::{EventData, EventFields, Server, StreamItem};
use crate::protocol::handshake;
use crate::protocol::json::Node;
use crate::protocol::mcp::Method;
use crate::protocol::rpc::Envelope;
use crate::protocol::sse::Event;
use crate::types::Phase;
use crate::types::{Executed, RequestError};
use crate::upstream::{Events, SessionState, upstream_error};

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a stream may stay open after its response before its connection is closed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

struct SseProxy {
    call: Box<UpstreamCall>,
    /// `None` once the stream has ended.
    events: Option<Events>,
    /// callward's own notifications that are not yet sent.
    pending_notifications: VecDeque<ScannedMessage>,
    last_item_at: Instant,
    /// The caller has an event ID, so it can request the rest on another stream.
    is_resumable: bool,
    /// False once the caller of a call with an idempotency key has lost access. The stream is then read only to
    /// store the outcome.
    is_delivering: bool,
}

pub async fn start_proxy(mut call: Box<UpstreamCall>, mut events: Events) -> BoxStream<'static, StreamItem> {
    if matches!(call.call().pending_method(), None | Some(Method::Listen)) {
        call.deadline.disable_timeout();
        call.context.record.is_open_ended = true;
    }
    let buffered_event = events.next().now_or_never();
    let mut proxy = SseProxy {
        is_resumable: call.call().last_event_id.is_some(),
        call,
        events: Some(events),
        pending_notifications: VecDeque::new(),
        last_item_at: Instant::now(),
        is_delivering: true,
    };
    // An event that arrived with the headers is filtered now, so that both are sent in one write.
    let first_item = match buffered_event {
        Some(event) => proxy.handle_read(event).await,
        None => None,
    };
    let other_items = stream::unfold(proxy, |mut proxy| async move { Some((proxy.next_item().await?, proxy)) });
    stream::iter(first_item).chain(other_items).boxed()
}

impl SseProxy {
    async fn next_item(&mut self) -> Option<StreamItem> {
        loop {
            if let Some(notification) = self.pending_notifications.pop_front() {
                return Some(StreamItem::Event {
                    fields: EventFields::default(),
                    data: EventData::Message(notification),
                });
            }
            // The tick has priority, so that a continuous stream of events cannot starve it.
            let item = tokio::select! {
                biased;
                previous_tick = self.call.deadline.wait_for_tick(), if self.events.is_some() => {
                    let outcome = Box::pin(self.handle_tick(previous_tick)).await;
                    self.end_on_error(outcome).await
                }
                event = self.events.as_mut()?.next() => self.handle_read(event).await,
            };
            if item.is_some() {
                self.last_item_at = Instant::now();
                return item;
            }
        }
    }

    async fn handle_read(&mut self, event: Option<Result<Event, RequestError>>) -> Option<StreamItem> {
        let outcome = match event {
            Some(Ok(event)) => self.handle_event(event).await,
            Some(Err(error)) => Err(error),
            None => self.handle_end().await,
        };
        self.end_on_error(outcome).await
    }

    async fn end_on_error(&mut self, outcome: Result<Option<StreamItem>, RequestError>) -> Option<StreamItem> {
        let error = match outcome {
            Ok(item) => return item,
            Err(error) => error,
        };
        self.events = None;
        self.pending_notifications.clear();
        let response = Box::pin(self.call.fail_call(error)).await;
        (self.is_delivering && response.request.id.is_some()).then_some(StreamItem::Refused(response))
    }

    async fn handle_event(&mut self, event: Event) -> Result<Option<StreamItem>, RequestError> {
        let fields = EventFields { id: event.id.and_then(|id| self.seal_event_id(id)), retry: event.retry };
        let data = match event.data {
            // Clients ignore an event whose type is not `message`, so its data is dropped.
            Some(_) if event.name.is_some() => EventData::Absent,
            None => EventData::Absent,
            Some(bytes) if bytes.trim_ascii().is_empty() => EventData::Empty,
            Some(bytes) => {
                let message = self.call.read_message(bytes)?;
                let filtered = match parse_envelope(message.document())? {
                    Envelope::Request { id, method, .. } => self.handle_server_request(&message, id, method),
                    Envelope::Notification { .. } => self.handle_notification(message),
                    envelope if is_response_to(envelope, self.call.call().pending.as_ref()) => {
                        return self.handle_response(fields, message).await;
                    }
                    _ => {
                        self.call.context.record.add_reason("a response to another request was dropped");
                        None
                    }
                };
                let Some(filtered) = filtered else { return Ok(None) };
                EventData::Message(filtered)
            }
        };
        Ok(self.is_delivering.then_some(StreamItem::Event { fields, data }))
    }

    fn handle_notification(&mut self, message: RedactedMessage) -> Option<ScannedMessage> {
        let UpstreamCall { context, permit, session_state, .. } = &mut *self.call;
        filter_notification(context, &permit.request, session_state.session(), message)
    }

    fn handle_server_request(
        &mut self,
        message: &RedactedMessage,
        id: Node<'_>,
        method: Node<'_>,
    ) -> Option<ScannedMessage> {
        let can_client_respond =
            self.is_delivering && matches!(self.call.call().session_state, SessionState::Stateful(_));
        let UpstreamCall { context, permit, session_state, .. } = &mut *self.call;
        let action = if can_client_respond {
            filter_server_request(context, &permit.request, session_state.session(), message, id, method)
        } else {
            ServerRequestAction::Decline(handshake::build_decline_response(id, method))
        };
        match action {
            ServerRequestAction::Forward(message) => Some(message),
            ServerRequestAction::Decline(response) => {
                self.call.send_background_message(None, response);
                None
            }
        }
    }

    async fn handle_response(
        &mut self,
        fields: EventFields,
        message: RedactedMessage,
    ) -> Result<Option<StreamItem>, RequestError> {
        self.call.context.record.enter_phase(Phase::Scan);
        self.drain_events();
        let response = UpstreamResponse::from_message(message, self.call.session_state.clone());
        if !self.is_delivering {
            self.call.store_response(&response).await;
            return Ok(None);
        }
        let response = self.call.deliver_response(response).await?;
        Ok(Some(StreamItem::Final { fields, response }))
    }

    /// Only a legacy stream can be resumed. The sealed ID holds the request and its target, so that the result on the
    /// resumed stream gets the same rule.
    fn seal_event_id(&mut self, event_id: String) -> Option<String> {
        let call = self.call.call();
        if !matches!(call.session_state, SessionState::Stateful(_)) || event_id.is_empty() {
            return None;
        }
        self.is_resumable = true;
        let resumption = Resumption { event_id, pending: call.pending.clone(), target: call.target.clone() };
        Some(self.call.context.id_sealer().seal_event(self.call.session_state.session(), &resumption))
    }

    /// Reads to the end of the stream, so that its connection can be reused.
    fn drain_events(&mut self) {
        let Some(mut events) = self.events.take() else { return };
        if !matches!(events.next().now_or_never(), Some(None)) {
            let drain = async move { while let Some(Ok(_)) = events.next().await {} };
            tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, drain));
        }
    }

    async fn handle_end(&mut self) -> Result<Option<StreamItem>, RequestError> {
        let record = &mut self.call.context.record;
        if !record.is_open_ended {
            if !self.is_resumable {
                return Err(upstream_error(Executed::Unknown, "the stream ended with no response"));
            }
            record.add_reason("the upstream ended the stream for the caller to resume");
        }
        self.events = None;
        self.call.permit.idempotency_lock = None;
        record.write_outcome().await?;
        Ok(None)
    }

    async fn handle_tick(&mut self, previous_tick: Instant) -> Result<Option<StreamItem>, RequestError> {
        self.call.check_deadline(previous_tick)?;
        let context = &self.call.context;
        if context.record.is_open_ended && context.reauthenticator.is_shutting_down() {
            return self.handle_end().await;
        }
        if !self.is_delivering {
            return Ok(None);
        }
        if let Err(error) = self.check_authorization().await {
            if self.call.permit.idempotency_lock.is_none() {
                return Err(error);
            }
            // The call continues until its timeout, so that a repeat finds its outcome.
            self.is_delivering = false;
            return Ok(Some(StreamItem::Refused(self.call.context.reject_request(error).await)));
        }
        let keep_alive = StreamItem::Event { fields: EventFields::default(), data: EventData::Absent };
        Ok((self.last_item_at.elapsed() >= KEEP_ALIVE_INTERVAL).then_some(keep_alive))
    }

    /// Verifies the token again, and moves the stream to the server's current policy.
    async fn check_authorization(&mut self) -> Result<(), RequestError> {
        let UpstreamCall { context, permit, .. } = &mut *self.call;
        let authentication =
            context.reauthenticator.reauthenticate(&context.server.name, &context.caller, &context.peer).await;
        authentication.map_err(|error| error.with_executed(Executed::Unknown))?;
        let previous = context.server.clone();
        reauthorize(context, &mut permit.request, Executed::Unknown)?;
        let current = &context.server;
        if !context.record.is_open_ended || Arc::ptr_eq(current, &previous) {
            return Ok(());
        }
        if !Arc::ptr_eq(&current.upstream, &previous.upstream) {
            return Err(upstream_error(Executed::Unknown, "the upstream's settings were changed"));
        }
        if previous.policy.hash != current.policy.hash || previous.lock != current.lock {
            self.notify_list_changes(&previous);
        }
        Ok(())
    }

    fn notify_list_changes(&mut self, previous: &Server) {
        let call = self.call.call();
        let policies = [&previous.policy, &self.call.context.server.policy];
        let lists = [
            ("tools", true),
            ("resources", policies.iter().any(|policy| policy.resources.iter().next().is_some())),
            ("prompts", policies.iter().any(|policy| policy.prompts.iter().next().is_some())),
        ];
        // A legacy listening stream has no request, and gets every notification.
        let subscription_id = call.pending.as_ref().map(|pending| pending.id.as_str());
        for (list, has_rules) in lists {
            let subscription =
                call.get_param("notifications").and_then(|filter| filter.get(&format!("{list}ListChanged")));
            let is_subscribed = subscription_id.is_none() || subscription.and_then(Node::as_bool) == Some(true);
            if has_rules && is_subscribed {
                self.pending_notifications.push_back(ScannedMessage::from_list_change(list, subscription_id));
            }
        }
    }
}
