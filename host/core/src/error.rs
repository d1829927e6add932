//! Error types, and helpers for error messages.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Error;

use crate::time::Timestamp;

/// A fault of the state directory. It stops the pipeline, and never parks a row.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("the state directory is damaged; restore it from a backup, or start with a new one")]
    Corrupt,
    #[error("cannot write to the state directory; if its disk is full, free some space and start again")]
    DiskFull,
    #[error("this user cannot write to the state directory; change its owner, or give another --state")]
    PermissionDenied,
    #[error("cannot access the state directory; check its disk and the limit on open files, and start again")]
    Io,
}

/// The reason that the evaluation of a row ended without an outcome.
pub enum Interruption {
    /// The row needs a response from a server. Nothing has changed, and the row must be evaluated again.
    Deferred,
    /// The pipeline must stop.
    Fatal(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub type Interruptible<T = ()> = Result<T, Interruption>;

/// Returns false if `outcome` is deferred, and propagates a fatal error.
#[inline]
pub fn is_completed(outcome: Interruptible) -> anyhow::Result<bool> {
    match outcome {
        Ok(()) => Ok(true),
        Err(Interruption::Deferred) => Ok(false),
        Err(Interruption::Fatal(error)) => Err(error),
    }
}

/// Locks `mutex`, ignoring poisoning: a panic ends the process, so no thread reads a partly updated value.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The last error of a failing connection, with the time of its first error. Clones share the value.
#[derive(Clone, Default)]
pub struct ConnectionHealth(Arc<Mutex<Option<(Timestamp, String)>>>);

impl ConnectionHealth {
    pub fn set_error(&self, now: Timestamp, message: String) {
        let mut error = lock(&self.0);
        let failing_since = error.as_ref().map_or(now, |(since, _)| *since);
        *error = Some((failing_since, message));
    }

    pub fn clear(&self) {
        *lock(&self.0) = None;
    }

    pub fn get_error(&self) -> Option<(Timestamp, String)> {
        lock(&self.0).clone()
    }

    pub fn get_message(&self) -> Option<String> {
        self.get_error().map(|(_, message)| message)
    }

    pub fn is_failing(&self) -> bool {
        lock(&self.0).is_some()
    }
}

/// Formats `error` and its causes on one line, omitting the causes that an outer message repeats.
pub fn describe_error(error: &Error) -> String {
    let mut line = String::new();
    for cause in error.chain().map(ToString::to_string) {
        if !line.contains(&cause) {
            line = if line.is_empty() { cause } else { format!("{line}: {cause}") };
        }
    }
    line
}

/// Builds an error message suffix that suggests the entry of `known` closest to `name`, or else lists `known`.
pub fn suggest_alternatives<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let get_distance = |other: &str| strsim::damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase());
    match known.iter().min_by_key(|other| get_distance(other)) {
        Some(closest) if get_distance(closest) <= 2 => format!("; did you mean `{closest}`?"),
        Some(_) if known.len() <= 30 => format!("; valid names: {}", known.join(", ")),
        _ => String::new(),
    }
}

/// Converts an interruption for callers without remote state, whose evaluations are never deferred.
impl From<Interruption> for Error {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Deferred => anyhow::anyhow!("the evaluation needs a response from a server"),
            Interruption::Fatal(error) => error,
        }
    }
}
