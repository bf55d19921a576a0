//! The responses, the records and the recovery when a dependency fails or a client overloads callward.

mod audit_disk;
mod audit_file;
mod audit_log;
mod connections;
mod floods;
mod helpers;
mod memory;
mod services;
mod shutdown;
mod slow_clients;
mod store;
mod upstream;
