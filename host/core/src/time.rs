//! Time as a value. The core never reads a clock: the driver passes the time to each step.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds since 1970. The timestamps of one process never decrease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(i64);

impl Timestamp {
    pub const fn from_unix_micros(micros: i64) -> Self {
        Self(micros)
    }

    pub fn from_unix_millis(millis: i64) -> Self {
        Self(millis.saturating_mul(1000))
    }

    pub fn to_unix_micros(self) -> i64 {
        self.0
    }

    pub fn to_unix_millis(self) -> i64 {
        self.0 / 1000
    }

    pub fn to_unix_seconds(self) -> i64 {
        self.0 / 1_000_000
    }

    /// Returns the time since `earlier`, or zero if `earlier` is later than `self`.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_micros(u64::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)))
    }
}
