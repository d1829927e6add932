//! The state of one subscription.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::derived::is_derived;
use crate::ids::{DerivedTableId, LookupTableKey, RouteIndex, SinkKey, SpecIndex, SubscriptionId};
use crate::record::{Fields, Table, TableName};
use crate::source::Cursor;
use crate::time::Timestamp;

/// The consumer of a table's rows.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "(String, SinkKey)", into = "(String, SinkKey)")]
pub enum Consumer {
    Route {
        name: String,
        sink: SinkKey,
    },
    LookupTable(LookupTableKey),
    ForeignKeyIndex,
    Feeder {
        name: String,
        table: DerivedTableId,
    },
    /// A feeder whose contributions are subtracted and deleted. Its subscription is never reactivated.
    RemovedFeeder(DerivedTableId),
}

impl Consumer {
    /// Returns the derived table that the consumer has contributed to.
    #[inline]
    pub fn get_derived_table(&self) -> Option<DerivedTableId> {
        match *self {
            Self::Feeder { table, .. } | Self::RemovedFeeder(table) => Some(table),
            Self::Route { .. } | Self::LookupTable(_) | Self::ForeignKeyIndex => None,
        }
    }
}

impl From<(String, SinkKey)> for Consumer {
    fn from((name, sink): (String, SinkKey)) -> Self {
        if let Some(table) = sink.to_derived_table() {
            if name.is_empty() { Self::RemovedFeeder(table) } else { Self::Feeder { name, table } }
        } else if sink != SinkKey::default() {
            Self::Route { name, sink }
        } else if name.is_empty() {
            Self::ForeignKeyIndex
        } else {
            Self::LookupTable(LookupTableKey::from_encoding(name))
        }
    }
}

impl From<Consumer> for (String, SinkKey) {
    fn from(consumer: Consumer) -> Self {
        match consumer {
            Consumer::Route { name, sink } => (name, sink),
            Consumer::LookupTable(key) => (key.get_encoding().to_owned(), SinkKey::default()),
            Consumer::ForeignKeyIndex => Default::default(),
            Consumer::Feeder { name, table } => (name, SinkKey::for_derived_table(table)),
            Consumer::RemovedFeeder(table) => (String::new(), SinkKey::for_derived_table(table)),
        }
    }
}

/// The role of a subscription in this run.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum SubscriptionKind {
    /// A route to an index or a table, or a feeder.
    Upsert(RouteIndex),
    /// A route to a stream of events.
    Changelog(RouteIndex),
    LookupTable(SpecIndex),
    ForeignKeyIndex,
    /// The subscription has no consumer in the pipeline.
    #[default]
    Detached,
}

impl SubscriptionKind {
    #[inline]
    pub fn get_route(self) -> Option<RouteIndex> {
        match self {
            Self::Upsert(route) | Self::Changelog(route) => Some(route),
            Self::LookupTable(_) | Self::ForeignKeyIndex | Self::Detached => None,
        }
    }

    pub fn is_upsert(self) -> bool {
        matches!(self, Self::Upsert(_))
    }

    pub fn is_changelog(self) -> bool {
        matches!(self, Self::Changelog(_))
    }
}

/// The states of a refresh. All but `Scan` and `Held` iterate over stored rows, and `after` is the last row key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refresh {
    /// Reading the source. An initial load has nothing to retract.
    Scan {
        after: Option<Cursor>,
        is_initial_load: bool,
    },
    /// Evaluating the images in the output index, instead of scanning the source.
    Replay {
        after: Option<Vec<u8>>,
    },
    /// Counting the outputs of the rows that the scan did not find.
    Count {
        after: Option<Vec<u8>>,
        stale_count: u64,
        total_count: u64,
    },
    /// Too many outputs are stale to retract them without confirmation.
    Held {
        stale_count: u64,
        total_count: u64,
    },
    Retract {
        after: Option<Vec<u8>>,
    },
    /// Evaluating the `RetainedRow`s.
    ReplayRetained {
        after: Option<Vec<u8>>,
    },
}

impl Refresh {
    pub const START_OF_COUNT: Self = Self::Count { after: None, stale_count: 0, total_count: 0 };
    pub const START_OF_RETRACT: Self = Self::Retract { after: None };
}

