//! Maps each source row to the outputs that it last produced, and each address to the rows that produce it.
//!
//! Sole owner of `Keyspace::Outputs` and `Keyspace::Producers`.

mod diff;
mod entries;
mod producers;

pub use diff::{Diff, Retraction, Write, compute_diff};
pub use entries::{
    Output, OutputEntry, StoredEntry, UNKNOWN_HASH, expect_new_rows, get_entry, has_written, invalidate_hash,
    iter_keys, prefetch_entries, put_entry, read_entry_page, remove_entry,
};
pub use producers::{
    MAX_KEY_BYTES, Producer, add_producer, find_affected_producers, find_producer, get_document_prefix,
    get_document_producers, get_producer_prefix, read_producer_page, remove_producer, visit_producers,
};
