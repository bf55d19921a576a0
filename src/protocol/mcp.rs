//! MCP's own names: revisions, methods and `_meta` keys.

use serde::{Deserialize, Serialize};

pub const STATELESS_VERSION: &str = "2026-07-28";
/// Newest first.
pub const STATEFUL_VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

pub const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
pub const META_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
pub const META_SERVER_INFO: &str = "io.modelcontextprotocol/serverInfo";
pub const META_RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
pub const META_SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
pub const META_IDEMPOTENCY_KEY: &str = "callward/idempotency-key";
pub const META_REFUSAL: &str = "callward/refusal";
/// On an `isError` result of a REST upstream: `{"code"}`, the error code that its spec declares.
pub const META_ERROR: &str = "callward/error";
/// On a result or tool of a REST upstream: the value is not an object, so it stands under the key `result`.
pub const META_WRAPPED: &str = "callward/wrapped";

pub const TOOLS_CHANGED: &str = "notifications/tools/list_changed";

/// callward's `clientInfo` and `serverInfo`.
pub const IMPLEMENTATION: &str = concat!(r#"{"name":"callward","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);

/// Revisions up to 2025-11-25 open with `initialize` and may keep a session; later ones do neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ProtocolMode {
    Stateful,
    Stateless,
}

/// A kind of request that a server can send to a client.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientFeature {
    Elicitation,
    Sampling,
    Roots,
}

impl ClientFeature {
    pub const ALL: [Self; 3] = [Self::Elicitation, Self::Sampling, Self::Roots];

    pub fn name(self) -> &'static str {
        match self {
            Self::Elicitation => "elicitation",
            Self::Sampling => "sampling",
            Self::Roots => "roots",
        }
    }

    /// The method of the server's request.
    pub fn method(self) -> &'static str {
        match self {
            Self::Elicitation => "elicitation/create",
            Self::Sampling => "sampling/createMessage",
            Self::Roots => "roots/list",
        }
    }

    /// The key that identifies a client's result for that request.
    pub fn result_key(self) -> &'static str {
        match self {
            Self::Elicitation => "action",
            Self::Sampling => "role",
            Self::Roots => "roots",
        }
    }
}

macro_rules! methods {
    ($($variant:ident $name:literal,)*) => {
        /// The methods that a client may send. Any other is refused.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Method {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Method {
            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

methods! {
    Initialize "initialize",
    Discover "server/discover",
    Ping "ping",
    SetLogLevel "logging/setLevel",
    ListTools "tools/list",
    CallTool "tools/call",
    ListResources "resources/list",
    ListTemplates "resources/templates/list",
    ReadResource "resources/read",
    Subscribe "resources/subscribe",
    Unsubscribe "resources/unsubscribe",
    ListPrompts "prompts/list",
    GetPrompt "prompts/get",
    Complete "completion/complete",
    Listen "subscriptions/listen",
    GetTask "tasks/get",
    TaskResult "tasks/result",
    ListTasks "tasks/list",
    CancelTask "tasks/cancel",
    UpdateTask "tasks/update",
    Initialized "notifications/initialized",
    Cancelled "notifications/cancelled",
    Progress "notifications/progress",
    RootsChanged "notifications/roots/list_changed",
    TaskStatus "notifications/tasks/status",
}

/// The keys of a list result.
#[derive(Clone, Copy)]
pub struct ListKeys {
    /// The key of the array in the result.
    pub list_key: &'static str,
    /// The key that identifies an entry of that array.
    pub name_key: &'static str,
}

impl Method {
    /// `None` if the result is not a list.
    pub fn list_keys(self) -> Option<ListKeys> {
        let (list_key, name_key) = match self {
            Self::ListTools => ("tools", "name"),
            Self::ListResources => ("resources", "uri"),
            Self::ListTemplates => ("resourceTemplates", "uriTemplate"),
            Self::ListPrompts => ("prompts", "name"),
            Self::ListTasks => ("tasks", "taskId"),
            _ => return None,
        };
        Some(ListKeys { list_key, name_key })
    }

    pub fn is_notification(self) -> bool {
        self.name().starts_with("notifications/")
    }

    /// Whether the method exists in `protocol_mode`.
    pub fn exists_in(self, protocol_mode: ProtocolMode) -> bool {
        match self {
            Self::Initialize
            | Self::Ping
            | Self::SetLogLevel
            | Self::Subscribe
            | Self::Unsubscribe
            | Self::TaskResult
            | Self::ListTasks => protocol_mode == ProtocolMode::Stateful,
            Self::Listen | Self::UpdateTask => protocol_mode == ProtocolMode::Stateless,
            _ => true,
        }
    }

    /// The parameter that `Mcp-Name` mirrors.
    pub fn name_parameter(self) -> Option<&'static str> {
        match self {
            Self::CallTool | Self::GetPrompt => Some("name"),
            Self::ReadResource => Some("uri"),
            _ => self.has_task_id().then_some("taskId"),
        }
    }

    pub fn has_task_id(self) -> bool {
        matches!(self, Self::GetTask | Self::TaskResult | Self::CancelTask | Self::UpdateTask)
    }

    /// Whether the result describes the server, as opposed to carrying data.
    pub fn is_descriptive(self) -> bool {
        matches!(
            self,
            Self::Initialize
                | Self::Discover
                | Self::ListTools
                | Self::ListResources
                | Self::ListTemplates
                | Self::ListPrompts
                | Self::ListTasks
        )
    }
}
