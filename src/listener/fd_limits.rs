//! Divides the process's file descriptors, so that clients cannot use those that upstreams and files need.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_DESCRIPTORS: u64 = 1 << 20;

pub struct FdLimits {
    pub max_connections: usize,
    /// Above this many pending handshakes the oldest is aborted, so that idle sockets cannot block other clients.
    pub max_handshakes: usize,
    /// The maximum number of queued connections, and also of permits granted ahead of a pending eviction.
    pub max_overflow: usize,
}

impl FdLimits {
    /// Raises the descriptor limit of the process, and caps `configured_connections` at half of it.
    pub fn from_process_limit(configured_connections: usize) -> Self {
        let descriptors = raise_descriptor_limit();
        let connections = (descriptors / 2).min(configured_connections).max(1);
        if connections < configured_connections {
            tracing::warn!(descriptors, connections, "too few file descriptors for the connections limit");
        }
        Self {
            max_connections: connections,
            max_handshakes: (descriptors / 4).clamp(1, 4096),
            max_overflow: (descriptors / 32).clamp(1, 1024),
        }
    }
}

/// Raises the soft limit, which is usually 1,024, to the hard limit. Returns the limit that is then in effect.
fn raise_descriptor_limit() -> usize {
    // `None` means unlimited.
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.unwrap_or(MAX_DESCRIPTORS);
    let target = maximum.unwrap_or(MAX_DESCRIPTORS).min(MAX_DESCRIPTORS);
    if current < target && setrlimit(Resource::Nofile, Rlimit { current: Some(target), maximum }).is_ok() {
        return target as usize;
    }
    current as usize
}
