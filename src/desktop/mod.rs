//! The commands that run on a user's machine: the device login, and the bridge for stdio-only MCP clients.

pub mod bridge;
mod discovery;
mod endpoint;
pub mod login;
mod login_store;
mod provider;
mod terminal;
mod token_source;

pub use endpoint::Endpoint;
pub use terminal::sanitize_for_terminal;
pub use token_source::read_token_file;
