//! Delivers the outbox of a `jsonl` sink to a pipe or a terminal, on a thread that the process does not wait for at exit.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use rowmill_core::catalog::Target;
use rowmill_core::outbox::Operation;
use rowmill_core::sink::TargetInspection;
use tokio::sync::{mpsc, oneshot};

use super::{OperationFailure, Sink, SinkError, Urgency};
use crate::lease::FencingToken;

/// `PIPE_BUF`: a pipe accepts a write of up to this size atomically, so an exit leaves no partial line.
const ATOMIC_WRITE_BYTES: usize = 4096;
/// A batch that is not written within this duration logs a warning.
const BLOCKED_WARNING_DELAY: Duration = Duration::from_secs(10);

struct WriteRequest {
    lines: Vec<u8>,
    result_sender: oneshot::Sender<Result<()>>,
}

pub struct JsonlPipe {
    name: String,
    requests: mpsc::Sender<WriteRequest>,
}

impl JsonlPipe {
    /// Spawns the writer thread, which calls `open_output`. The first write reports its error.
    pub fn spawn(name: String, open_output: impl FnOnce() -> Result<File> + Send + 'static) -> Result<Self> {
        let (requests, mut receiver) = mpsc::channel::<WriteRequest>(1);
        std::thread::Builder::new().name("event-pipe".into()).spawn(move || {
            let output = open_output();
            while let Some(WriteRequest { lines, result_sender }) = receiver.blocking_recv() {
                match output {
                    Ok(ref file) => drop(result_sender.send(write_batch(file, &lines))),
                    Err(error) => return drop(result_sender.send(Err(error))),
                }
            }
        })?;
        Ok(Self { name, requests })
    }

    async fn write_lines(&self, lines: Vec<u8>) -> Result<()> {
        let (result_sender, mut result_receiver) = oneshot::channel();
        self.requests
            .send(WriteRequest { lines, result_sender })
            .await
            .ok()
            .context("the writer has stopped")?;
        if let Ok(result) = tokio::time::timeout(BLOCKED_WARNING_DELAY, &mut result_receiver).await {
            return result?;
        }
        tracing::warn!(output = self.name, "the reader is slow or absent; events are queued in the outbox");
        result_receiver.await?
    }
}

fn write_batch(mut file: &File, mut lines: &[u8]) -> Result<()> {
    while !lines.is_empty() {
        let (written_lines, remaining_lines) = lines.split_at(find_write_length(lines));
        file.write_all(written_lines)?;
        lines = remaining_lines;
    }
    if file.metadata()?.is_file() {
        file.sync_data()?;
    }
    Ok(())
}

/// Returns the length of the complete lines that fit in `ATOMIC_WRITE_BYTES`, or else of the first line.
fn find_write_length(lines: &[u8]) -> usize {
    let atomic_prefix = &lines[..lines.len().min(ATOMIC_WRITE_BYTES)];
    let newline = memchr::memrchr(b'\n', atomic_prefix).or_else(|| memchr::memchr(b'\n', lines));
    newline.map_or(lines.len(), |index| index + 1)
}

impl Sink for JsonlPipe {
    type Plan = ();
    const IS_ORDERED: bool = true;

    async fn check_connection(&self) -> Result<(), SinkError> {
        Ok(())
    }

    async fn prepare(&self, _: &Target, _: Urgency) -> Result<(TargetInspection, ()), SinkError> {
        Ok((TargetInspection::default(), ()))
    }

    async fn apply(
        &self,
        (): &(),
        operations: &[Operation<'_>],
        fencing_token: &FencingToken,
    ) -> Result<Vec<OperationFailure>, SinkError> {
        let _write_guard = fencing_token.check().map_err(SinkError::Retryable)?;
        let blocks: Vec<&[u8]> = operations.iter().filter_map(|operation| operation.body).collect();
        let result = self.write_lines(blocks.concat()).await;
        result.with_context(|| format!("cannot write to {}", self.name)).map_err(SinkError::Fatal)?;
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_ends_at_a_newline_and_is_atomic_unless_one_line_is_too_long() {
        let make_line = |length: usize| [vec![b'x'; length - 1], vec![b'\n']].concat();
        for (line_lengths, expected) in [([10, 20, 30], 60), ([2000, 2096, 1], 4096), ([5000, 10, 10], 5000)]
        {
            assert_eq!(find_write_length(&line_lengths.map(make_line).concat()), expected);
        }
    }
}
