//! A row change, and its position in the source's log.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    #[default]
    Snapshot,
    Insert,
    Update,
    Delete,
    Rerun,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SourceInfo {
    pub unix_millis: i64,
    pub server_id: u32,
    /// The binlog or input file.
    pub file: Arc<str>,
    /// The transaction's offset in a binlog, or the line of an input file.
    pub position: u64,
    pub gtid: Option<Arc<str>>,
}

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub cause: Cause,
    pub before: Option<&'a [u8]>,
    pub after: Option<&'a [u8]>,
    pub source_info: &'a SourceInfo,
}
