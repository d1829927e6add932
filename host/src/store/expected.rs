//! For `verify`: the expected content of each document, and the candidate mismatches. Both are in a
//! temporary store, and need not be durable.

use std::ops::Bound;
use std::sync::Arc;

use anyhow::Result;
use fjall::{Keyspace, Slice};
use rowmill_core::ids::TargetId;
use rowmill_core::outbox::{Address, Operation, coalesce_operations};
use rowmill_core::output_index::get_document_prefix;
use rowmill_core::storage::{decode, encode};
use serde::{Deserialize, Serialize};

use super::backend::{Store, open_keyspace};
use super::errors::classify_error;
use super::memtables;

const MEMTABLE_BYTES: u64 = 8 << 20;
/// The size limit of a page's values. The last entry may exceed it.
const PAGE_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct ExpectedDocuments {
    store: Arc<Store>,
    documents: Keyspace,
    candidates: Keyspace,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DocumentEntry<'a> {
    pub last_changed_round: u32,
    /// The writes that produce the document. Empty if the document was deleted.
    #[serde(borrow)]
    pub operations: Vec<Operation<'a>>,
}

impl<'a> DocumentEntry<'a> {
    pub fn decode_or_default(stored: &'a Option<Slice>) -> Result<Self> {
        stored.as_deref().map_or(Ok(Self::default()), decode)
    }
}

/// Returns up to `limit` keys and values of `target_id`, in key order, starting after the key `cursor`.
fn read_page(
    keyspace: &Keyspace,
    target_id: TargetId,
    cursor: Option<&Slice>,
    limit: usize,
) -> Result<Vec<(Slice, Slice)>> {
    let (target_start, target_end) = fjall::util::prefix_to_range(&target_id.0.to_be_bytes());
    let page_start = cursor.cloned().map_or(target_start, Bound::Excluded);
    let mut page = Vec::new();
    let mut byte_count = 0;
    for guard in keyspace.range((page_start, target_end)).take(limit) {
        let (key, value) = guard.into_inner().map_err(classify_error)?;
        byte_count += value.len();
        page.push((key, value));
        if byte_count > PAGE_BYTES {
            break;
        }
    }
    Ok(page)
}

impl ExpectedDocuments {
    pub fn open(store: &Arc<Store>) -> Result<Self> {
        Ok(Self {
            store: Arc::clone(store),
            documents: open_keyspace(&store.database, "expected", MEMTABLE_BYTES)?,
            candidates: open_keyspace(&store.database, "suspects", MEMTABLE_BYTES)?,
        })
    }

    fn wait_for_memtable_capacity(&self) -> Result<()> {
        memtables::wait_for_capacity(
            [(&self.documents, MEMTABLE_BYTES), (&self.candidates, MEMTABLE_BYTES)].into_iter(),
        )
    }

    /// Applies `operations` to the expected documents. The operations on one document must be adjacent.
    pub fn apply_operations(&self, operations: &[Operation<'_>], round: u32) -> Result<()> {
        self.wait_for_memtable_capacity()?;
        let mut batch = self.store.database.batch();
        for group in
            operations.chunk_by(|left, right| left.address.get_document() == right.address.get_document())
        {
            let address = &group[0].address;
            let stored = self.get_document(address)?;
            let mut entry = DocumentEntry::decode_or_default(&stored)?;
            entry.last_changed_round = round;
            entry.operations.extend(group.iter().map(|operation| Operation { row: &[], ..*operation }));
            coalesce_operations(&mut entry.operations, |operation| operation.address);
            entry.operations.retain(|operation| operation.body.is_some());
            batch.insert(&self.documents, get_document_prefix(address), encode(&entry));
        }
        batch.commit().map_err(classify_error)
    }

    /// Returns an encoded `DocumentEntry`.
    pub fn get_document(&self, address: &Address<'_>) -> Result<Option<Slice>> {
        self.documents.get(get_document_prefix(address)).map_err(classify_error)
    }

    /// Reads a page of expected documents. Each value is an encoded `DocumentEntry`.
    pub fn read_document_page(
        &self,
        target_id: TargetId,
        cursor: Option<&Slice>,
        limit: usize,
    ) -> Result<Vec<(Slice, Slice)>> {
        read_page(&self.documents, target_id, cursor, limit)
    }

    /// Stores the candidate mismatch at `address`, or removes it if `candidate` is `None`.
    pub fn set_candidate(&self, address: &Address<'_>, candidate: Option<&impl Serialize>) -> Result<()> {
        self.wait_for_memtable_capacity()?;
        let key = [get_document_prefix(address).as_slice(), address.routing.unwrap_or_default()].concat();
        match candidate {
            Some(candidate) => self.candidates.insert(key, encode(&(address, candidate))),
            None => self.candidates.remove(key),
        }
        .map_err(classify_error)
    }

    /// Reads a page of candidates. Each value is an encoded pair of an address and its candidate mismatch.
    pub fn read_candidate_page(
        &self,
        target_id: TargetId,
        cursor: Option<&Slice>,
        limit: usize,
    ) -> Result<Vec<(Slice, Slice)>> {
        read_page(&self.candidates, target_id, cursor, limit)
    }
}
