//! Exponential backoff between the retries of a connection.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use rowmill_core::error::{ConnectionHealth, describe_error};

use crate::clock;

const INITIAL_DELAY: Duration = Duration::from_millis(50);
const MAX_DELAY: Duration = Duration::from_secs(5);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The total retry duration of a run with `--once`.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Backoff {
    health: ConnectionHealth,
    next_delay: Duration,
    failing_since: Option<Instant>,
    logged_at: Option<Instant>,
    has_timeout: bool,
}

impl Backoff {
    /// Creates a backoff. With `has_timeout`, retries end after `RETRY_TIMEOUT`.
    pub fn new(has_timeout: bool, health: &ConnectionHealth) -> Self {
        Self {
            health: health.clone(),
            next_delay: INITIAL_DELAY,
            failing_since: None,
            logged_at: None,
            has_timeout,
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.has_timeout, &self.health);
    }

    /// Records that `action` failed, and returns the delay before the retry. Returns `error` after `RETRY_TIMEOUT`.
    pub fn get_next_delay(&mut self, action: &str, error: Error) -> Result<Duration> {
        if self.has_timeout && self.failing_since.get_or_insert_with(Instant::now).elapsed() > RETRY_TIMEOUT {
            return Err(error.context(format!("{action} has failed for {RETRY_TIMEOUT:?}")));
        }
        if self.logged_at.is_none_or(|logged_at| logged_at.elapsed() > LOG_INTERVAL) {
            tracing::warn!("{action}: {}; trying again", describe_error(&error));
            self.logged_at = Some(Instant::now());
        }
        // The status gets only the outermost message, because its causes may quote a row.
        self.health.set_error(clock::get_time(), error.to_string());
        let delay = self.next_delay.mul_f32(rand::random_range(0.75..1.0));
        self.next_delay = MAX_DELAY.min(self.next_delay * 2);
        Ok(delay)
    }

    pub async fn wait(&mut self, action: &str, error: Error) -> Result<()> {
        tokio::time::sleep(self.get_next_delay(action, error)?).await;
        Ok(())
    }
}
