//! The lock file, which stores the tool definitions that the operator approved.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Catalog, SchemaOrigin, ToolDefinition};
use crate::protocol::json::{Document, JsonError, Node};

const FORMAT_VERSION: u64 = 1;

/// This member of a definition is not pinned: only one protocol revision has it, and a model never reads it.
const UNPINNED_MEMBER: &str = "execution";

type Definition = Map<String, Value>;

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LockFile {
    #[serde(rename = "v")]
    format_version: u64,
    tools: BTreeMap<String, Definition>,
}

/// Why a file is not a lock file that this release can read.
#[derive(Debug, thiserror::Error)]
pub enum LockFileError {
    #[error(transparent)]
    InvalidJson(#[from] JsonError),
    #[error("it has no format version `v`")]
    MissingVersion,
    #[error("its format version is {0}, and this release reads version {FORMAT_VERSION}")]
    UnsupportedVersion(Value),
    #[error(transparent)]
    InvalidStructure(#[from] serde_json::Error),
}

/// One difference between the pinned and the live definition of a tool.
#[derive(Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum LockChange<'a> {
    Added { tool: &'a str, live: &'a Definition },
    Removed { tool: &'a str },
    Changed { tool: &'a str, member: &'a str, pinned: Option<&'a Value>, live: Option<&'a Value> },
}

impl LockFile {
    /// Pins every tool in `catalog`.
    pub fn from_catalog(catalog: &Catalog) -> Self {
        let tools = catalog.iter().map(|(name, tool)| (name.clone(), get_pinned_members(tool.definition.root())));
        Self { format_version: FORMAT_VERSION, tools: tools.collect() }
    }

    pub fn parse(contents: &str) -> Result<Self, LockFileError> {
        let document = Document::parse(contents.to_owned())?;
        let version = document.root().get("v").ok_or(LockFileError::MissingVersion)?.to_value();
        if version != FORMAT_VERSION {
            return Err(LockFileError::UnsupportedVersion(version));
        }
        Ok(serde_json::from_value(document.root().to_value())?)
    }

    /// Returns the contents of the lock file.
    #[expect(clippy::expect_used, reason = "serializing to memory fails only for a map whose keys are not strings")]
    pub fn to_file_contents(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    pub fn tool_names(&self) -> impl Iterator<Item = &str> {
        self.tools.keys().map(String::as_str)
    }

    /// Returns the pinned tools, for checks that run without the upstream.
    pub fn to_catalog(&self, author: SchemaOrigin) -> Catalog {
        let mut catalog = Catalog::new();
        for (name, definition) in &self.tools {
            // A definition from a parsed lock file parses again. If one did not, its tool would be reported as unknown.
            if let Ok(document) = Document::parse(Value::Object(definition.clone()).to_string())
                && let Some(tool) = ToolDefinition::new(document.root(), author)
            {
                catalog.insert(name.clone(), tool.into());
            }
        }
        catalog
    }

    /// Returns whether `definition` equals the pinned definition of the tool `name`.
    pub fn matches_exactly(&self, name: &str, definition: Node<'_>) -> bool {
        self.tools.get(name) == Some(&get_pinned_members(definition))
    }

    /// Returns whether every member of `definition` equals its pinned value for the tool `name`. Members may be absent,
    /// because upstreams omit some for clients of older revisions.
    pub fn matches_subset(&self, name: &str, definition: Node<'_>) -> bool {
        let Some(pinned) = self.tools.get(name) else { return false };
        get_pinned_members(definition).iter().all(|(member, value)| pinned.get(member) == Some(value))
    }

    /// Lists the differences from `self` to `live`, sorted by tool and then by member.
    pub fn list_changes<'a>(&'a self, live: &'a Self) -> Vec<LockChange<'a>> {
        let mut changes = Vec::new();
        for tool in self.tool_names().chain(live.tool_names()).collect::<BTreeSet<_>>() {
            match (self.tools.get(tool), live.tools.get(tool)) {
                (Some(pinned), Some(live)) => {
                    for member in pinned.keys().chain(live.keys()).collect::<BTreeSet<_>>() {
                        let (pinned, live) = (pinned.get(member), live.get(member));
                        if pinned != live {
                            changes.push(LockChange::Changed { tool, member, pinned, live });
                        }
                    }
                }
                (None, Some(live)) => changes.push(LockChange::Added { tool, live }),
                (_, None) => changes.push(LockChange::Removed { tool }),
            }
        }
        changes
    }
}

/// Returns the members of `definition`, except [`UNPINNED_MEMBER`] and those that are `null`.
fn get_pinned_members(definition: Node<'_>) -> Definition {
    let members = definition.members().map(|(key, value)| (key.to_text().into_owned(), value.to_value()));
    members.filter(|(key, value)| key != UNPINNED_MEMBER && !value.is_null()).collect()
}
