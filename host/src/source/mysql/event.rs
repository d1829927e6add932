//! Parses raw binlog events. An unknown event type is an error unless it is flagged as ignorable.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Result, bail};
use mysql_async::binlog::events::{Event, GtidEvent, PreviousGtidsEvent};

use super::decode::{ByteReader, RowsEvent, TableMap, inflate};
use super::gtid::{Gtid, GtidSet, format_uuid};

pub mod types {
    pub const QUERY: u8 = 2;
    pub const STOP: u8 = 3;
    pub const ROTATE: u8 = 4;
    pub const INTVAR: u8 = 5;
    pub const APPEND_BLOCK: u8 = 9;
    pub const DELETE_FILE: u8 = 11;
    pub const RAND: u8 = 13;
    pub const USER_VAR: u8 = 14;
    pub const FORMAT_DESCRIPTION: u8 = 15;
    pub const XID: u8 = 16;
    pub const BEGIN_LOAD_QUERY: u8 = 17;
    pub const EXECUTE_LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INCIDENT: u8 = 26;
    pub const HEARTBEAT: u8 = 27;
    pub const ROWS_QUERY: u8 = 29;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const PREVIOUS_GTIDS: u8 = 35;
    pub const TRANSACTION_CONTEXT: u8 = 36;
    pub const VIEW_CHANGE: u8 = 37;
    pub const XA_PREPARE: u8 = 38;
    pub const TRANSACTION_PAYLOAD: u8 = 40;
    pub const HEARTBEAT_V2: u8 = 41;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_ANNOTATE_ROWS: u8 = 160;
    pub const MARIADB_CHECKPOINT: u8 = 161;
    pub const MARIADB_GTID: u8 = 162;
    pub const MARIADB_GTID_LIST: u8 = 163;
    pub const MARIADB_START_ENCRYPTION: u8 = 164;
    pub const MARIADB_COMPRESSED_QUERY: u8 = 165;
}

const IGNORABLE_EVENT_FLAG: u16 = 0x80;
const MARIADB_STANDALONE_FLAG: u8 = 1;
const MARIADB_PREPARED_XA_FLAG: u8 = 64;

pub enum BinlogEvent<'a> {
    /// The header of a binlog file.
    FormatDescription {
        created_at: u32,
    },
    PreviousGtids(GtidSet),
    /// If `is_multi_statement` is false, the transaction is a single statement or starts with BEGIN.
    TransactionStart {
        gtid: Option<Gtid>,
        is_multi_statement: bool,
        is_xa: bool,
    },
    Query(Query<'a>),
    TableMap(TableMap<'a>),
    Rows(RowsEvent),
    Commit,
    /// The XA transaction with this XID is prepared.
    XaPrepare(String),
    /// The server reports that changes are missing from its binlog.
    Incident,
    /// An event that changes no rows by itself.
    Ignored,
}

pub struct Query<'a> {
    pub database: String,
    pub text: Cow<'a, [u8]>,
    /// The id of the client's collation, which determines the character set of `text`.
    pub collation: Option<u16>,
    pub backslash_escapes: bool,
    /// Whether the statement's `sql_mode` silently converts a date with a zero part to the zero date.
    pub zeroes_dates: bool,
}

#[derive(Default)]
pub struct EventParser {
    /// The UUID of the last GTID and its formatted text, cached because consecutive GTIDs usually share it.
    last_source: Option<([u8; 16], Arc<str>)>,
}

