//! Merges segments into batches, in which each document appears once.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::coalesce::coalesce_operations;
use super::operation::{DocumentKey, Operation};
use super::segments::{Outbox, Segment};
use crate::buffer::MAX_RETAINED_BYTES;
use crate::error::StorageError;
use crate::ids::TargetId;
use crate::storage::{StoredBytes, decode_all, encode_into};

/// The operations on one document are coalesced whenever they have grown to this size.
const MIN_COALESCING_BYTES: usize = 1 << 20;

/// One pass over a set of segments. No two of its batches share a document, so they can be sent concurrently.
pub struct SegmentMerger {
    outbox: Arc<Outbox>,
    /// Whether a batch may end inside a document, without coalescing. The batches must then be applied in order.
    pub splits_documents: bool,
    cursors: BinaryHeap<Reverse<SegmentCursor>>,
    last_batch_bytes: usize,
}

/// Operations on one target. The operations on one document are adjacent, in the order in which they apply.
pub struct OperationBatch {
    pub target: TargetId,
    encoded: Vec<u8>,
}

impl OperationBatch {
    pub fn new(target: TargetId) -> Self {
        Self { target, encoded: Vec::new() }
    }

    pub fn decode_operations(&self) -> Result<Vec<Operation<'_>>> {
        decode_all(&self.encoded)
    }

    /// Returns the token of the batch's barrier, if any. A barrier sorts before the other operations of its target.
    pub fn get_barrier_token(&self) -> Result<Option<u64>> {
        let (first, _): (Operation<'_>, _) = postcard::take_from_bytes(&self.encoded)?;
        Ok(first.get_barrier_token())
    }

    pub fn extend(&mut self, operations: &[Operation<'_>]) {
        for operation in operations {
            encode_into(operation, &mut self.encoded);
        }
    }
}

/// Points at one operation of one segment.
struct SegmentCursor {
    segment: Segment,
    /// The segment's position in the merge. For one document, older segments come first.
    segment_index: usize,
    next_page_index: u32,
    page: StoredBytes,
    /// The byte ranges of the operation and of its document key in `page`.
    operation_range: Range<usize>,
    key_range: Range<usize>,
    target: TargetId,
}

impl SegmentCursor {
    fn get_document(&self) -> DocumentKey<'_> {
        DocumentKey::new(self.target, &self.page[self.key_range.clone()])
    }

    /// Moves to the next operation. Returns false at the end of the segment.
    fn advance(&mut self, outbox: &Outbox) -> Result<bool> {
        if self.operation_range.end == self.page.len() {
            if self.next_page_index == self.segment.page_count {
                return Ok(false);
            }
            self.page = outbox.read_page(&self.segment, self.next_page_index)?;
            self.next_page_index += 1;
            self.operation_range = 0..0;
        }
        let (byte_count, after_prefix): (usize, _) =
            postcard::take_from_bytes(&self.page[self.operation_range.end..])?;
        let mut operation_start = self.page.len() - after_prefix.len();
        if after_prefix.is_empty() {
            self.page = outbox.read_overflow_pages(&self.segment, &mut self.next_page_index, byte_count)?;
            operation_start = 0;
        }
        let operation_end = operation_start + byte_count;
        self.operation_range = operation_start..operation_end;
        let operation = self.page.get(operation_start..operation_end).context(StorageError::Corrupt)?;

        let ((target, key), after_key): ((TargetId, &[u8]), _) = postcard::take_from_bytes(operation)?;
        let key_end = operation_end - after_key.len();
        self.key_range = key_end - key.len()..key_end;
        self.target = target;
        Ok(true)
    }
}

impl Ord for SegmentCursor {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.get_document(), self.segment_index).cmp(&(other.get_document(), other.segment_index))
    }
}

impl PartialOrd for SegmentCursor {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for SegmentCursor {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for SegmentCursor {}

impl SegmentMerger {
    pub fn has_next_batch(&self) -> bool {
        !self.cursors.is_empty()
    }

    pub fn new(outbox: &Arc<Outbox>, segments: &[Segment]) -> Result<Self> {
        let mut cursors = BinaryHeap::new();
        for (segment_index, &segment) in segments.iter().enumerate() {
            let mut cursor = SegmentCursor {
                segment,
                segment_index,
                next_page_index: 0,
                page: StoredBytes::default(),
                operation_range: 0..0,
                key_range: 0..0,
                target: TargetId::default(),
            };
            if cursor.advance(outbox)? {
                cursors.push(Reverse(cursor));
            }
        }
        Ok(Self { outbox: Arc::clone(outbox), splits_documents: false, cursors, last_batch_bytes: 0 })
    }

    /// Returns the next batch, which ends after `max_documents` documents or once it reaches `max_bytes`.
    pub fn next_batch(&mut self, max_documents: usize, max_bytes: u64) -> Result<Option<OperationBatch>> {
        let Some(mut batch) = self.peek_target().map(OperationBatch::new) else { return Ok(None) };
        batch.encoded.reserve(self.last_batch_bytes + self.last_batch_bytes / 8);
        for _ in 0..max_documents {
            if self.peek_target() != Some(batch.target) || batch.encoded.len() as u64 >= max_bytes {
                break;
            }
            self.append_document(&mut batch.encoded)?;
        }
        self.last_batch_bytes = batch.encoded.len().min(MAX_RETAINED_BYTES);
        Ok(Some(batch))
    }

    fn peek_target(&self) -> Option<TargetId> {
        self.cursors.peek().map(|Reverse(cursor)| cursor.target)
    }

    fn append_document(&mut self, batch: &mut Vec<u8>) -> Result<()> {
        let start = batch.len();
        let mut operation_count = 0;
        let mut coalescing_bytes = MIN_COALESCING_BYTES;
        while let Some(mut first) = self.cursors.peek_mut() {
            let Reverse(cursor) = &mut *first;
            if operation_count > 0 && cursor.get_document() != Operation::decode_document(&batch[start..])? {
                break;
            }
            batch.extend_from_slice(&cursor.page[cursor.operation_range.clone()]);
            operation_count += 1;
            if !cursor.advance(&self.outbox)? {
                PeekMut::pop(first);
            }
            if operation_count > 1 && batch.len() - start > coalescing_bytes {
                if self.splits_documents {
                    break;
                }
                coalesce_encoded(batch, start)?;
                coalescing_bytes = coalescing_bytes.max(2 * (batch.len() - start));
            }
        }
        if operation_count > 1 && !self.splits_documents {
            coalesce_encoded(batch, start)?;
        }
        Ok(())
    }
}

/// Coalesces the operations of `batch` from the offset `start` on.
fn coalesce_encoded(batch: &mut Vec<u8>, start: usize) -> Result<()> {
    let encoded = batch.split_off(start);
    let mut operations = Vec::new();
    let mut remainder = encoded.as_slice();
    while !remainder.is_empty() {
        let (operation, later_operations): (Operation<'_>, _) = postcard::take_from_bytes(remainder)?;
        operations.push((operation.address, &remainder[..remainder.len() - later_operations.len()]));
        remainder = later_operations;
    }
    coalesce_operations(&mut operations, |(address, _)| *address);
    for (_, encoded_operation) in operations {
        batch.extend_from_slice(encoded_operation);
    }
    Ok(())
}
