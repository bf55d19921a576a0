use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::key::IdempotencyKey;
use super::*;
use crate::audit::writer::AuditLog;
use crate::audit::{Recorder, create_log_masker};
use crate::crypto::Secret;
use crate::own_secrets::OwnSecrets;
use crate::pipeline::Services;
use crate::store::Store;
use crate::telemetry::metrics::Metrics;
use crate::upstream::ReplyLimits;

fn create_services(directory: &TempDir) -> Arc<Services> {
    let secret = Secret::new(&[7; 32]).unwrap();
    let (audit, _) = AuditLog::open(Some(&directory.path().join("audit.jsonl")), &secret).unwrap();
    let masker = Arc::new(create_log_masker(&secret));
    let recorder = Arc::new(Recorder { audit, traces: None, metrics: Arc::new(Metrics::new(false)), masker });
    let store = Store::from_state_dir(directory.path().join("state"));
    let limits = ReplyLimits { response_bytes: 1 << 20, json_depth: 128 };
    Arc::new(Services::new(recorder, store, false, (&secret, &[]), limits, OwnSecrets::default()))
}

async fn acquire_key(
    services: &Arc<Services>,
    fingerprint: u8,
    is_continuation: bool,
) -> Result<IdempotencyStatus, RequestError> {
    let key = IdempotencyKey::new(services.clone(), &[b"key"], [fingerprint; 32]);
    key.acquire_lock(is_continuation, Duration::from_secs(60)).await
}

#[derive(Clone, Copy, Debug)]
enum FirstCall {
    NotSent,
    Released,
    Completed,
    RequiredInput,
    Abandoned,
}

#[tokio::test]
async fn a_repeat_runs_only_if_the_first_call_did_not_run_or_requires_its_next_round() {
    // Each case is how the first call ends, the repeat's fingerprint and `is_continuation`, and the expected status.
    let cases = [
        (FirstCall::NotSent, 1, false, "first"),
        (FirstCall::Released, 1, false, "first"),
        (FirstCall::Completed, 1, false, "repeat"),
        (FirstCall::Completed, 1, true, "repeat"),
        (FirstCall::Completed, 2, false, "idempotency_conflict"),
        (FirstCall::RequiredInput, 1, false, "repeat"),
        (FirstCall::RequiredInput, 1, true, "first"),
        (FirstCall::Abandoned, 1, false, "outcome_unknown"),
        (FirstCall::Abandoned, 1, true, "outcome_unknown"),
    ];
    for (first_call, fingerprint, is_continuation, expected) in cases {
        let directory = tempfile::tempdir().unwrap();
        let services = create_services(&directory);
        let Ok(IdempotencyStatus::First(guard)) = acquire_key(&services, 1, false).await else {
            panic!("a new key is not free");
        };
        let end_first_call = async {
            // The repeat starts first, and waits for the lock.
            tokio::time::sleep(Duration::from_millis(20)).await;
            let outcome = Outcome::Refused(ErrorType::Forbidden.to_error("stored"));
            match first_call {
                FirstCall::NotSent => drop(guard),
                FirstCall::Released => guard.into_lock().unwrap().release().await,
                FirstCall::Completed => guard.into_lock().unwrap().store_outcome(outcome, false).await.unwrap(),
                FirstCall::RequiredInput => guard.into_lock().unwrap().store_outcome(outcome, true).await.unwrap(),
                FirstCall::Abandoned => drop(guard.into_lock()),
            }
        };
        let status = match tokio::join!(acquire_key(&services, fingerprint, is_continuation), end_first_call).0 {
            Ok(IdempotencyStatus::First(_)) => "first",
            Ok(IdempotencyStatus::Repeat(_)) => "repeat",
            Err(error) => error.kind.name(),
        };
        assert_eq!(status, expected, "{first_call:?}, is_continuation: {is_continuation}");
    }
}
