//! Binlog positions, and the checkpoint from which reading resumes.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::gtid::{Gtid, GtidSet};

pub const FIRST_EVENT_OFFSET: u64 = 4;

/// A binlog position. Sorted by file number, not file name, because the number can exceed its zero-padded width.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    file_number: u64,
    pub offset: u64,
    pub file: Arc<str>,
}

impl Position {
    pub fn new(file: &str, offset: u64) -> Result<Self> {
        let file_number = file
            .rsplit_once('.')
            .and_then(|(_, suffix)| suffix.parse().ok())
            .with_context(|| format!("`{file}` is not the name of a binlog file"))?;
        Ok(Self { file_number, offset, file: file.into() })
    }

    pub fn get_sort_key(&self) -> (u64, u64) {
        (self.file_number, self.offset)
    }

    /// Returns this position, or the start of its file if the offset exceeds the 32 bits of a binlog request.
    pub fn to_requestable(&self) -> Self {
        let offset = if u32::try_from(self.offset).is_ok() { self.offset } else { FIRST_EVENT_OFFSET };
        Self { offset, ..self.clone() }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file, self.offset)
    }
}

/// Identifies the events that have been sent to the pipeline.
#[derive(Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The server to which the positions refer.
    pub server_identity: String,
    /// The position from which reading resumes. Always a transaction boundary.
    pub position: Position,
    /// The creation time of `position.file`, which detects a different file with the same name.
    pub file_created_at: Option<u32>,
    /// Every transaction before `position`, and after a failover some later ones. `None` without GTIDs.
    pub gtids: Option<GtidSet>,
    /// After a failover, the position up to which the new server's binlog may repeat `gtids`.
    pub overlap_end: Option<Position>,
    /// The start of the oldest prepared XA transaction, whose rows must be read again on resume.
    pub oldest_prepared_start: Option<Position>,
    /// How many row events of the transaction at `position` have been sent.
    pub sent_event_count: u64,
}

impl Checkpoint {
    pub fn new(server_identity: &str, position: Position, gtids: Option<GtidSet>) -> Self {
        Self {
            server_identity: server_identity.to_owned(),
            position,
            file_created_at: None,
            gtids,
            overlap_end: None,
            oldest_prepared_start: None,
            sent_event_count: 0,
        }
    }

    /// Whether the transaction at `transaction_start` was already sent before a failover.
    pub fn is_duplicate(&self, gtid: Option<&Gtid>, transaction_start: &Position) -> bool {
        let (Some(gtid), Some(sent_gtids)) = (gtid, &self.gtids) else { return false };
        let is_in_overlap = self.overlap_end.as_ref().is_some_and(|end| transaction_start < end);
        is_in_overlap && sent_gtids.contains(gtid)
    }

    pub fn get_read_start(&self) -> Position {
        self.oldest_prepared_start.as_ref().unwrap_or(&self.position).to_requestable()
    }
}