/// The columns whose values make up a row's id.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct RowIdentity {
    pub column_names: Vec<String>,
    pub is_multiset: bool,
    /// Whether every column still exists with the same type, so that the id can be computed.
    pub is_computable: bool,
    /// The sequence number at which the plugin state was cleared, if it was. Earlier `ReplayRecord`s are obsolete.
    pub state_reset_sequence: Option<i64>,
}

impl RowIdentity {
    fn new(column_names: Vec<String>) -> Self {
        Self { column_names, is_multiset: false, is_computable: true, state_reset_sequence: None }
    }

    /// Whether rows have updated the current plugin state under ids that cannot be computed.
    pub fn hides_applied_rows(&self) -> bool {
        !self.is_computable && self.state_reset_sequence.is_none()
    }
}

/// One consumer's subscription to one table. The order of the stored fields is part of the state format.
#[derive(Serialize, Deserialize)]
pub struct Subscription {
    pub id: SubscriptionId,
    pub consumer: Consumer,
    pub table_name: TableName,
    pub key_names: Vec<String>,
    /// Identifies the version of the consumer that produced the outputs.
    pub fingerprint: u64,
    /// Increased by each refresh.
    pub epoch: u32,
    /// The seed of the body hashes. Incrementing it invalidates every stored hash.
    pub hash_seed: u64,
    pub refresh: Option<Refresh>,
    /// Whether another refresh starts after the current one. Repeated requests are coalesced.
    pub is_refresh_pending: bool,
    /// Whether the table was dropped or the consumer removed. The output entries are kept for `INACTIVE_RETENTION`.
    pub is_inactive: bool,
    /// Whether a cascade arrived during the initial load of this foreign key index, and may not have been propagated.
    pub has_missed_cascade: bool,
    /// Whether this lookup table is not yet ready for lookups.
    pub is_lookup_table_pending: bool,
    pub scanned_row_count: u64,
    /// The reason that this changelog has missed changes. The subscription is paused until a resync.
    pub log_gap: Option<String>,
    /// Whether every row is rewritten after the refresh has retracted the old addresses. After a change of the key's
    /// type, an old address and a new address may be the same row of a target table.
    pub rewrites_after_refresh: bool,

    /// Whether the entries of this foreign key index include the row images.
    pub keeps_images: bool,
    /// The table has no key, and `multiset` gives its rows their ids.
    pub is_multiset: bool,
    /// The time of deactivation. `None` once the stored data of the rows has been removed.
    pub deactivated_at: Option<Timestamp>,
    /// All column names, if `is_multiset`.
    pub multiset_column_names: Vec<String>,
    /// The row identities from before the current refresh, if that refresh changes the row ids.
    pub previous_row_identities: Vec<RowIdentity>,
    /// The epoch that the last TRUNCATE has started. All rows of earlier epochs are deleted.
    pub truncate_epoch: u32,
    /// The reason that the route cannot process the table with its current definition.
    #[serde(skip)]
    pub fault: Option<String>,
    /// The key columns whose values must not be shown.
    #[serde(skip)]
    pub masked_key_names: Vec<String>,
    /// The name of the route that a feeder belongs to.
    #[serde(skip)]
    pub owner: Option<String>,
    #[serde(skip)]
    pub kind: SubscriptionKind,
    /// `None` until the source has sent the table's schema.
    #[serde(skip)]
    pub table: Option<Arc<Table>>,
    #[serde(skip)]
    pub estimated_row_count: Option<u64>,
}

impl Subscription {
    pub fn new(id: SubscriptionId, consumer: Consumer, table_name: TableName) -> Self {
        Self {
            id,
            consumer,
            table_name,
            key_names: Vec::new(),
            fingerprint: 0,
            epoch: 0,
            hash_seed: 0,
            refresh: None,
            is_refresh_pending: false,
            is_inactive: false,
            has_missed_cascade: false,
            is_lookup_table_pending: false,
            scanned_row_count: 0,
            log_gap: None,
            rewrites_after_refresh: false,

            keeps_images: false,
            is_multiset: false,
            deactivated_at: None,
            multiset_column_names: Vec::new(),
            previous_row_identities: Vec::new(),
            truncate_epoch: 0,
            fault: None,
            masked_key_names: Vec::new(),
            owner: None,
            kind: SubscriptionKind::Detached,
            table: None,
            estimated_row_count: None,
        }
    }

