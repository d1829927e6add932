//! Exponential backoff for failed schema changes, so that each inspection of a target does not retry them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rowmill_core::error::lock;
use rowmill_core::ids::TargetId;

const INITIAL_DELAY: Duration = Duration::from_secs(4);
const MAX_DELAY: Duration = Duration::from_secs(3600);

/// The failed schema changes, by target id and change description.
#[derive(Default)]
pub struct SchemaBackoff(Mutex<BTreeMap<(TargetId, String), FailedChange>>);

struct FailedChange {
    problem: String,
    failed_at: Instant,
    delay: Duration,
}

impl SchemaBackoff {
    /// Returns the error message of the last failure of `change`, or `None` once its delay has elapsed.
    pub fn get_problem(&self, target_id: TargetId, change: &str) -> Option<String> {
        let failures = lock(&self.0);
        let failure = failures.get(&(target_id, change.to_owned()))?;
        (failure.failed_at.elapsed() < failure.delay).then(|| failure.problem.clone())
    }

    pub fn record_failure(&self, target_id: TargetId, change: &str, problem: &str) {
        let mut failures = lock(&self.0);
        let key = (target_id, change.to_owned());
        let delay = failures.get(&key).map_or(INITIAL_DELAY, |last| MAX_DELAY.min(last.delay * 2));
        failures.insert(key, FailedChange { problem: problem.to_owned(), failed_at: Instant::now(), delay });
    }

    pub fn reset(&self, target_id: TargetId) {
        lock(&self.0).retain(|(id, _), _| *id != target_id);
    }
}
