//! Executes commits on a separate thread, so that the engine continues while the disk syncs.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Instant;

use anyhow::Result;
use rowmill_core::commit::Commit;
use tokio::sync::mpsc;

use super::inbox::Message;
use crate::monitor::LatencyHistogram;

/// Spawns a thread that sends a `Message::Committed` for each commit. It exits when the returned sender is dropped.
pub fn spawn_committer(
    inbox: mpsc::Sender<Message>,
    latencies: LatencyHistogram,
) -> Result<SyncSender<Commit>> {
    let (sender, receiver) = sync_channel::<Commit>(1);
    std::thread::Builder::new().name("committer".into()).spawn(move || {
        for commit in receiver {
            let started_at = Instant::now();
            let result = commit.execute();
            latencies.observe(started_at.elapsed());
            let _ = inbox.blocking_send(Message::Committed(result));
        }
    })?;
    Ok(sender)
}
