//! The multiset subscriptions whose last snapshot may have undercounted duplicates, and the change rate of their tables.
//!
//! A snapshot is inexact if its table never stopped changing. Another snapshot corrects the counts, but it reads the
//! whole table, so it starts only when the change rate is low enough for it to be exact.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use crate::ids::SubscriptionId;
use crate::storage::{MetaKey, Transaction};
use crate::time::Timestamp;

const MEASUREMENT_INTERVAL: Duration = Duration::from_secs(1);
/// A table is idle if it has at most this many changes in one `MEASUREMENT_INTERVAL`.
const MAX_IDLE_CHANGE_COUNT: u64 = 10;

#[derive(Default)]
struct Measurement {
    started_at: Option<Timestamp>,
    change_count: u64,
    is_from_earlier_run: bool,
}

/// Sole owner of `MetaKey::InexactSnapshots`.
pub struct InexactSnapshots {
    measurements: BTreeMap<SubscriptionId, Measurement>,
}

impl InexactSnapshots {
    pub fn open(transaction: &Transaction) -> Result<Self> {
        let ids: Vec<SubscriptionId> = transaction.load(MetaKey::InexactSnapshots)?.unwrap_or_default();
        let make_entry = |id| (id, Measurement { is_from_earlier_run: true, ..Measurement::default() });
        Ok(Self { measurements: ids.into_iter().map(make_entry).collect() })
    }

    pub fn get_ids(&self) -> Vec<SubscriptionId> {
        self.measurements.keys().copied().collect()
    }

    pub fn insert(&mut self, transaction: &mut Transaction, id: SubscriptionId) {
        self.measurements.insert(id, Measurement::default());
        transaction.save(MetaKey::InexactSnapshots, &self.get_ids());
    }

    pub fn remove(&mut self, transaction: &mut Transaction, id: SubscriptionId) {
        if self.measurements.remove(&id).is_some() {
            transaction.save(MetaKey::InexactSnapshots, &self.get_ids());
        }
    }

    #[inline]
    pub fn count_changes(&mut self, id: SubscriptionId, change_count: u64) {
        if let Some(measurement) = self.measurements.get_mut(&id) {
            measurement.change_count += change_count;
        }
    }

    pub fn is_from_earlier_run(&self, id: SubscriptionId) -> bool {
        self.measurements.get(&id).is_some_and(|measurement| measurement.is_from_earlier_run)
    }

    /// Starts the next measurement if the current one is complete. Returns whether that one shows an idle table.
    pub fn detect_idle_table(&mut self, id: SubscriptionId, now: Timestamp) -> bool {
        let Some(measurement) = self.measurements.get_mut(&id) else { return false };
        if now.duration_since(*measurement.started_at.get_or_insert(now)) < MEASUREMENT_INTERVAL {
            return false;
        }
        measurement.started_at = Some(now);
        std::mem::take(&mut measurement.change_count) <= MAX_IDLE_CHANGE_COUNT
    }
}
