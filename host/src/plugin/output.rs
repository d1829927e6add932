//! Forwards a plugin's log messages, standard output and standard error to rowmill's log, with a rate limit.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rowmill_core::error::lock;
use tokio::io::AsyncWrite;
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamResult};

use super::bindings::wit::Level;

const MAX_LINES_PER_SECOND: u32 = 50;
const MAX_LINE_BYTES: usize = 2000;
/// The number and the maximum age of the lines that are included in a trap's error message.
const MAX_RECENT_LINES: usize = 12;
const MAX_RECENT_LINE_AGE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct PluginLog(Arc<Mutex<OutputState>>);

struct OutputState {
    plugin: String,
    /// Output since the last line break.
    partial_line: Vec<u8>,
    /// The time and text of each recent line, oldest first.
    recent_lines: Vec<(Instant, String)>,
    /// The start of the current one-second rate limit window.
    window_started_at: Instant,
    window_line_count: u32,
}

impl PluginLog {
    pub fn new(plugin: String) -> Self {
        let state = OutputState {
            plugin,
            partial_line: Vec::new(),
            recent_lines: Vec::new(),
            window_started_at: Instant::now(),
            window_line_count: 0,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    fn lock_state(&self) -> MutexGuard<'_, OutputState> {
        lock(&self.0)
    }

    pub fn log(&self, level: Level, message: &str) {
        self.lock_state().log(level, message);
    }

    /// Takes the lines that the plugin wrote just before a trap. These include a panic's message.
    pub fn take_recent_output(&self) -> String {
        let mut state = self.lock_state();
        state.flush_line();
        let recent =
            state.recent_lines.drain(..).filter(|(logged_at, _)| logged_at.elapsed() < MAX_RECENT_LINE_AGE);
        recent.map(|(_, line)| line).collect::<Vec<String>>().join("\n")
    }

    fn write_bytes(&self, bytes: &[u8]) {
        let mut state = self.lock_state();
        for segment in bytes.split_inclusive(|&byte| byte == b'\n') {
            let remaining_capacity = MAX_LINE_BYTES - state.partial_line.len();
            state.partial_line.extend(segment.iter().take(remaining_capacity));
            if segment.ends_with(b"\n") {
                state.flush_line();
            }
        }
    }
}

impl OutputState {
    fn flush_line(&mut self) {
        let line = std::mem::take(&mut self.partial_line);
        if !line.is_empty() {
            self.log(Level::Info, String::from_utf8_lossy(&line).trim_end());
        }
    }

    fn log(&mut self, level: Level, message: &str) {
        // A line break would let row data forge a log line.
        let message = message[..message.floor_char_boundary(MAX_LINE_BYTES)].replace(char::is_control, " ");
        if self.window_started_at.elapsed() >= Duration::from_secs(1) {
            self.window_started_at = Instant::now();
            self.window_line_count = 0;
        }
        self.window_line_count = self.window_line_count.saturating_add(1);
        let plugin = &self.plugin;
        match level {
            _ if self.window_line_count == MAX_LINES_PER_SECOND + 1 => {
                tracing::warn!(
                    %plugin,
                    limit = MAX_LINES_PER_SECOND,
                    "plugin exceeds the limit of log lines per second; the rest are dropped"
                );
            }
            _ if self.window_line_count > MAX_LINES_PER_SECOND => {}
            Level::Debug => tracing::debug!("{plugin}: {message}"),
            Level::Info => tracing::info!("{plugin}: {message}"),
            Level::Warning => tracing::warn!("{plugin}: {message}"),
            Level::Error => tracing::error!("{plugin}: {message}"),
        }
        if self.recent_lines.len() == MAX_RECENT_LINES {
            self.recent_lines.remove(0);
        }
        self.recent_lines.push((Instant::now(), message));
    }
}

impl IsTerminal for PluginLog {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for PluginLog {
    fn async_stream(&self) -> Box<dyn AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }

    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for PluginLog {
    async fn ready(&mut self) {}
}

impl OutputStream for PluginLog {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.write_bytes(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}

impl AsyncWrite for PluginLog {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<std::io::Result<usize>> {
        self.write_bytes(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
