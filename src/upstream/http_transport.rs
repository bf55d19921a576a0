//! The HTTP transport to an upstream: it adds the identity headers and credentials, and limits the response.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderValue, Request, Response, StatusCode};

use super::credentials::{CredentialSettings, Credentials};
use super::{LoadError, ReplyLimits, UpstreamRequest, upstream_error};
use crate::net::{BodyError, Destination, HttpClient, ResponseBody, read_body};
use crate::protocol::headers::{FORWARDED_ISSUER, FORWARDED_USER};
use crate::types::{Executed, RequestError};

#[derive(Clone, PartialEq)]
pub struct HttpTransportSettings {
    pub destination: Destination,
    pub credentials: CredentialSettings,
    pub limits: ReplyLimits,
}

pub struct HttpTransport {
    pub client: HttpClient,
    pub limits: ReplyLimits,
    credentials: Credentials,
}

impl HttpTransport {
    pub fn new(settings: HttpTransportSettings) -> Result<Self, LoadError> {
        let HttpTransportSettings { destination, credentials, limits } = settings;
        Ok(Self { client: HttpClient::new(destination)?, credentials: Credentials::new(credentials)?, limits })
    }

    /// Closes idle connections, and reloads changed certificate and credential files.
    pub fn maintain(&self) -> Result<(), LoadError> {
        // Both steps run, even if the first fails.
        self.client.maintain().map_err(LoadError::Tls).and(self.credentials.maintain())
    }

    /// Whether requests carry a per-user credential, and therefore need a caller.
    pub fn requires_caller(&self) -> bool {
        self.credentials.is_per_caller()
    }

    /// Sends `request` on behalf of the caller of `upstream_request`. Returns the response, and the secret parts of the
    /// credentials that were sent, which must be redacted from it.
    pub async fn send(
        &self,
        mut request: Request<Bytes>,
        upstream_request: &UpstreamRequest,
    ) -> Result<(Response<ResponseBody>, Option<Arc<[String]>>), RequestError> {
        let headers = request.headers_mut();
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(caller) = &upstream_request.caller {
            headers.insert(FORWARDED_USER, caller.forwarded_user.clone());
            headers.insert(FORWARDED_ISSUER, caller.forwarded_issuer.clone());
        }
        let credentials = self.credentials.add_headers(headers, upstream_request.caller.as_deref()).await?;
        let response = self.client.send(request, &upstream_request.sent).await;
        let response = response.map_err(|error| upstream_error(upstream_request.executed(), error.to_string()))?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.credentials.evict_token(upstream_request.caller.as_deref());
        }
        if !response.headers().get_all(CONTENT_ENCODING).iter().all(is_identity_encoding) {
            let reason = "the response is compressed, although the request has `Accept-Encoding: identity`";
            return Err(upstream_error(Executed::Unknown, reason));
        }
        Ok((response, credentials))
    }

    /// Reads all of `body`, up to the `response_bytes` limit and within the memory budget of `upstream_request`.
    pub async fn read_body(
        &self,
        body: ResponseBody,
        upstream_request: &UpstreamRequest,
    ) -> Result<Bytes, RequestError> {
        read_body(body, self.limits.response_bytes, &upstream_request.memory_budget).await.map_err(
            |error| match error {
                BodyError::Overloaded(refusal) => refusal.with_executed(Executed::Unknown),
                BodyError::TooLarge(_) => {
                    upstream_error(Executed::Unknown, format!("{error} (the response_bytes limit)"))
                }
                BodyError::Truncated(_) => upstream_error(Executed::Unknown, error.to_string()),
            },
        )
    }
}

fn is_identity_encoding(encoding: &HeaderValue) -> bool {
    encoding.is_empty() || encoding.as_bytes().eq_ignore_ascii_case(b"identity")
}
