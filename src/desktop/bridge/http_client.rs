//! HTTP requests to callward's MCP endpoint, authenticated with the user's token.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};

use super::error::{BridgeError, NetworkError};
use super::{MAX_MESSAGE_BYTES, parse_message};
use crate::desktop::token_source::TokenSource;
use crate::net::{HttpClient, MemoryBudget, ResponseBody, read_body};
use crate::protocol::headers::{EVENT_STREAM, JSON, JSON_OR_EVENT_STREAM, MediaType};
use crate::protocol::json::{Document, Node};
use crate::protocol::rpc;
use crate::types::{ErrorType, Executed};

pub struct McpHttpClient {
    pub http: HttpClient,
    pub token_source: TokenSource,
    pub timeout: Duration,
}

pub struct HttpResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: HttpBody,
}

pub enum HttpBody {
    EventStream(ResponseBody),
    Json(Document),
    /// The body is empty or is not JSON.
    Other,
}

impl McpHttpClient {
    pub async fn post_message(&self, headers: &HeaderMap, message: &Bytes) -> Result<HttpResponse, BridgeError> {
        self.send(Method::POST, headers, message).await
    }

    /// Sends one request. If its token is rejected and a different token is available, sends it once more.
    pub async fn send(&self, method: Method, headers: &HeaderMap, body: &Bytes) -> Result<HttpResponse, BridgeError> {
        let token = self.token_source.get_authorization(None).await?;
        let response = self.send_with_token(&method, headers, body, &token).await?;
        // A 401 without a JSON-RPC error comes from a proxy in front of callward, never from a tool handler.
        let is_unexecuted = response.error().is_none() || response.is_marked_unexecuted();
        if response.status != StatusCode::UNAUTHORIZED || !is_unexecuted {
            return Ok(response);
        }
        let new_token = self.token_source.get_authorization(Some(&token)).await?;
        if new_token == token {
            return Ok(response);
        }
        self.send_with_token(&method, headers, body, &new_token).await
    }

    async fn send_with_token(
        &self,
        method: &Method,
        headers: &HeaderMap,
        body: &Bytes,
        token: &HeaderValue,
    ) -> Result<HttpResponse, BridgeError> {
        let mut request = self.http.build_request(method.clone(), body.clone());
        *request.headers_mut() = headers.clone();
        request.headers_mut().insert(AUTHORIZATION, token.clone());
        request.headers_mut().insert(ACCEPT, if method == Method::GET { EVENT_STREAM } else { JSON_OR_EVENT_STREAM });
        if !body.is_empty() {
            request.headers_mut().insert(CONTENT_TYPE, JSON);
        }
        let is_sent = AtomicBool::new(false);
        match self.with_timeout(self.fetch_response(request, &is_sent)).await {
            Ok(response) => Ok(response),
            Err(error) if is_sent.load(Relaxed) => Err(BridgeError::Network(error)),
            Err(error) => Err(BridgeError::NotSent(error)),
        }
    }

    /// Sends `request` and reads the response body, unless that is an event stream.
    async fn fetch_response(
        &self,
        request: Request<Bytes>,
        is_sent: &AtomicBool,
    ) -> Result<HttpResponse, NetworkError> {
        let (head, body) = self.http.send(request, is_sent).await?.into_parts();
        let body = if head.status.is_success() && MediaType::from_headers(&head.headers) == MediaType::EventStream {
            HttpBody::EventStream(body)
        } else {
            match parse_message(read_body(body, MAX_MESSAGE_BYTES, &MemoryBudget::unlimited()).await?) {
                Ok(message) => HttpBody::Json(message),
                Err(_) => HttpBody::Other,
            }
        };
        Ok(HttpResponse { status: head.status, headers: head.headers, body })
    }

    pub async fn with_timeout<T>(
        &self,
        operation: impl Future<Output = Result<T, NetworkError>>,
    ) -> Result<T, NetworkError> {
        tokio::time::timeout(self.timeout, operation).await.map_err(|_| NetworkError::Timeout(self.timeout))?
    }
}

impl HttpResponse {
    /// The JSON-RPC error object in the body, if it has a numeric `code`.
    fn error(&self) -> Option<Node<'_>> {
        let HttpBody::Json(message) = &self.body else { return None };
        let error = message.root().get("error")?;
        if rpc::get_error_code(error).is_some() { Some(error) } else { None }
    }

    pub fn error_code(&self) -> Option<i32> {
        rpc::get_error_code(self.error()?)
    }

    /// The `data.executed` member, which callward sets in its own errors.
    pub fn executed(&self) -> Option<Node<'_>> {
        self.error()?.get_path(&["data", "executed"])
    }

    /// Whether the error states that nothing ran. The status and the error code do not prove that: callward forwards
    /// an upstream's 400 and 404, and a tool handler can raise any code after a side effect.
    pub fn is_marked_unexecuted(&self) -> bool {
        self.executed().is_some_and(|executed| executed.eq_str(Executed::No.name()))
    }

    /// Whether the token is invalid or lacks a scope.
    pub fn is_token_error(&self) -> bool {
        let error_type = self.error().and_then(|error| error.get_path(&["data", "error_type"]));
        self.status == StatusCode::UNAUTHORIZED
            || error_type.is_some_and(|error_type| error_type.eq_str(ErrorType::InsufficientScope.name()))
    }

    /// Describes this response for a request that expected another.
    pub fn to_error(&self) -> BridgeError {
        let message = self.error().and_then(|error| error.get_str("message")).map(Cow::into_owned);
        BridgeError::NoMcpResponse { status: self.status, message }
    }
}
