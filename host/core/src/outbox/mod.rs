//! The durable queues of pending sink operations.

mod coalesce;
mod merger;
mod operation;
mod segments;

pub use coalesce::coalesce_operations;
pub use merger::{OperationBatch, SegmentMerger};
pub use operation::{Address, Operation, OperationBuffer, Part};
pub use segments::{Outbox, OutboxId, Segment};
