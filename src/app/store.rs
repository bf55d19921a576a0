//! Opens the store, and checks that it can hold the durable state that the policies require.

use crate::config::{ServerConfig, StaticConfig};
use crate::policy::Idempotency;
use crate::store::{SettingsError, Store, StoreError, is_durable_rate};

#[derive(Debug, thiserror::Error)]
pub enum OpenStoreError {
    #[error(transparent)]
    Redis(#[from] SettingsError),
    #[error("cannot store {state}: {cause}. Give each process its own writable `state_dir`, or configure `redis`")]
    DurableState { state: String, cause: StoreError },
}

pub async fn open_store(config: &StaticConfig, servers: &[ServerConfig]) -> Result<Store, OpenStoreError> {
    let store = match &config.redis {
        Some(settings) => Store::from_redis_settings(settings)?,
        None => Store::from_state_dir(config.state_dir.clone()),
    };
    if let Some(state) = describe_durable_state(servers)
        && let Err(cause) = store.open_database().await
    {
        return Err(OpenStoreError::DurableState { state, cause });
    }
    Ok(store)
}

/// Describes the first state in the policies of `servers` that must survive a restart.
fn describe_durable_state(servers: &[ServerConfig]) -> Option<String> {
    for server in servers {
        for rule in server.rules.policy.rules() {
            if rule.idempotency != Idempotency::Optional {
                return Some("idempotency records".to_owned());
            }
            if let Some(rate) = rule.controls.rates.iter().find(|rate| is_durable_rate(rate)) {
                return Some(format!("the count for `rate_limit: {rate}` of server `{}`", server.rules.name));
            }
        }
    }
    None
}
