//! The dead-letter store: rows that a transform or a sink has rejected, and messages that could not be
//! decoded. Sole owner of `Keyspace::ParkedRows` and `Keyspace::MalformedMessages`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::ids::SubscriptionId;
use crate::record::{Cause, Change, SourceInfo, Table};
use crate::row_id::RowId;
use crate::state::StateReads;
use crate::status::ParkedRowStatus;
use crate::storage::{Keyspace, Transaction, decode, encode};
use crate::subscription::{Subscription, SubscriptionRegistry};

/// The maximum number of parked rows per subscription, and of malformed messages, that are logged.
const MAX_LOGGED: usize = 20;

/// A change whose images include the column names, so that it stays readable after a schema change.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredChange {
    pub cause: Cause,
    #[serde(with = "serde_bytes")]
    pub before: Option<Vec<u8>>,
    #[serde(with = "serde_bytes")]
    pub after: Option<Vec<u8>>,
    pub source_info: SourceInfo,
    /// The change's sequence number, which also increases across restarts.
    pub sequence: i64,
    /// The plugin state values that the change read. `None` until the change has updated the state.
    pub reads: Option<StateReads>,
}

impl StoredChange {
    pub fn new(transaction: &mut Transaction, table: &Table, change: Change<'_>) -> Self {
        Self {
            cause: change.cause,
            before: change.before.map(|image| table.to_named_image(image)),
            after: change.after.map(|image| table.to_named_image(image)),
            source_info: change.source_info.clone(),
            sequence: transaction.next_sequence(),
            reads: None,
        }
    }

