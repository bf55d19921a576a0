//! The outcome and the phases of a request, as the audit log, traces and metrics name them.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    Masked,
    Blocked,
    Failed,
}

impl Decision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Masked => "masked",
            Self::Blocked => "blocked",
            Self::Failed => "failed",
        }
    }
}

/// The phases of a request that each get a span.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Checks,
    Store,
    Upstream,
    Scan,
}