    /// Returns the name of the route or, for a feeder, of its owner.
    pub fn get_route_name(&self) -> Option<&str> {
        match &self.consumer {
            Consumer::Route { name, .. } => Some(name),
            Consumer::Feeder { .. } | Consumer::RemovedFeeder(_) => self.owner.as_deref(),
            Consumer::LookupTable(_) | Consumer::ForeignKeyIndex => None,
        }
    }

    #[inline]
    pub fn is_feeder(&self) -> bool {
        self.consumer.get_derived_table().is_some()
    }

    /// Names the table in messages.
    pub fn describe_table(&self) -> String {
        if is_derived(&self.table_name) {
            "the aggregated rows".to_owned()
        } else {
            self.table_name.to_string()
        }
    }

    pub fn get_row_identity(&self) -> RowIdentity {
        let column_names = if self.is_multiset { &self.multiset_column_names } else { &self.key_names };
        RowIdentity { is_multiset: self.is_multiset, ..RowIdentity::new(column_names.clone()) }
    }

    /// Records the row identity of a multiset image that was spooled before a schema change, and so has other columns.
    pub fn record_spooled_image(&mut self, table: &Table, image: &[u8]) {
        let mut fields = Fields::default();
        fields.load(table, image);
        let column_names: Vec<String> = fields.iter().map(|member| member.name.to_owned()).collect();
        if column_names != self.multiset_column_names {
            self.add_previous_identity(RowIdentity { is_multiset: true, ..RowIdentity::new(column_names) });
        }
    }

    pub fn add_previous_identity(&mut self, identity: RowIdentity) {
        if !self.previous_row_identities.contains(&identity) {
            self.previous_row_identities.push(identity);
        }
    }

    pub fn is_lookup_table(&self) -> bool {
        matches!(self.consumer, Consumer::LookupTable(_))
    }

    #[inline]
    pub fn has_output_index(&self) -> bool {
        (!self.key_names.is_empty() || self.is_multiset) && !self.kind.is_changelog()
    }

    /// Whether the subscription writes a query's result to a stream, and so keeps `EmittedKeys`.
    #[inline]
    pub fn is_query_changelog(&self) -> bool {
        self.kind.is_changelog() && is_derived(&self.table_name)
    }

    /// Whether a queued row is read again from its table, not from its stored image.
    pub fn can_reread_by_key(&self) -> bool {
        !self.is_multiset && self.table.as_ref().is_some_and(|table| table.has_fixed_columns)
    }

    /// Whether a refresh is scanning or replaying the table's rows.
    #[inline]
    pub fn is_scanning(&self) -> bool {
        matches!(self.refresh, Some(Refresh::Scan { .. } | Refresh::Replay { .. }))
    }

    /// Whether a scan is due and has no cursor yet.
    pub fn is_at_start_of_scan(&self) -> bool {
        matches!(self.refresh, Some(Refresh::Scan { after: None, .. }))
    }

    #[inline]
    pub fn is_loading(&self) -> bool {
        matches!(self.refresh, Some(Refresh::Scan { is_initial_load: true, .. }))
    }

    pub fn is_held(&self) -> bool {
        matches!(self.refresh, Some(Refresh::Held { .. }))
    }

    pub fn is_retracting(&self) -> bool {
        matches!(self.refresh, Some(Refresh::Retract { .. }))
    }

    /// Whether a refresh is in progress or pending.
    pub fn needs_refresh(&self) -> bool {
        self.refresh.is_some() || self.is_refresh_pending
    }

    pub fn describe_row(&self, row_key: &[u8]) -> String {
        if is_derived(&self.table_name) {
            return format!("the group with the key hash {:016x}", xxh3_64(row_key));
        }
        self.table_name.describe_row(&self.key_names, row_key, |name| {
            self.masked_key_names.iter().any(|masked| masked == name)
        })
    }
}

impl fmt::Display for Subscription {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.describe_table();
        match &self.consumer {
            Consumer::Route { .. } | Consumer::Feeder { .. } | Consumer::RemovedFeeder(_) => {
                match self.get_route_name() {
                    Some(name) => write!(formatter, "{table} for the route `{name}`"),
                    None => write!(formatter, "{table} for a removed query"),
                }
            }
            Consumer::LookupTable(_) if is_derived(&self.table_name) => {
                write!(formatter, "{table} for lookups")
            }
            Consumer::LookupTable(key) => {
                write!(formatter, "{table} for lookups {}", key.get_encoding())
            }
            Consumer::ForeignKeyIndex => write!(formatter, "the foreign keys of {table}"),
        }
    }
}