    pub fn as_change(&self) -> Change<'_> {
        Change {
            cause: self.cause,
            before: self.before.as_deref(),
            after: self.after.as_deref(),
            source_info: &self.source_info,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ParkedRow {
    /// Names the row in messages.
    pub description: String,
    pub reason: String,
    /// The reason without any of the row's data.
    pub summary: String,
    /// The rejected change and the changes queued after it, if the subscription has no output index.
    pub changes: Vec<StoredChange>,
}

impl ParkedRow {
    /// Returns the amount that the row counts against `limits.parked`.
    fn get_weight(&self) -> usize {
        self.changes.len().max(1)
    }
}

#[derive(Serialize, Deserialize)]
struct MalformedMessage {
    source_info: SourceInfo,
    reason: String,
    #[serde(with = "serde_bytes")]
    message: Vec<u8>,
}

fn describe_message(source_info: &SourceInfo) -> String {
    format!("the message at offset {} of {}", source_info.position, source_info.file)
}

#[derive(Default)]
struct Counts {
    weight: usize,
    rows_by_summary: BTreeMap<String, usize>,
}

pub struct ParkedRowStore {
    limit: usize,
    /// The counts of each subscription that has parked rows.
    counts: BTreeMap<SubscriptionId, Counts>,
    /// The paused subscriptions, each with a reason that has no row data.
    pause_reasons: BTreeMap<SubscriptionId, String>,
    /// The rows that this process has stored with `postpone`.
    postponed_rows: BTreeSet<RowId>,
    malformed_count: usize,
}

impl ParkedRowStore {
    pub fn open(transaction: &Transaction, limit: usize) -> Result<Self> {
        let malformed_count = transaction.scan(Keyspace::MalformedMessages, &[]).count();
        let mut store = Self {
            limit,
            counts: BTreeMap::new(),
            pause_reasons: BTreeMap::new(),
            postponed_rows: BTreeSet::new(),
            malformed_count,
        };
        for item in transaction.scan(Keyspace::ParkedRows, &[]) {
            let (key, value) = item?;
            store.add_to_counts(RowId::from_bytes(&key).get_subscription(), &decode(&value)?);
        }
        Ok(store)
    }

    fn add_to_counts(&mut self, id: SubscriptionId, parked: &ParkedRow) {
        let counts = self.counts.entry(id).or_default();
        counts.weight += parked.get_weight();
        *counts.rows_by_summary.entry(parked.summary.clone()).or_default() += 1;
    }

    fn subtract_from_counts(&mut self, id: SubscriptionId, parked: &ParkedRow) {
        let Some(counts) = self.counts.get_mut(&id) else { return };
        counts.weight -= parked.get_weight();
        match counts.rows_by_summary.get_mut(&parked.summary) {
            Some(row_count) if *row_count > 1 => *row_count -= 1,
            _ => drop(counts.rows_by_summary.remove(&parked.summary)),
        }
        if counts.weight == 0 {
            self.counts.remove(&id);
        }
    }

    /// Counts the subscription's parked rows. A row with stored changes counts once per change.
    #[inline]
    pub fn count(&self, id: SubscriptionId) -> usize {
        self.counts.get(&id).map_or(0, |counts| counts.weight)
    }

    /// Each `ParkedRow::summary`, with its number of rows.
    pub fn iter_summaries(&self, id: SubscriptionId) -> impl Iterator<Item = (&String, &usize)> {
        self.counts.get(&id).into_iter().flat_map(|counts| &counts.rows_by_summary)
    }

    #[inline]
    pub fn is_paused(&self, id: SubscriptionId) -> bool {
        self.pause_reasons.contains_key(&id)
    }

    pub fn get_pause_reason(&self, id: SubscriptionId) -> Option<&String> {
        self.pause_reasons.get(&id)
    }

    /// Pauses the subscription. `detail` is logged, and may contain row data. `summary` must not.
    pub fn pause(&mut self, subscription: &Subscription, detail: &str, summary: String) {
        if self.pause_reasons.insert(subscription.id, summary).is_none() {
            tracing::error!(
                route = subscription.get_route_name(), table = %subscription.describe_table(), reason = detail,
                "the route is paused for a table; correct the cause, then reload the plugin, run `rowmill parked --retry` or start again"
            );
        }
    }

    pub fn resume(&mut self, id: SubscriptionId) {
        self.pause_reasons.remove(&id);
    }

    pub fn resume_all(&mut self) {
        self.pause_reasons.clear();
    }

    /// Stores a row that has yet to be evaluated, without logging it or pausing.
    pub fn postpone(&mut self, transaction: &mut Transaction, row: &RowId, parked: &ParkedRow) -> Result<()> {
        self.store_row(transaction, row, parked)?;
        self.postponed_rows.insert(row.clone());
        Ok(())
    }

    /// Removes the subscription's postponed rows, and returns them with the oldest change first.
    pub fn unpark_postponed(
        &mut self,
        transaction: &mut Transaction,
        id: SubscriptionId,
    ) -> Result<Vec<(RowId, ParkedRow)>> {
        let ids: Vec<RowId> =
            self.postponed_rows.iter().filter(|row| row.get_subscription() == id).cloned().collect();
        let mut rows = Vec::new();
        for row in ids {
            if let Some(parked) = self.unpark(transaction, &row)? {
                rows.push((row, parked));
            }
        }
        rows.sort_by_key(|(_, parked)| parked.changes.first().map(|change| change.sequence));
        Ok(rows)
    }

    /// Stores `parked` under `row`. Returns whether the row was already parked for the same reason.
    fn store_row(&mut self, transaction: &mut Transaction, row: &RowId, parked: &ParkedRow) -> Result<bool> {
        let is_repeated =
            self.unpark(transaction, row)?.is_some_and(|earlier| earlier.reason == parked.reason);
        transaction.put(Keyspace::ParkedRows, row.as_bytes(), &encode(parked));
        self.add_to_counts(row.get_subscription(), parked);
        Ok(is_repeated)
    }

    /// Parks `row`, and pauses the subscription if its parked rows then exceed the limit.
    pub fn park(
        &mut self,
        transaction: &mut Transaction,
        subscription: &Subscription,
        row: &RowId,
        parked: &ParkedRow,
    ) -> Result<()> {
        let is_repeated = self.store_row(transaction, row, parked)?;
        let count = self.count(subscription.id);
        if count <= MAX_LOGGED && !is_repeated {
            tracing::warn!(
                route = subscription.get_route_name(),
                "parked {}: {}",
                parked.description,
                parked.reason
            );
        }
        if count > self.limit {
            let cause = format!("over {} rows are parked (`limits.parked`); the last is", self.limit);
            self.pause(
                subscription,
                &format!("{cause} {}: {}", parked.description, parked.reason),
                format!("{cause} for: {}", parked.summary),
            );
        }
        Ok(())
    }

    #[inline]
    pub fn unpark(&mut self, transaction: &mut Transaction, row: &RowId) -> Result<Option<ParkedRow>> {
        let Some(parked) = self.get_row(transaction, row)? else { return Ok(None) };
        transaction.remove(Keyspace::ParkedRows, row.as_bytes());
        self.postponed_rows.remove(row);
        self.subtract_from_counts(row.get_subscription(), &parked);
        Ok(Some(parked))
    }

    #[inline]
    pub fn get_row(&self, transaction: &Transaction, row: &RowId) -> Result<Option<ParkedRow>> {
        if !self.counts.contains_key(&row.get_subscription()) {
            return Ok(None);
        }
        transaction.get(Keyspace::ParkedRows, row.as_bytes())?.map(|stored| decode(&stored)).transpose()
    }

    /// Reads the subscription's parked rows in key order.
    pub fn read_rows(
        &self,
        transaction: &Transaction,
        id: SubscriptionId,
    ) -> Result<Vec<(RowId, ParkedRow)>> {
        if !self.counts.contains_key(&id) {
            return Ok(Vec::new());
        }
        let mut rows = Vec::new();
        for item in transaction.scan(Keyspace::ParkedRows, &id.0.to_be_bytes()) {
            let (key, value) = item?;
            rows.push((RowId::from_bytes(&key), decode(&value)?));
        }
        Ok(rows)
    }

    /// Removes all of the subscription's rows, and returns them with the oldest change first.
    pub fn unpark_all(
        &mut self,
        transaction: &mut Transaction,
        id: SubscriptionId,
    ) -> Result<Vec<(RowId, ParkedRow)>> {
        let mut rows = self.read_rows(transaction, id)?;
        for (row, _) in &rows {
            self.postponed_rows.remove(row);
            transaction.remove(Keyspace::ParkedRows, row.as_bytes());
        }
        self.counts.remove(&id);
        rows.sort_by_key(|(_, parked)| parked.changes.first().map(|change| change.sequence));
        Ok(rows)
    }

    pub fn count_malformed(&self) -> usize {
        self.malformed_count
    }

    /// Parks a malformed message. Fails if the number of malformed messages then exceeds the limit.
    pub fn park_message(
        &mut self,
        transaction: &mut Transaction,
        source_info: &SourceInfo,
        reason: &str,
        message: &[u8],
    ) -> Result<()> {
        let key = [source_info.file.as_bytes(), &[0], &source_info.position.to_be_bytes()].concat();
        if transaction.get(Keyspace::MalformedMessages, &key)?.is_none() {
            self.malformed_count += 1;
        }
        ensure!(
            self.malformed_count <= self.limit,
            "over {} messages cannot be decoded; the last is {}: {reason}\n  \
             fix: check the source's `format`; or list them with `rowmill parked`, and drop them with its --discard",
            self.limit,
            describe_message(source_info)
        );
        if self.malformed_count <= MAX_LOGGED {
            tracing::warn!("parked {}: {}", describe_message(source_info), reason.escape_debug());
        }
        let malformed = MalformedMessage {
            source_info: source_info.clone(),
            reason: reason.to_owned(),
            message: message.to_vec(),
        };
        transaction.put(Keyspace::MalformedMessages, &key, &encode(&malformed));
        Ok(())
    }

    pub fn discard_malformed(&mut self, transaction: &mut Transaction) -> Result<()> {
        self.malformed_count = 0;
        transaction.remove_all(Keyspace::MalformedMessages, &[])
    }

    /// Lists the malformed messages, and the parked rows of the active subscriptions.
    pub fn list_all(
        &self,
        transaction: &Transaction,
        subscriptions: &SubscriptionRegistry,
    ) -> Result<Vec<ParkedRowStatus>> {
        let mut rows = Vec::new();
        for item in transaction.scan(Keyspace::MalformedMessages, &[]) {
            let MalformedMessage { source_info, reason, message } = decode(&item?.1)?;
            rows.push(ParkedRowStatus {
                route: None,
                row: describe_message(&source_info),
                reason,
                message: Some(String::from_utf8_lossy(&message).into_owned()),
            });
        }
        for subscription in subscriptions.iter_active() {
            for (_, parked) in self.read_rows(transaction, subscription.id)? {
                rows.push(ParkedRowStatus {
                    route: subscription.get_route_name().map(str::to_owned),
                    row: parked.description,
                    reason: parked.reason,
                    message: None,
                });
            }
        }
        Ok(rows)
    }
}
