//! Addresses, and the operations on them.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::buffer::MAX_RETAINED_BYTES;
use crate::ids::{SubscriptionId, TargetId};
use crate::row_id::RowId;
use crate::storage::{encode, encode_into};

/// Marks a barrier. No subscription has this id.
const BARRIER_SUBSCRIPTION: SubscriptionId = SubscriptionId(u32::MAX);
/// An upper bound on the size of an encoded operation's integers, tags and length prefixes.
const MAX_ENCODING_OVERHEAD_BYTES: usize = 64;

/// The destination of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address<'a> {
    pub target: TargetId,
    /// The key in the sink's encoding. A table's key is normalized, because a collation may equate distinct keys.
    #[serde(with = "serde_bytes")]
    pub key: &'a [u8],
    /// The document's routing in an index, or the exact key in a table if that differs from `key`.
    #[serde(with = "serde_bytes")]
    pub routing: Option<&'a [u8]>,
    /// `None` for a whole document.
    pub part: Option<Part<'a>>,
}

/// The part of a shared document that one script step writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part<'a> {
    pub name: &'a str,
    /// The script's id in the catalog.
    pub script: u64,
    /// The step that removes the part.
    pub undo: &'a str,
}

/// Identifies a document. Shorter keys sort first, so numeric text keys ascend, which sinks load fastest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct DocumentKey<'a> {
    target: TargetId,
    length: usize,
    key: &'a [u8],
}

impl<'a> DocumentKey<'a> {
    #[inline]
    pub(super) fn new(target: TargetId, key: &'a [u8]) -> Self {
        Self { target, length: key.len(), key }
    }
}

impl<'a> Address<'a> {
    pub fn for_document(target: TargetId, key: &'a [u8]) -> Self {
        Self { target, key, routing: None, part: None }
    }

    /// Returns the key of the document or row. `routing` is ignored: on one shard, or under one collation, two routing
    /// values address the same document.
    #[inline]
    pub fn get_document(&self) -> DocumentKey<'a> {
        DocumentKey::new(self.target, self.key)
    }

    /// Returns a hash that distinguishes the addresses of one part of one document. A write replaces an earlier write
    /// to the same variant, and may overwrite a write to another variant.
    pub fn get_variant(&self) -> u64 {
        match (self.routing, self.part) {
            (None, None) => 0,
            (routing, part) => xxh3_64(&encode(&(routing, part.map(|part| (part.script, part.undo))))),
        }
    }
}

/// A write or a retraction, with the row that produced it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation<'a> {
    pub address: Address<'a>,
    /// `None` for a retraction.
    #[serde(with = "serde_bytes")]
    pub body: Option<&'a [u8]>,
    /// The body's hash in the output index, or 0.
    #[serde(with = "postcard::fixint::le")]
    pub hash: u64,
    pub subscription: SubscriptionId,
    /// The row's key or, for a row without an id, its whole change.
    #[serde(with = "serde_bytes")]
    pub row: &'a [u8],
}

impl<'a> Operation<'a> {
    #[inline]
    pub fn for_row(row: &'a RowId, address: Address<'a>, body: Option<&'a [u8]>, hash: u64) -> Self {
        Self { address, body, hash, subscription: row.get_subscription(), row: row.get_row_key() }
    }

    /// An operation that belongs to no row.
    pub fn without_row(subscription: SubscriptionId, address: Address<'a>, body: Option<&'a [u8]>) -> Self {
        Self { address, body, hash: 0, subscription, row: &[] }
    }

    /// Builds an operation that writes nothing, and sorts before the target's other operations. Once all earlier
    /// operations are delivered, the sink prepares and inspects `target`, and reports `token`.
    pub fn barrier(target: TargetId, token: u64) -> Self {
        Self {
            hash: token,
            ..Self::without_row(BARRIER_SUBSCRIPTION, Address::for_document(target, &[]), None)
        }
    }

    #[inline]
    pub fn get_barrier_token(&self) -> Option<u64> {
        (self.subscription == BARRIER_SUBSCRIPTION).then_some(self.hash)
    }

    /// Returns an upper bound on the size of the encoded operation.
    #[inline]
    fn get_max_encoded_bytes(&self) -> usize {
        let Address { key, routing, part, .. } = self.address;
        let part_bytes = part.map_or(0, |part| part.name.len() + part.undo.len());
        let address_bytes = key.len() + routing.map_or(0, <[u8]>::len) + part_bytes;
        address_bytes + self.body.map_or(0, <[u8]>::len) + self.row.len() + MAX_ENCODING_OVERHEAD_BYTES
    }

    /// Decodes only the document key of an encoded operation.
    pub(super) fn decode_document(encoded: &'a [u8]) -> postcard::Result<DocumentKey<'a>> {
        let ((target, key), _): ((TargetId, &[u8]), _) = postcard::take_from_bytes(encoded)?;
        Ok(DocumentKey::new(target, key))
    }
}

/// Encoded operations for one outbox, in insertion order.
#[derive(Default)]
pub struct OperationBuffer {
    bytes: Vec<u8>,
    ranges: Vec<Range<usize>>,
    pub(super) has_scripts: bool,
    /// Whether an initial load will add more operations.
    pub(crate) is_loading: bool,
}

impl OperationBuffer {
    pub fn push(&mut self, operation: &Operation<'_>) {
        let start = self.bytes.len();
        // Without this reservation, the fields after a large body would cause a reallocation that copies the body.
        self.bytes.reserve(operation.get_max_encoded_bytes());
        encode_into(operation, &mut self.bytes);
        self.ranges.push(start..self.bytes.len());
        self.has_scripts |= operation.address.part.is_some();
    }

    pub(crate) fn append(&mut self, other: Self) {
        let offset = self.bytes.len();
        self.bytes.extend(other.bytes);
        self.ranges.extend(other.ranges.into_iter().map(|range| range.start + offset..range.end + offset));
        self.has_scripts |= other.has_scripts;
    }

    /// Takes the operations, and preallocates the same capacity again, which is faster than growing the buffer.
    pub(crate) fn take(&mut self) -> Self {
        let bytes = Vec::with_capacity(MAX_RETAINED_BYTES.min(self.bytes.len() + self.bytes.len() / 8));
        let ranges = Vec::with_capacity(self.ranges.len());
        std::mem::replace(self, Self { bytes, ranges, ..Self::default() })
    }

    pub fn get_count(&self) -> usize {
        self.ranges.len()
    }

    pub fn get_byte_count(&self) -> usize {
        self.bytes.len()
    }

    pub(super) fn iter_encoded(&self) -> impl Iterator<Item = &[u8]> {
        self.ranges.iter().map(|range| &self.bytes[range.clone()])
    }
}
