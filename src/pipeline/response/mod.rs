//! The stages that a message from the upstream passes, one in each file. [`crate::pipeline`] lists them in order.

mod audit;
mod client_features;
mod edits;
mod execution_status;
mod filter_lists;
mod icons;
mod parse;
mod protocol_fields;
mod reauthorize;
mod redact_credentials;
mod repair_fields;
mod scan;
mod seal_ids;
mod server_messages;
mod validate;

pub use audit::FilteredResponse;
pub(super) use audit::{audit_response, record_upstream_error};
pub(super) use client_features::check_client_features;
pub(super) use filter_lists::filter_lists;
pub(super) use parse::{UpstreamResponse, is_final_result, is_response_to, parse_envelope, parse_message};
pub(super) use protocol_fields::prepare_protocol_fields;
pub(super) use reauthorize::reauthorize;
pub use redact_credentials::CREDENTIAL_REMOVED;
pub(super) use redact_credentials::{RedactedMessage, redact_credentials};
pub use scan::ScannedMessage;
pub(super) use scan::scan_response;
pub(super) use seal_ids::seal_ids;
pub(super) use server_messages::{ServerRequestAction, filter_notification, filter_server_request};
pub(super) use validate::{validate_masked_output, validate_output};
