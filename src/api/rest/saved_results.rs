//! The results that `save_as` stores for later calls of the same user with the same `context_id`.

use std::sync::Arc;
use std::time::Duration;

use super::request::parse_required_string;
use crate::crypto::{StoreSecret, sha256};
use crate::pipeline::{RequestContext, Services};
use crate::protocol::json::{Document, Node};
use crate::store::Durability::Volatile;
use crate::store::Key;
use crate::types::{ErrorType, Malformed, Rate, RequestError};

const RESULT_TTL: Duration = Duration::from_secs(3600);
/// For each maximum size in bytes, the number of results that one user may save in `RESULT_TTL`.
const SIZE_CLASSES: [(usize, u32); 2] = [(8 * 1024, 2000), (256 * 1024, 100)];

pub struct SavedResults {
    services: Arc<Services>,
    server_name: Arc<str>,
    context_id: String,
    user_key: [u8; 32],
    save_as: Option<String>,
}

pub struct SavedResult {
    pub document: Document,
    pub is_masked: bool,
}

impl SavedResults {
    /// Returns `None` if the request has neither `context_id` nor `save_as`.
    pub fn from_request(
        context: &RequestContext,
        context_id: Option<Node<'_>>,
        save_as: Option<Node<'_>>,
    ) -> Result<Option<Self>, RequestError> {
        if context_id.is_none() && save_as.is_none() {
            return Ok(None);
        }
        Ok(Some(Self {
            services: context.server.services.clone(),
            server_name: context.server.name.clone(),
            context_id: parse_required_string(context_id, "context_id")?,
            user_key: context.caller.key,
            save_as: save_as.map(parse_result_name).transpose()?,
        }))
    }

    fn derive_key(&self, secret: &StoreSecret, name: &str) -> Key {
        let context_key = secret.hmac_key.compute_digest(&[
            b"context",
            &self.user_key,
            self.server_name.as_bytes(),
            self.context_id.as_bytes(),
        ]);
        secret.hmac_key.compute_digest(&[&context_key, name.as_bytes()])
    }

    fn has_previous_secret(&self) -> bool {
        self.services.store_secrets.iter().count() > 1
    }

    /// Saves one copy of `result` under each secret.
    pub async fn save_result(&self, result: &[u8], is_masked: bool) -> Result<(), RequestError> {
        let Some(name) = &self.save_as else { return Ok(()) };
        let Services { store, store_secrets, .. } = &*self.services;
        let size_class = SIZE_CLASSES.iter().find(|(bytes, _)| result.len() <= *bytes);
        let retry_after = match size_class {
            Some((bytes, calls)) => {
                let quota = store_secrets.derive_keys(&[b"saves", &self.user_key, &bytes.to_be_bytes()]);
                self.services
                    .run_store_operation(
                        store.admit_volatile_call(&quota, &[Rate { max_calls: *calls, window: RESULT_TTL }]),
                    )
                    .await?
            }
            None => Some(RESULT_TTL),
        };
        if retry_after.is_some() {
            // The previous result under `name` is overwritten, so that no later call uses it in place of this one.
            for secret in store_secrets.iter() {
                self.write_copy(&self.derive_key(secret, name), b"-", Duration::from_secs(1)).await?;
            }
            return Err(ErrorType::Overloaded
                .to_error("The result was not saved: it is over 256 KiB, or you have saved too many this hour."));
        }
        let plaintext = [result, &[u8::from(is_masked)]].concat();
        for secret in store_secrets.iter() {
            let key = self.derive_key(secret, name);
            self.write_copy(&key, &secret.sealer.seal(&[b"context", &key], &plaintext), RESULT_TTL).await?;
        }
        Ok(())
    }

    /// With several copies, each is stored with its checksum. A replica that has only one secret replaces its copy and
    /// not the checksum, so a mismatch identifies the latest copy.
    async fn write_copy(&self, key: &Key, value: &[u8], ttl: Duration) -> Result<(), RequestError> {
        let store = &self.services.store;
        self.services.run_store_operation(store.insert_volatile(key, value, ttl)).await?;
        if self.has_previous_secret() {
            self.services
                .run_store_operation(store.insert_volatile(&derive_checksum_key(key), &sha256(value), ttl))
                .await?;
        }
        Ok(())
    }

    async fn read_latest_copy(&self, name: &str) -> Result<Option<(Key, Vec<u8>)>, RequestError> {
        let store = &self.services.store;
        let mut first_copy = None;
        for secret in self.services.store_secrets.iter() {
            let key = self.derive_key(secret, name);
            let value = self.services.run_store_operation(store.get(&key, Volatile)).await?;
            let is_latest = !self.has_previous_secret() || {
                let checksum =
                    self.services.run_store_operation(store.get(&derive_checksum_key(&key), Volatile)).await?;
                checksum != value.as_deref().map(|value| sha256(value).to_vec())
            };
            let copy = value.map(|value| (key, value));
            if is_latest {
                return Ok(copy);
            }
            first_copy = first_copy.or(copy);
        }
        Ok(first_copy)
    }

    /// Returns `None` if nothing is saved under `name`, or if its last result could not be saved.
    pub async fn load_result(&self, name: &str) -> Result<Option<SavedResult>, RequestError> {
        let Some((key, sealed)) = self.read_latest_copy(name).await? else { return Ok(None) };
        let Some(mut plaintext) = self.services.sealer.open(&[b"context", &key], &sealed) else { return Ok(None) };
        let is_masked = plaintext.pop() != Some(0);
        let document = Document::parse_with_max_depth(plaintext.into(), self.services.json_depth)
            .map_err(|error| ErrorType::InternalError.to_error(format!("The saved result has {error}.")))?;
        Ok(Some(SavedResult { document, is_masked }))
    }
}

fn parse_result_name(save_as: Node<'_>) -> Result<String, RequestError> {
    let name = parse_required_string(Some(save_as), "save_as")?;
    if !name.chars().all(|character| character.is_alphanumeric() || matches!(character, '_' | '-')) {
        return Err(Malformed::Params
            .to_error("`save_as` may have only letters, digits, `_` and `-`.")
            .with_field("save_as"));
    }
    Ok(name)
}

fn derive_checksum_key(key: &Key) -> Key {
    sha256(&[b"checksum".as_slice(), key].concat())
}
