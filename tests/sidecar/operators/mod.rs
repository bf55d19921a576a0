//! Tests for operators' interfaces: the commands, their input files, the manual, metrics and traces.

mod admin;
mod check;
mod demo;
mod doc_examples;
mod exposure;
mod file_encodings;
mod help;
mod helpers;
mod init;
mod jaeger;
mod offline;
mod partial_writes;
mod pinning;
mod reloading;
mod schemas;
