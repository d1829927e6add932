//! One queue of operations.
//!
//! Each commit adds a *segment*: its operations, sorted by document and split into pages. Delivery merges the pending
//! segments, so all operations on one document coalesce. The store needs one write per page instead of two per
//! operation.

use std::collections::{BTreeSet, VecDeque};
use std::io::Write;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::operation::{Operation, OperationBuffer};
use crate::error::{StorageError, lock};
use crate::ids::{SinkKey, TargetId};
use crate::select_step_size;
use crate::storage::{
    Keyspace, Mutation, StateBackend, StoredBytes, Transaction, decode, encode, encode_into, get_prefix_range,
};

const PAGE_BYTES: usize = 32 << 10;
/// A larger operation is split into *overflow pages* of this size, because the store copies each value several times
/// and retains those buffers. The preceding page ends with the operation's length prefix.
const MAX_INLINE_OPERATION_BYTES: usize = select_step_size(1 << 20, 48);
/// The memory limit of one merge, which holds one page of each segment.
const MAX_MERGE_MEMORY_BYTES: u64 = 24 << 20;
/// The size limit of one merge. A crash repeats the whole merge, and only script steps benefit from a larger one.
const MAX_MERGE_BYTES: u64 = 32 << 20;
const MAX_SCRIPT_MERGE_BYTES: u64 = 512 << 20;

