//! Tool definitions, their compiled schemas, and the lock file that pins them. This module does no I/O.

mod coerce;
mod instance;
mod lock_file;
mod schema;
mod schema_compat;
mod schema_index;
mod tool;
mod violation;

use std::collections::HashMap;
use std::sync::Arc;

pub use lock_file::{LockChange, LockFile, LockFileError};
pub use schema::{Schema, SchemaError, SchemaOrigin};
pub use schema_compat::find_unknown_keyword;
pub use schema_index::KeyCheck;
pub use tool::{Tool, ToolDefinition, ToolError};
pub use violation::build_violation_error;

/// The tools of one upstream, by name.
pub type Catalog = HashMap<String, Arc<ToolDefinition>>;