impl EventParser {
    pub fn parse_event<'a>(&mut self, event: &'a Event) -> Result<BinlogEvent<'a>> {
        use types::*;
        let header = event.header();
        let mut data = ByteReader(event.data());
        Ok(match header.event_type_raw() {
            TABLE_MAP => BinlogEvent::TableMap(TableMap::parse(data.0)?),
            XID => BinlogEvent::Commit,
            event_type @ (QUERY | EXECUTE_LOAD_QUERY | MARIADB_COMPRESSED_QUERY) => {
                BinlogEvent::Query(parse_query(event_type, data)?)
            }
            ANONYMOUS_GTID => {
                BinlogEvent::TransactionStart { gtid: None, is_multi_statement: false, is_xa: false }
            }
            GTID => {
                let _flags = data.read_byte()?;
                let uuid = data.read_array()?;
                let number = data.read_uint_le(8)?;
                let source_id = match &self.last_source {
                    Some((last_uuid, source_id)) if *last_uuid == uuid => Arc::clone(source_id),
                    _ => {
                        let source_id: Arc<str> = format_uuid(uuid).into();
                        self.last_source = Some((uuid, Arc::clone(&source_id)));
                        source_id
                    }
                };
                BinlogEvent::TransactionStart {
                    gtid: Some(Gtid { source_id, sequence_number: number }),
                    is_multi_statement: false,
                    is_xa: false,
                }
            }
            TAGGED_GTID => {
                let tagged: GtidEvent = event.read_event()?;
                let source_id = format_source_id(tagged.sid(), tagged.tag().map(|tag| tag.as_str()));
                BinlogEvent::TransactionStart {
                    gtid: Some(Gtid { source_id, sequence_number: tagged.gno() }),
                    is_multi_statement: false,
                    is_xa: false,
                }
            }
            MARIADB_GTID => {
                let number = data.read_uint_le(8)?;
                let domain = data.read_uint_le(4)?;
                let flags = data.read_byte()?;
                let source_id = format!("{domain}-{}", header.server_id()).into();
                BinlogEvent::TransactionStart {
                    gtid: Some(Gtid { source_id, sequence_number: number }),
                    is_multi_statement: flags & MARIADB_STANDALONE_FLAG == 0,
                    is_xa: flags & MARIADB_PREPARED_XA_FLAG != 0,
                }
            }
            PREVIOUS_GTIDS => BinlogEvent::PreviousGtids(parse_previous_gtids(&event.read_event()?)),
            MARIADB_GTID_LIST => BinlogEvent::PreviousGtids(parse_gtid_list(data)?),
            XA_PREPARE => parse_xa_prepare(data)?,
            FORMAT_DESCRIPTION => BinlogEvent::FormatDescription { created_at: header.timestamp() },
            INCIDENT => BinlogEvent::Incident,
            // These events give context for the following statement, or describe the binlog itself.
            INTVAR
            | RAND
            | USER_VAR
            | APPEND_BLOCK
            | BEGIN_LOAD_QUERY
            | DELETE_FILE
            | ROWS_QUERY
            | MARIADB_ANNOTATE_ROWS
            | STOP
            | ROTATE
            | HEARTBEAT
            | HEARTBEAT_V2
            | TRANSACTION_CONTEXT
            | VIEW_CHANGE
            | TRANSACTION_PAYLOAD
            | MARIADB_CHECKPOINT
            | MARIADB_START_ENCRYPTION => BinlogEvent::Ignored,
            other => match (RowsEvent::from_event_type(other), header.event_type()) {
                (Some(rows), _) => BinlogEvent::Rows(rows),
                (None, _) if header.flags_raw() & IGNORABLE_EVENT_FLAG != 0 => BinlogEvent::Ignored,
                (None, Ok(name)) => {
                    bail!("rowmill does not support the binlog event {name:?} (type {other})")
                }
                (None, Err(_)) => {
                    bail!("unknown binlog event type {other}; a newer version of rowmill may support it")
                }
            },
        })
    }
}

fn format_source_id(uuid: [u8; 16], tag: Option<&str>) -> Arc<str> {
    match tag.filter(|tag| !tag.is_empty()) {
        Some(tag) => format!("{}:{tag}", format_uuid(uuid)).into(),
        None => format_uuid(uuid).into(),
    }
}

