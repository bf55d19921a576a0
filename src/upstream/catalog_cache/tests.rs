use async_trait::async_trait;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::advance;

use super::*;
use crate::net::MemoryBudget;
use crate::protocol::mcp::{Method, STATELESS_VERSION};
use crate::types::Claims;
use crate::upstream::{LoadError, Payload, UpstreamAction, UpstreamRequest};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A stateless upstream with one tool, `pay`. It lists the maximum 10 to the user `junior`.
struct FakeUpstream {
    maximum: AtomicU64,
    list_count: AtomicU64,
}

fn build_definition(maximum: u64) -> Value {
    json!({"name": "pay", "inputSchema": {"maximum": maximum}})
}

#[async_trait]
impl Upstream for FakeUpstream {
    async fn send(&self, request: &UpstreamRequest) -> Result<UpstreamReply, RequestError> {
        let mut result = json!({"supportedVersions": [STATELESS_VERSION]});
        if let UpstreamAction::Post(Payload { method: Some(Method::ListTools), .. }) = &request.action {
            self.list_count.fetch_add(1, Relaxed);
            let is_junior = request.caller.as_ref().is_some_and(|caller| caller.claims.user == "junior");
            result = json!({"tools": [build_definition(if is_junior { 10 } else { self.maximum.load(Relaxed) })]});
        }
        Ok(UpstreamReply::from_json(
            StatusCode::OK,
            json!({"jsonrpc": "2.0", "id": 0, "result": result}).to_string().into(),
        ))
    }

    fn maintain(&self) -> Result<(), LoadError> {
        Ok(())
    }

    fn capabilities(&self) -> UpstreamCapabilities {
        UpstreamCapabilities { knows_user: true, ..UpstreamCapabilities::default() }
    }
}

fn create_cache() -> (Arc<CatalogCache>, Arc<FakeUpstream>) {
    let upstream = Arc::new(FakeUpstream { maximum: 100.into(), list_count: 0.into() });
    let client = Arc::new(McpClient::new(upstream.clone(), MemoryBudget::unlimited(), 128));
    (Arc::new(CatalogCache::new("bank".into(), upstream.clone(), client)), upstream)
}

fn create_caller(user: &str) -> Arc<Caller> {
    Arc::new(Caller::for_offline_evaluation(Claims::for_offline_evaluation(
        user,
        Vec::new(),
        Vec::new(),
        Document::parse("{}").unwrap(),
    )))
}

async fn get_maximum(cache: &Arc<CatalogCache>, user: &str) -> Value {
    let Ok(Lookup::Found(tool)) = cache.get_tool("pay", &create_caller(user), TIMEOUT).await else {
        panic!("the tool is missing for {user}");
    };
    tool.definition.root().to_value()["inputSchema"]["maximum"].clone()
}

#[tokio::test(start_paused = true)]
async fn only_a_user_whose_catalog_differs_is_read_again_after_the_snapshot_ttl() {
    let (cache, upstream) = create_cache();
    // Each step is the time that passes, and the total number of list requests after both users have called.
    for (elapsed, expected_count) in
        [(Duration::ZERO, 3), (Duration::from_secs(1), 3), (SNAPSHOT_TTL, 5), (MATCHING_USER_TTL, 8)]
    {
        advance(elapsed).await;
        assert_eq!([get_maximum(&cache, "clerk").await, get_maximum(&cache, "junior").await], [100, 10]);
        assert_eq!(upstream.list_count.load(Relaxed), expected_count);
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_applies_after_an_invalidation_or_the_snapshot_ttl() {
    let (cache, upstream) = create_cache();
    assert_eq!(get_maximum(&cache, "clerk").await, 100);
    upstream.maximum.store(50, Relaxed);
    assert_eq!(get_maximum(&cache, "clerk").await, 100);
    cache.invalidate();
    assert_eq!(get_maximum(&cache, "clerk").await, 50);
    upstream.maximum.store(20, Relaxed);
    advance(SNAPSHOT_TTL).await;
    assert_eq!(get_maximum(&cache, "clerk").await, 20);
}

#[tokio::test(start_paused = true)]
async fn concurrent_lookups_of_an_unknown_name_share_one_read() {
    let (cache, upstream) = create_cache();
    let caller = create_caller("clerk");
    get_maximum(&cache, "clerk").await;
    advance(Duration::from_millis(10)).await;
    let lookups = futures_util::future::join_all((0..20).map(|_| cache.get_tool("typo", &caller, TIMEOUT))).await;
    assert!(lookups.iter().all(|lookup| matches!(lookup, Ok(Lookup::Missing(_)))));
    assert_eq!(upstream.list_count.load(Relaxed), 4);
}

#[tokio::test(start_paused = true)]
async fn a_shown_schema_applies_to_its_user_until_the_tool_changes() {
    let (cache, upstream) = create_cache();
    get_maximum(&cache, "clerk").await;
    let shown = Document::parse(build_definition(5).to_string()).unwrap();
    cache.observe_definition("pay", shown.root(), &create_caller("clerk"));
    assert_eq!([get_maximum(&cache, "clerk").await, get_maximum(&cache, "other").await], [5, 100]);
    upstream.maximum.store(50, Relaxed);
    advance(SNAPSHOT_TTL).await;
    assert_eq!(get_maximum(&cache, "clerk").await, 50);
}
