//! The engine's clock, and time-based sequence numbers.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use rowmill_core::time::Timestamp;

static PROCESS_START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The greatest difference between the system time and the time since `PROCESS_START`, in microseconds.
static MAX_CLOCK_OFFSET: AtomicI64 = AtomicI64::new(i64::MIN);
static LAST_SEQUENCE: AtomicI64 = AtomicI64::new(0);

/// Returns the system time, made monotonic: it keeps advancing if the clock is set back, so timers still fire.
pub fn get_time() -> Timestamp {
    let system_micros = jiff::Timestamp::now().as_microsecond();
    let elapsed_micros = i64::try_from(PROCESS_START.elapsed().as_micros()).unwrap_or(i64::MAX);
    let offset = system_micros - elapsed_micros;
    let max_offset = MAX_CLOCK_OFFSET.fetch_max(offset, Ordering::Relaxed).max(offset);
    Timestamp::from_unix_micros(elapsed_micros + max_offset)
}

/// Returns the time in microseconds, or the previous result plus 1 if that is greater. The numbers therefore
/// increase across restarts without any stored state.
pub fn next_sequence() -> i64 {
    advance_sequence_past(jiff::Timestamp::now().as_microsecond());
    LAST_SEQUENCE.fetch_add(1, Ordering::Relaxed) + 1
}

/// Makes every later result of `next_sequence` greater than `number`.
pub fn advance_sequence_past(number: i64) {
    LAST_SEQUENCE.fetch_max(number, Ordering::Relaxed);
}