fn parse_previous_gtids(event: &PreviousGtidsEvent<'_>) -> GtidSet {
    let mut set = GtidSet::default();
    for sid in event.sids() {
        let source_id = format_source_id(sid.uuid(), sid.tag().map(|tag| tag.as_str()));
        for interval in sid.intervals() {
            set.insert_range(&source_id, interval.start(), interval.end().saturating_sub(1));
        }
    }
    set
}

fn parse_gtid_list(mut data: ByteReader<'_>) -> Result<GtidSet> {
    let mut set = GtidSet::default();
    let gtid_count = data.read_uint_le(4)? & 0x0FFF_FFFF;
    for _ in 0..gtid_count {
        let domain = data.read_uint_le(4)?;
        let server_id = data.read_uint_le(4)?;
        let source_id = format!("{domain}-{server_id}").into();
        set.insert(&Gtid { source_id, sequence_number: data.read_uint_le(8)? });
    }
    Ok(set)
}

/// Formats the XID as the XA COMMIT statement does.
fn parse_xa_prepare(mut data: ByteReader<'_>) -> Result<BinlogEvent<'static>> {
    let is_one_phase = data.read_byte()? != 0;
    let format_id = i32::from_le_bytes(data.read_array()?);
    let global_id_length = usize::try_from(data.read_uint_le(4)?)?;
    let branch_id_length = usize::try_from(data.read_uint_le(4)?)?;
    let global_id = hex::encode(data.take(global_id_length)?);
    let branch_id = hex::encode(data.take(branch_id_length)?);
    Ok(if is_one_phase {
        BinlogEvent::Commit
    } else {
        BinlogEvent::XaPrepare(format!("x'{global_id}',x'{branch_id}',{format_id}"))
    })
}

pub(super) fn parse_query(event_type: u8, mut data: ByteReader<'_>) -> Result<Query<'_>> {
    const STATUS_FLAGS: u8 = 0;
    const STATUS_SQL_MODE: u8 = 1;
    const STATUS_AUTO_INCREMENT: u8 = 3;
    const STATUS_CHARSET: u8 = 4;
    const STATUS_CATALOG: u8 = 6;
    const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
    const STRICT_MODES: u64 = 3 << 21;
    const NO_ZERO_IN_DATE: u64 = 1 << 23;
    let _thread_id_and_duration = data.take(8)?;
    let database_length = data.read_byte()?;
    let _error_code = data.take(2)?;
    let status_length = usize::try_from(data.read_uint_le(2)?)?;
    if event_type == types::EXECUTE_LOAD_QUERY {
        data.take(13)?;
    }
    let mut status = ByteReader(data.take(status_length)?);
    let database = String::from_utf8_lossy(data.take(database_length.into())?).into_owned();
    data.read_byte()?;

    // Status variables have a fixed order, and those after the character set are not needed.
    let mut collation = None;
    let mut sql_mode = 0;
    while collation.is_none() && !status.0.is_empty() {
        match status.read_byte()? {
            STATUS_FLAGS | STATUS_AUTO_INCREMENT => {
                status.take(4)?;
            }
            STATUS_SQL_MODE => sql_mode = status.read_uint_le(8)?,
            STATUS_CHARSET => collation = Some(u16::from_le_bytes(status.read_array()?)),
            STATUS_CATALOG => {
                status.read_length_prefixed(1)?;
            }
            _ => break,
        }
    }
    let text = if event_type == types::MARIADB_COMPRESSED_QUERY {
        Cow::Owned(inflate(data.0)?)
    } else {
        Cow::Borrowed(data.0)
    };
    let zeroes_dates = sql_mode & (STRICT_MODES | NO_ZERO_IN_DATE) == NO_ZERO_IN_DATE;
    Ok(Query {
        database,
        text,
        collation,
        zeroes_dates,
        backslash_escapes: sql_mode & NO_BACKSLASH_ESCAPES == 0,
    })
}
