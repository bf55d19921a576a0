//! Output and log settings of a policy, through the running sidecar.

mod logs;
mod output_settings;
