//! Reads an upstream's list of tools, and listens for changes to it.

use std::sync::Arc;

use futures_util::StreamExt;
use http::StatusCode;

use super::session::{ClientSession, build_request};
use super::{McpClient, Purpose, SessionKey};
use crate::protocol::json::Type;
use crate::protocol::mcp::{Method, TOOLS_CHANGED};
use crate::protocol::rpc::{self, Envelope};
use crate::types::{Caller, ErrorType, Executed, RequestError};
use crate::upstream::{ReplyBody, SessionState, UpstreamAction, UpstreamReply, upstream_error};

const MAX_PAGES: usize = 1000;
const MAX_LIST_BYTES: usize = 64 << 20;

impl McpClient {
    /// Returns all pages of the upstream's tools as one response, whose ID is the JSON text `id`.
    pub async fn list_tools(
        &self,
        purpose: Purpose,
        caller: Option<Arc<Caller>>,
        id: &str,
    ) -> Result<UpstreamReply, RequestError> {
        let session = self.get_session(purpose, caller.clone()).await?;
        match read_all_pages(&session, id).await {
            // The upstream may have restarted, possibly in another protocol mode. A list is safe to request again.
            Err(error) if error.kind == ErrorType::UpstreamError => {
                if self.sessions.lock().remove(&SessionKey::new(purpose, caller.as_deref())).is_some() {
                    tokio::spawn(session.close());
                }
                read_all_pages(&self.get_session(purpose, caller).await?, id).await
            }
            outcome => outcome,
        }
    }

    /// Returns the tools that the upstream lists to `caller`.
    pub async fn list_user_tools(&self, caller: Arc<Caller>) -> Result<UpstreamReply, RequestError> {
        let mut common = self.get_session(Purpose::Catalog, None).await?;
        if common.session_state.session().is_some() {
            // A server may identify the user only when a session is initialized.
            return self.list_tools(Purpose::Calls, Some(caller), "0").await;
        }
        common.caller = Some(caller);
        read_all_pages(&common, "0").await
    }

    /// Calls `on_change` for each `list_changed` notification, and once more when the stream of them ends.
    pub async fn watch_tools(&self, on_change: impl Fn()) {
        let Ok(session) = self.get_session(Purpose::Catalog, None).await else { return };
        if !session.sends_list_changed {
            return;
        }
        let action = match session.session_state {
            SessionState::Stateless => build_request(Method::Listen, r#"{"notifications":{"toolsListChanged":true}}"#),
            _ => UpstreamAction::Listen,
        };
        let Ok(UpstreamReply { status: StatusCode::OK, body: ReplyBody::Events(mut events), .. }) =
            session.send(action).await
        else {
            return;
        };
        while let Some(Ok(event)) = events.next().await {
            let Some(message) = event.data.and_then(|bytes| session.parse_message(bytes)) else { continue };
            match Envelope::parse(message.root()) {
                Ok(Envelope::Notification { method, .. }) if method.eq_str(TOOLS_CHANGED) => on_change(),
                Ok(Envelope::Request { id, method, .. }) => session.decline_request(id, method).await,
                _ => {}
            }
        }
        on_change();
    }
}

async fn read_all_pages(session: &ClientSession, id: &str) -> Result<UpstreamReply, RequestError> {
    let mut definitions = String::new();
    let mut params = "{}".to_owned();
    for _ in 0..MAX_PAGES {
        let (page, reply) = session.send_request(Method::ListTools, &params).await?;
        let get_member =
            |key, json_type| page.root().get_path(&["result", key]).filter(|value| value.kind() == json_type);
        let tools = get_member("tools", Type::Array)
            .ok_or_else(|| upstream_error(Executed::No, "the result has no `tools`"))?;
        // The empty cursor is valid, but some servers use it for the last page and return the first page for it.
        let is_first_page_again = params == r#"{"cursor":""}"#
            && tools.elements().next().is_some_and(|first| definitions.starts_with(first.raw_json()));
        let mut next_cursor = None;
        if !is_first_page_again {
            for tool in tools.elements() {
                definitions.extend([if definitions.is_empty() { "" } else { "," }, tool.raw_json()]);
            }
            next_cursor = get_member("nextCursor", Type::String);
        }
        let Some(cursor) = next_cursor else {
            let response = rpc::build_result(id, &format!(r#"{{"tools":[{definitions}]}}"#));
            return Ok(UpstreamReply { body: ReplyBody::Buffered(response), ..reply });
        };
        if definitions.len() >= MAX_LIST_BYTES {
            break;
        }
        params = format!(r#"{{"cursor":{}}}"#, cursor.raw_json());
    }
    Err(upstream_error(Executed::No, format!("the list exceeds {MAX_PAGES} pages or {MAX_LIST_BYTES} bytes")))
}
