//! Makes each change update plugins' state exactly once.
//!
//! A change is evaluated against the current state, and its writes are applied. The row's `ReplayRecord` stores the
//! values that were read. A re-evaluation, such as a refresh, receives the recorded cause and reads, and its writes are
//! discarded. It therefore reproduces the old output with the route's current transforms.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::context::StateReads;
use crate::record::Cause;
use crate::row_id::RowId;
use crate::storage::{Keyspace, Transaction, decode, encode};

#[derive(Default, Serialize, Deserialize)]
pub struct ReplayRecord {
    /// The sequence number of the row's last applied change, or 0.
    pub sequence: i64,
    pub cause: Cause,
    pub reads: StateReads,
    /// The cause of a change that is not yet applied, because its evaluation failed or its image was partial.
    pub pending_cause: Option<Cause>,
}

impl ReplayRecord {
    pub fn load(transaction: &Transaction, row: &RowId) -> Result<Option<Self>> {
        transaction.get(Keyspace::ReplayRecords, row.as_bytes())?.map(|stored| decode(&stored)).transpose()
    }

    /// Returns the first id that starts with `prefix` and has a record.
    pub fn find_first_id(transaction: &Transaction, prefix: &RowId) -> Result<Option<RowId>> {
        let first = transaction.scan(Keyspace::ReplayRecords, prefix.as_bytes()).next().transpose()?;
        Ok(first.map(|(key, _)| RowId::from_bytes(&key)))
    }

    /// Whether the row's last change has updated a state that was cleared at `reset_sequence`.
    pub fn precedes_state_reset(&self, reset_sequence: Option<i64>) -> bool {
        reset_sequence.is_some_and(|reset_sequence| (1..reset_sequence).contains(&self.sequence))
    }

    pub fn save(&self, transaction: &mut Transaction, row: &RowId) {
        transaction.put(Keyspace::ReplayRecords, row.as_bytes(), &encode(self));
    }

    pub fn remove(transaction: &mut Transaction, row: &RowId) {
        transaction.remove(Keyspace::ReplayRecords, row.as_bytes());
    }
}

/// Makes the row's next evaluation update the state, with `cause` or with an earlier pending one.
pub fn mark_change_pending(transaction: &mut Transaction, row: &RowId, cause: Cause) -> Result<()> {
    let mut record = ReplayRecord::load(transaction, row)?.unwrap_or_default();
    record.pending_cause.get_or_insert(cause);
    record.save(transaction, row);
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StateMode {
    /// The writes are applied, and the reads recorded.
    Apply,
    /// The writes are discarded.
    Replay,
    /// The row has updated the state under an unknown id. The writes are discarded, and the reads recorded. The row's
    /// output is treated as older than any change.
    Adopt,
}

/// The cause, state mode and recorded state reads of one evaluation of a row.
pub struct Invocation {
    pub cause: Cause,
    pub mode: StateMode,
    pub reads: StateReads,
    /// The sequence number of the applied change, or of the change that a replay repeats. 0 if there is none.
    pub sequence: i64,
    /// Whether the row has a `ReplayRecord`.
    pub has_record: bool,
    pub has_pending_change: bool,
}

impl Invocation {
    /// Builds the invocation for a row without a `ReplayRecord`.
    #[inline]
    pub fn new(cause: Cause, mode: StateMode) -> Self {
        Self {
            cause,
            mode,
            reads: StateReads::new(),
            sequence: 0,
            has_record: false,
            has_pending_change: false,
        }
    }

    /// Builds the invocation for the image that may update the state: a delete's before image, or else the after image.
    #[inline]
    pub fn for_change(record: Option<ReplayRecord>, cause: Cause) -> Self {
        let Some(record) = record else { return Self::new(cause, StateMode::Apply) };
        let has_pending_change = record.pending_cause.is_some();
        let make = |cause, mode| Self { has_record: true, has_pending_change, ..Self::new(cause, mode) };
        match (cause, record.pending_cause) {
            (Cause::Snapshot | Cause::Rerun, Some(pending))
            | (Cause::Update, Some(pending @ (Cause::Snapshot | Cause::Insert))) => {
                make(pending, StateMode::Apply)
            }
            (Cause::Snapshot | Cause::Rerun, None) => Self {
                reads: record.reads,
                sequence: record.sequence,
                ..make(record.cause, StateMode::Replay)
            },
            // The row was never added to the state, so it is not subtracted either.
            (Cause::Delete, Some(Cause::Snapshot | Cause::Insert)) => make(cause, StateMode::Replay),
            (Cause::Insert | Cause::Update | Cause::Delete, _) => make(cause, StateMode::Apply),
        }
    }

    /// Builds the invocation that reproduces the row's last output from a before image.
    #[inline]
    pub fn for_replay(record: Option<ReplayRecord>, cause: Cause) -> Self {
        let has_record = record.is_some();
        Self {
            reads: record.map(|record| record.reads).unwrap_or_default(),
            has_record,
            ..Self::new(cause, StateMode::Replay)
        }
    }

    /// Builds the invocation for a before image, which can update the state only if the change is a delete.
    pub fn for_before_image(record: Option<ReplayRecord>, cause: Cause) -> Self {
        if cause == Cause::Delete { Self::for_change(record, cause) } else { Self::for_replay(record, cause) }
    }

    /// Whether the evaluation has just updated the state.
    #[inline]
    pub fn has_updated_state(&self) -> bool {
        self.mode == StateMode::Apply && self.sequence != 0
    }
}
