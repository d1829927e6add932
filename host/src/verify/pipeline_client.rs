//! Access to the real pipeline, which is either running in another process or stopped.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rowmill_core::status::{RefreshStep, RouteState, Status};

use crate::config::Pipeline;
use crate::monitor::{self, control};
use crate::pipeline;

pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The timeout after which a pipeline that makes no progress is considered stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct PipelineClient<'a> {
    pub config: &'a Pipeline,
    pub state_directory: &'a Path,
    /// Whether a stopped pipeline is run in this process until it has caught up.
    pub runs_if_stopped: bool,
}

/// The counters in a status that change when the pipeline makes progress.
#[derive(PartialEq)]
struct ProgressCounters {
    refreshed_row_count: u64,
    delivered_operation_count: u64,
    delivered_position: Option<(u64, u64)>,
}

impl ProgressCounters {
    fn from_status(status: &Status) -> Self {
        Self {
            refreshed_row_count: status.refreshes.iter().map(|refresh| refresh.rows).sum(),
            delivered_operation_count: status.sinks.iter().map(|sink| sink.delivered).sum(),
            delivered_position: status.source.delivered,
        }
    }
}

/// Whether a refresh is in a step that may change no counter, and nothing blocks that refresh.
fn has_uncounted_progress(status: &Status) -> bool {
    status
        .refreshes
        .iter()
        .any(|refresh| matches!(refresh.step, RefreshStep::Sorting | RefreshStep::Retracting))
        && status.sinks.iter().all(|sink| sink.last_error.is_none())
        && status.routes.iter().all(|route| route.state != RouteState::Paused)
}

impl PipelineClient<'_> {
    /// Returns the running pipeline's status, or else the last saved status.
    pub fn get_status(&self) -> Result<Status> {
        match control::fetch_status(self.state_directory)? {
            Some(status) => Ok(status),
            None => monitor::read_saved_status(self.state_directory),
        }
    }

    /// Waits until the pipeline has caught up with the source, and its refreshes are complete.
    pub fn wait_until_caught_up(&self) -> Result<bool> {
        self.wait_for_position((0, 0))
    }

    /// Waits until the refreshes are complete, and the sinks hold every change before `position`. Returns
    /// false if the pipeline is stopped and `runs_if_stopped` is false.
    pub fn wait_for_position(&self, position: (u64, u64)) -> Result<bool> {
        let mut has_been_idle = false;
        let mut last_counters = None;
        let mut last_progress_at = Instant::now();
        while let Some(status) = control::fetch_status(self.state_directory)? {
            has_been_idle |= status.source.caught_up
                && status.refreshes.iter().all(|refresh| refresh.step == RefreshStep::Held);
            if has_been_idle && status.source.delivered >= Some(position) {
                return Ok(true);
            }
            let counters = Some(ProgressCounters::from_status(&status));
            if counters != last_counters || has_uncounted_progress(&status) {
                last_progress_at = Instant::now();
            }
            last_counters = counters;
            ensure!(
                last_progress_at.elapsed() < STALL_TIMEOUT,
                "the running pipeline has made no progress for {STALL_TIMEOUT:?}: {}",
                status.problems.first().map_or("see its log", String::as_str)
            );
            std::thread::sleep(POLL_INTERVAL);
        }
        if self.runs_if_stopped {
            for incomplete_work in pipeline::run_pipeline(self.config, self.state_directory, true)? {
                tracing::warn!("{incomplete_work}");
            }
        }
        Ok(self.runs_if_stopped)
    }
}