#[derive(Clone, Copy)]
pub enum OutboxId<'a> {
    Sink(&'a SinkKey),
    /// The side queue of an isolated target.
    Target(&'a SinkKey, TargetId),
    /// Sorts the rows of the lookup tables that are being loaded.
    LookupBacklog,
}

impl OutboxId<'_> {
    /// Returns the prefix of the outbox's keys, which is part of the state format.
    fn get_key_prefix(self) -> [u8; 8] {
        let name = match self {
            Self::Sink(sink) => sink.get_encoding().to_owned(),
            Self::Target(sink, target) => format!("{}\0{}", sink.get_encoding(), target.0),
            Self::LookupBacklog => String::new(),
        };
        xxh3_64(name.as_bytes()).to_be_bytes()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Segment {
    id: u64,
    pub(super) page_count: u32,
    operation_count: u64,
    byte_count: u64,
    /// The overflow pages of one operation count as one page.
    largest_page_bytes: u64,
    has_scripts: bool,
}

/// A durable queue of segments. The committer adds segments, delivery takes them, and the engine removes them.
pub struct Outbox {
    backend: Arc<dyn StateBackend>,
    key_prefix: [u8; 8],
    state: Mutex<State>,
    listener: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    /// The segments that delivery has not taken.
    pending: VecDeque<Segment>,
    pending_operation_count: u64,
    /// The ids of the segments that are pending or being delivered.
    undelivered_ids: BTreeSet<u64>,
    undelivered_bytes: u64,
    undelivered_operation_count: u64,
    /// The number of operations delivered since the process started.
    delivered_operation_count: u64,
    /// The generation of the group's lease under which the pending segments were read.
    generation: u64,
    /// Whether the last segment had script steps.
    has_scripts: bool,
    /// Whether an initial load is still adding segments.
    is_loading: bool,
}

impl State {
    fn get_max_merge_bytes(&self) -> u64 {
        if self.has_scripts { MAX_SCRIPT_MERGE_BYTES } else { MAX_MERGE_BYTES }
    }
}

impl Outbox {
    pub fn open(backend: &Arc<dyn StateBackend>, id: OutboxId<'_>) -> Result<Self> {
        let key_prefix = id.get_key_prefix();
        let outbox = Self {
            backend: Arc::clone(backend),
            key_prefix,
            state: Mutex::default(),
            listener: OnceLock::new(),
        };
        for item in backend.scan(Keyspace::Segments, get_prefix_range(&key_prefix)) {
            let segment: Segment = decode(&item?.1)?;
            lock(&outbox.state).next_id = segment.id + 1;
            outbox.publish(segment);
        }
        Ok(outbox)
    }

    /// Sets the callback for when a segment is published or a load ends. Later calls have no effect.
    pub fn set_listener(&self, listener: impl Fn() + Send + Sync + 'static) {
        self.listener.get_or_init(|| Box::new(listener));
    }

    fn notify_listener(&self) {
        if let Some(listener) = self.listener.get() {
            listener();
        }
    }

    fn get_segment_key(&self, segment: &Segment) -> Vec<u8> {
        [self.key_prefix, segment.id.to_be_bytes()].concat()
    }

    fn get_page_key(&self, segment: &Segment, page_index: u32) -> Vec<u8> {
        [self.get_segment_key(segment).as_slice(), &page_index.to_be_bytes()].concat()
    }

    pub(super) fn read_page(&self, segment: &Segment, page_index: u32) -> Result<StoredBytes> {
        let page = self.backend.get(Keyspace::SegmentPages, &self.get_page_key(segment, page_index))?;
        page.context("a page of the outbox is missing").context(StorageError::Corrupt)
    }

    /// Reads an operation of `byte_count` bytes from its overflow pages, and advances `page_index` past them.
    pub(super) fn read_overflow_pages(
        &self,
        segment: &Segment,
        page_index: &mut u32,
        byte_count: usize,
    ) -> Result<StoredBytes> {
        let mut operation = StoredBytes::builder(byte_count);
        let mut unwritten = &mut operation[..];
        while !unwritten.is_empty() {
            unwritten.write_all(&self.read_page(segment, *page_index)?).context(StorageError::Corrupt)?;
            *page_index += 1;
        }
        Ok(operation.freeze())
    }

    /// Appends the mutations that store `operations` as a segment. Publish the segment after they are committed.
    pub(crate) fn write_segment(
        &self,
        operations: &OperationBuffer,
        mutations: &mut Vec<Mutation>,
    ) -> Result<Segment> {
        let mut sorted = operations
            .iter_encoded()
            .map(|encoded| Ok((Operation::decode_document(encoded)?, encoded)))
            .collect::<Result<Vec<_>>>()?;
        sorted.sort_by(|left, right| left.0.cmp(&right.0));
        let id = {
            let mut state = lock(&self.state);
            state.next_id += 1;
            state.next_id - 1
        };
        let mut segment = Segment {
            id,
            page_count: 0,
            operation_count: sorted.len() as u64,
            byte_count: 0,
            largest_page_bytes: 0,
            has_scripts: operations.has_scripts,
        };
        let mut page = Vec::with_capacity(2 * PAGE_BYTES);
        for (index, (_, encoded)) in sorted.iter().enumerate() {
            if encoded.len() > MAX_INLINE_OPERATION_BYTES {
                encode_into(&encoded.len(), &mut page);
                self.write_page(&mut segment, &page, mutations);
                page.clear();
                for overflow_page in encoded.chunks(MAX_INLINE_OPERATION_BYTES) {
                    self.write_page(&mut segment, overflow_page, mutations);
                }
                segment.largest_page_bytes = segment.largest_page_bytes.max(encoded.len() as u64);
                continue;
            }
            encode_into(&serde_bytes::Bytes::new(encoded), &mut page);
            if page.len() >= PAGE_BYTES || index + 1 == sorted.len() {
                self.write_page(&mut segment, &page, mutations);
                page.clear();
            }
        }
        let key = self.get_segment_key(&segment).into();
        mutations.push(Mutation { keyspace: Keyspace::Segments, key, value: Some(encode(&segment).into()) });
        Ok(segment)
    }

    fn write_page(&self, segment: &mut Segment, page: &[u8], mutations: &mut Vec<Mutation>) {
        let key = self.get_page_key(segment, segment.page_count).into();
        mutations.push(Mutation { keyspace: Keyspace::SegmentPages, key, value: Some(page.into()) });
        segment.page_count += 1;
        segment.byte_count += page.len() as u64;
        segment.largest_page_bytes = segment.largest_page_bytes.max(page.len() as u64);
    }

    pub(crate) fn publish(&self, segment: Segment) {
        let mut state = lock(&self.state);
        state.pending.push_back(segment);
        state.pending_operation_count += segment.operation_count;
        state.undelivered_bytes += segment.byte_count;
        state.undelivered_operation_count += segment.operation_count;
        state.undelivered_ids.insert(segment.id);
        state.has_scripts = segment.has_scripts;
        self.notify_listener();
    }

    pub(crate) fn set_loading(&self, is_loading: bool) {
        let was_loading = std::mem::replace(&mut lock(&self.state).is_loading, is_loading);
        if was_loading && !is_loading {
            self.notify_listener();
        }
    }

    /// Removes delivered segments, with the next commit of `transaction`.
    pub(crate) fn remove(&self, segments: &[Segment], transaction: &mut Transaction) {
        for segment in segments {
            transaction.remove(Keyspace::Segments, &self.get_segment_key(segment));
            for page_index in 0..segment.page_count {
                transaction.remove(Keyspace::SegmentPages, &self.get_page_key(segment, page_index));
            }
            let mut state = lock(&self.state);
            state.undelivered_bytes -= segment.byte_count;
            state.undelivered_operation_count -= segment.operation_count;
            state.delivered_operation_count += segment.operation_count;
            state.undelivered_ids.remove(&segment.id);
        }
    }

    /// Removes the pending segments, and returns their operation count. Later segments belong to `generation`.
    pub(crate) fn discard_pending(&self, transaction: &mut Transaction, generation: u64) -> u64 {
        let segments: Vec<Segment> = {
            let mut state = lock(&self.state);
            state.generation = generation;
            state.pending_operation_count = 0;
            std::mem::take(&mut state.pending).into()
        };
        self.remove(&segments, transaction);
        segments.iter().map(|segment| segment.operation_count).sum()
    }

    pub fn get_undelivered_bytes(&self) -> u64 {
        lock(&self.state).undelivered_bytes
    }

    pub fn get_undelivered_count(&self) -> u64 {
        lock(&self.state).undelivered_operation_count
    }

    pub fn get_delivered_count(&self) -> u64 {
        lock(&self.state).delivered_operation_count
    }

    /// Returns the number of operations that delivery has not yet taken.
    pub fn get_pending_count(&self) -> u64 {
        lock(&self.state).pending_operation_count
    }

    /// An id above those of all undelivered segments, for `has_delivered_before`.
    pub(crate) fn get_end_id(&self) -> u64 {
        lock(&self.state).undelivered_ids.last().map_or(0, |last| last + 1)
    }

    pub(crate) fn has_delivered_before(&self, end_id: u64) -> bool {
        lock(&self.state).undelivered_ids.first().is_none_or(|&first| first >= end_id)
    }

    /// Whether the backlog is large enough to suspend background work, such as a refresh.
    pub fn has_backlog(&self) -> bool {
        let state = lock(&self.state);
        state.undelivered_bytes >= state.get_max_merge_bytes()
    }

    /// Whether delivery should linger, because a load will add more script steps for the same documents.
    pub fn expects_more_script_steps(&self) -> bool {
        let state = lock(&self.state);
        state.is_loading && state.has_scripts && state.undelivered_bytes < MAX_SCRIPT_MERGE_BYTES
    }

    /// Takes the oldest segments, as many as one merge should deliver, with their generation.
    pub fn take_segments(&self) -> (Vec<Segment>, u64) {
        let max_bytes = lock(&self.state).get_max_merge_bytes();
        self.take_segments_up_to(max_bytes)
    }

    /// Takes the oldest segments, until they reach `max_bytes` or `MAX_MERGE_MEMORY_BYTES`.
    pub fn take_segments_up_to(&self, max_bytes: u64) -> (Vec<Segment>, u64) {
        let mut state = lock(&self.state);
        let mut segments = Vec::new();
        let mut byte_count = 0;
        let mut memory_bytes = 0;
        while byte_count < max_bytes && memory_bytes < MAX_MERGE_MEMORY_BYTES {
            let Some(segment) = state.pending.pop_front() else { break };
            state.pending_operation_count -= segment.operation_count;
            byte_count += segment.byte_count;
            memory_bytes += segment.largest_page_bytes + 1024;
            segments.push(segment);
        }
        (segments, state.generation)
    }
}
