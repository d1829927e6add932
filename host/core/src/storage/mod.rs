//! Transactions on an ordered key-value store, in which all of a pipeline's state commits together.

mod backend;
mod codec;
mod groups;
mod keys;
mod memory;
mod prefetch;
mod transaction;

pub use backend::{KeyRange, Mutation, Scan, StateBackend, StoredBytes, get_prefix_range};
pub use codec::{decode, decode_all, encode, encode_into};
pub use groups::get_slot;
pub use keys::{Keyspace, MetaKey, MetaPrefix};
pub use memory::MemoryBackend;
pub use transaction::{Transaction, WriteBatch};
