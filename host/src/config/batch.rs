//! A sink's `batch` settings.

use std::num::NonZeroUsize;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Diagnostics, SpannedString, text};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RawBatch {
    /// Maximum row count of one request.
    rows: Option<NonZeroUsize>,
    /// Maximum size of one request.
    #[schemars(extend("type" = ["string", "integer"]))]
    bytes: Option<SpannedString>,
    /// Minimum interval between requests that are not full.
    interval: Option<SpannedString>,
    /// Maximum number of concurrent requests.
    in_flight: Option<NonZeroUsize>,
}

#[derive(Clone, Copy)]
pub struct Batch {
    pub max_rows: usize,
    pub max_bytes: u64,
    /// The minimum interval between partial batches.
    pub interval: Duration,
    pub max_in_flight: usize,
}

impl Default for Batch {
    fn default() -> Self {
        Self { max_rows: 2000, max_bytes: 2 << 20, interval: Duration::from_millis(10), max_in_flight: 3 }
    }
}

impl Batch {
    pub fn validate(raw_batch: Option<&RawBatch>, diagnostics: &mut Diagnostics) -> Self {
        let default = Self::default();
        let Some(raw_batch) = raw_batch else { return default };
        let bytes = raw_batch.bytes.as_ref().and_then(|bytes| diagnostics.parse(bytes, text::parse_size));
        let interval = raw_batch
            .interval
            .as_ref()
            .and_then(|interval| diagnostics.parse(interval, text::parse_duration));
        Self {
            max_rows: raw_batch.rows.map_or(default.max_rows, NonZeroUsize::get),
            max_bytes: bytes.unwrap_or(default.max_bytes),
            interval: interval.unwrap_or(default.interval),
            max_in_flight: raw_batch.in_flight.map_or(default.max_in_flight, NonZeroUsize::get),
        }
    }
}
