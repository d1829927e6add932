//! The interface between the engine and the sinks.
//!
//! Before a commit, an `Encoder` converts records into operations, or a `ChangelogWriter` converts them into events.
//! After the commit, delivery takes the operations from a `DeliveryQueue` and reports `SinkEvent`s.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::catalog::Target;
use crate::error::ConnectionHealth;
use crate::ids::TargetId;
use crate::outbox::{OperationBatch, OperationBuffer, Outbox, Segment};
use crate::record::schema::TargetSchema;
use crate::record::{Record, SourceInfo, TableName};
use crate::sample::{Sample, SampleChanges};

/// Encodes records for a sink with indexes or tables. No method may block.
pub trait Encoder: Send + Sync {
    /// Returns the sink's canonical form of the target `name`. Fails if the name is invalid for the sink.
    fn normalize_target_name(&self, name: &str) -> Result<String>;

    /// Starts the request that `choose_key` would make for `target`.
    fn prefetch_key(&self, _target: &str) {}

    /// Returns the key columns of a new target, or `None` until the sink has responded.
    fn choose_key(&self, _target: &str, _record: &Record) -> Result<Option<Vec<String>>> {
        Ok(Some(Vec::new()))
    }

    /// Whether `choose_key` would still return `None` for `target`.
    fn is_key_pending(&self, _target: &str) -> bool {
        false
    }

    /// Returns the fields that form the record's own key, if the sink identifies rows by columns.
    fn get_record_key_fields(&self, _record: &Record) -> Option<Vec<String>> {
        None
    }

    /// Whether the encoded `key` is unique to the record's own key.
    fn is_key_unambiguous(&self, target: &Target, record: &Record, key: &[u8]) -> bool;

    /// Widens `schema` to fit `record`, and returns whether the schema changed. `key` is the target's key.
    fn learn_schema(&self, schema: &mut TargetSchema, key: &[String], record: &Record) -> Result<bool>;

    /// Appends the key of the record's address, and its routing if it has one.
    fn write_address(
        &self,
        target: &Target,
        record: &Record,
        key: &mut Vec<u8>,
        routing: &mut Vec<u8>,
    ) -> Result<()>;

    /// Appends the record's body to `output`. The schema of `target` has all of the record's fields.
    fn write_body(&self, target: &Target, record: &Record, output: &mut Vec<u8>) -> Result<()>;
}

/// The type of a changelog event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventKind {
    Read,
    Create,
    Update,
    Delete,
    Truncate,
}

/// The metadata that is common to the events of one table in one transaction.
pub struct EventHeader<'a> {
    pub table: &'a TableName,
    /// The topic of the records that name no target.
    pub default_topic: &'a str,
    pub source_info: &'a SourceInfo,
    pub is_snapshot: bool,
}

/// Makes the events that were written outside the outbox durable.
pub type SyncTask = Box<dyn FnOnce() -> Result<()> + Send>;

/// Encodes events for a sink that is a stream. It appends them to `operations`, or writes them itself.
pub trait ChangelogWriter {
    /// Sets the header for the following calls of `write_event`.
    fn set_header(&mut self, header: &EventHeader<'_>);

    fn write_event(
        &mut self,
        kind: EventKind,
        before: Option<&Record>,
        after: Option<&Record>,
        operations: &mut OperationBuffer,
    );

    /// Appends what identifies the row of `record` to a consumer, under the current header.
    fn write_identity(&self, record: &Record, output: &mut Vec<u8>);

    fn has_buffered_events(&self) -> bool;

    fn flush(&mut self, operations: &mut OperationBuffer);

    /// The task that must succeed before the next commit, if any event was written outside the outbox.
    fn take_sync_task(&mut self) -> Option<SyncTask>;
}

/// A sink's main queue, or the side queue of one isolated target.
pub struct DeliveryQueue {
    pub outbox: Arc<Outbox>,
    pub health: ConnectionHealth,
    pub isolated_target: Option<TargetId>,
}

/// New samples for delivery to adopt. The engine adds one only while the sink has no pending operations.
pub type ReplenishedSamples = Arc<Mutex<BTreeMap<TargetId, Sample>>>;

/// The properties of a target that the sink reports after preparing it.
#[derive(Default)]
pub struct TargetInspection {
    /// A value that changes when the index or table is re-created.
    pub identity: String,
    /// See `Target::location`.
    pub location: Option<String>,
    /// The identity before the sink altered the target, if it did. Empty if the sink created the table.
    pub previous_identity: Option<String>,
    pub has_contents: bool,
    /// Whether rowmill created the table.
    pub is_created: Option<bool>,
    /// Whether the sink has changed a field's type or the key, so that it may now accept rejected rows.
    pub is_altered: bool,
    /// The reason that a field's type does not match its values.
    pub schema_problem: Option<String>,
    pub ended_rebuild: Option<EndedRebuild>,
    /// The token of the last run of this state directory, or of a copy of it, that wrote to the target.
    pub run_token: Option<u64>,
}

/// A rebuild whose index has replaced the target, or has been deleted.
pub struct EndedRebuild {
    pub index: String,
    pub error: Option<String>,
}

/// A document or row that a target holds.
pub struct ListedAddress {
    pub key: Vec<u8>,
    pub routing: Option<Vec<u8>>,
    pub authorship: Authorship,
}

/// The writer of a listed document. A lost run is a run that the state has no record of.
#[derive(Clone, Copy, PartialEq)]
pub enum Authorship {
    LostRun,
    Other,
    Unknown,
}

pub enum SinkEvent {
    Prepared {
        /// The target as it was when the sink prepared it.
        target: Arc<Target>,
        inspection: TargetInspection,
        /// Whether rows were lost when another client re-created or altered the target.
        has_lost_rows: bool,
    },
    /// Over half of the rows that the target should hold are missing.
    LostRows {
        target: TargetId,
    },
    /// The table was dropped or its key changed, so the target's addresses are obsolete.
    StaleTarget {
        target: TargetId,
    },
    /// A page of the target's contents. The pages precede the barrier that `Restore::listing_token` names.
    Listed {
        target: TargetId,
        addresses: Vec<ListedAddress>,
    },
    /// All operations before the barrier with `token` are delivered.
    BarrierPassed {
        target: TargetId,
        token: u64,
    },
    /// Encoded operations that the sink will never accept, each with the reason.
    Rejected(Vec<(Vec<u8>, String)>),
    /// Operations that move to the side queue of an isolated target, when their segments are reported as delivered.
    Diverted {
        queue: Arc<DeliveryQueue>,
        batch: OperationBatch,
    },
    Delivered {
        queue: Arc<DeliveryQueue>,
        segments: Vec<Segment>,
        sample_changes: SampleChanges,
    },
    /// Retries have timed out in a run with `--once`, and delivery of the queue has stopped.
    Abandoned {
        queue: Arc<DeliveryQueue>,
        reason: String,
    },
}
