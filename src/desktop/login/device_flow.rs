//! The OAuth device authorization grant (RFC 8628).

use std::time::{Duration, Instant};

use crate::desktop::endpoint::{EndpointError, parse_secure_url};
use crate::desktop::provider::{Provider, ProviderError, Tokens};
use crate::desktop::terminal::print_to_stderr;
use crate::net::ClientTls;
use crate::oauth::get_seconds;
use crate::protocol::json::Node;

const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
const DEFAULT_INTERVAL_SECONDS: u32 = 5;
const DEFAULT_CODE_LIFETIME_SECONDS: u32 = 600;
const SLOW_DOWN_INCREMENT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum DeviceFlowError {
    #[error(transparent)]
    Provider(#[from] ProviderError),
    #[error(transparent)]
    VerificationUri(#[from] EndpointError),
    #[error("the identity provider's device authorization response has no {0}")]
    MissingField(&'static str),
    #[error("the code expired before it was approved; run the command again")]
    Expired,
    #[error("the login was denied: {0}")]
    Denied(ProviderError),
}

/// Requests a user code for `scope` at `device_endpoint`, prints it, and polls until the user has approved it.
pub async fn authorize_device(
    provider: &Provider,
    device_endpoint: &str,
    tls: &ClientTls,
    scope: &str,
) -> Result<Tokens, DeviceFlowError> {
    let parameters: &[_] = if scope.is_empty() { &[] } else { &[("scope", scope)] };
    let response = provider.post_form(device_endpoint, tls, parameters).await?;
    print_user_code(response.root())?;

    let device_code = require_string(response.root(), "device_code")?;
    let grant = [("grant_type", DEVICE_GRANT), ("device_code", &device_code)];
    let mut schedule = PollSchedule::from_response(response.root(), Instant::now());
    while let Some(delay) = schedule.get_next_delay(Instant::now()) {
        tokio::time::sleep(delay).await;
        match provider.request_tokens(tls, &grant).await {
            Ok(tokens) => return Ok(tokens),
            Err(error) => schedule.handle_error(error)?,
        }
    }
    Err(DeviceFlowError::Expired)
}

fn require_string(response: Node<'_>, key: &'static str) -> Result<String, DeviceFlowError> {
    Ok(response.get_str(key).ok_or(DeviceFlowError::MissingField(key))?.into_owned())
}

fn print_user_code(response: Node<'_>) -> Result<(), DeviceFlowError> {
    let verification_uri = match response.get_str("verification_uri_complete") {
        Some(uri) => parse_secure_url(&uri)?,
        None => parse_secure_url(&require_string(response, "verification_uri")?)?,
    };
    let user_code = require_string(response, "user_code")?;
    print_to_stderr(&format!("Open {verification_uri}"));
    print_to_stderr(&format!("Your code is {user_code}"));
    Ok(())
}

/// The timing of the token requests for one device code.
struct PollSchedule {
    interval: Duration,
    deadline: Instant,
}

impl PollSchedule {
    fn from_response(response: Node<'_>, now: Instant) -> Self {
        let interval = get_seconds(response, "interval").unwrap_or(DEFAULT_INTERVAL_SECONDS).max(1);
        let lifetime = get_seconds(response, "expires_in").unwrap_or(DEFAULT_CODE_LIFETIME_SECONDS);
        Self { interval: Duration::from_secs(interval.into()), deadline: now + Duration::from_secs(lifetime.into()) }
    }

    /// Returns the delay before the next request, or `None` if the code has expired.
    fn get_next_delay(&self, now: Instant) -> Option<Duration> {
        if now >= self.deadline {
            return None;
        }
        Some(self.interval.min(self.deadline - now))
    }

    /// Adjusts the interval after a failed token request, or returns an error if polling must stop.
    fn handle_error(&mut self, error: ProviderError) -> Result<(), DeviceFlowError> {
        match error.error_code() {
            Some("authorization_pending") => {}
            Some("slow_down") => self.interval = self.interval.saturating_add(SLOW_DOWN_INCREMENT),
            Some("expired_token") => return Err(DeviceFlowError::Expired),
            Some("access_denied" | "authorization_declined") => return Err(DeviceFlowError::Denied(error)),
            None if error.is_transient() => {
                print_to_stderr(&format!("Still waiting; {error}"));
                self.interval = self.interval.saturating_mul(2);
            }
            _ => return Err(error.into()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;
    use crate::oauth::OAuthError;
    use crate::protocol::json::Document;

    fn build_schedule(json: &'static str, now: Instant) -> PollSchedule {
        PollSchedule::from_response(Document::parse(json).unwrap().root(), now)
    }

    #[test]
    fn delay_is_the_interval_until_the_code_expires() {
        let start = Instant::now();
        for (json, elapsed_seconds, expected_seconds) in [
            ("{}", 0, Some(5)),
            ("{}", 598, Some(2)),
            ("{}", 600, None),
            (r#"{"interval":0}"#, 0, Some(1)),
            (r#"{"interval":"7","expires_in":900}"#, 600, Some(7)),
        ] {
            let delay = build_schedule(json, start).get_next_delay(start + Duration::from_secs(elapsed_seconds));
            assert_eq!(delay, expected_seconds.map(Duration::from_secs), "{json} after {elapsed_seconds} s");
        }
    }

    #[test]
    fn slow_down_and_outages_increase_the_interval() {
        let reject =
            |code: &str| OAuthError::Rejected { status: StatusCode::BAD_REQUEST, code: code.into(), description: None };
        let mut schedule = build_schedule(r#"{"interval":2}"#, Instant::now());
        for (error, expected_seconds) in [
            (reject("authorization_pending"), 2),
            (reject("slow_down"), 7),
            (OAuthError::Unavailable(StatusCode::BAD_GATEWAY), 14),
        ] {
            schedule.handle_error(error.into()).unwrap();
            assert_eq!(schedule.interval.as_secs(), expected_seconds);
        }
        assert!(schedule.handle_error(reject("invalid_client").into()).is_err());
    }
}
