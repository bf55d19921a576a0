//! `callward login` and `callward connect`.

mod bridge;
mod end_to_end;
mod helpers;
mod login;
mod peers;
mod process;
mod scripted_server;
