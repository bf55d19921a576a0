//! Worker threads, each with its own single-threaded runtime.

use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;

/// The scanner and the schema validation recurse once for each nesting level of a message.
const STACK_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Workers {
    runtimes: Vec<Handle>,
    /// Each thread holds a receiver until it has dropped its tasks.
    stop_signal: watch::Sender<()>,
}

impl Workers {
    pub fn start(count: usize) -> std::io::Result<Self> {
        let stop_signal = watch::Sender::new(());
        let mut runtimes = Vec::new();
        for _ in 0..count {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            runtimes.push(runtime.handle().clone());
            let mut stop_receiver = stop_signal.subscribe();
            std::thread::Builder::new().name("worker".into()).stack_size(STACK_BYTES).spawn(move || {
                let _ = runtime.block_on(stop_receiver.changed());
                runtime.shutdown_background();
            })?;
        }
        Ok(Self { runtimes, stop_signal })
    }

    /// Drops all running tasks, which closes each connection and writes the audit record of each request.
    pub async fn stop(&self) {
        self.stop_signal.send_replace(());
        self.stop_signal.closed().await;
    }

    pub(super) fn cycle(&self) -> impl Iterator<Item = &Handle> {
        self.runtimes.iter().cycle()
    }
}
