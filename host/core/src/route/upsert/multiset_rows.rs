//! Applies changes to a table without a key, whose rows `multiset` identifies.
//!
//! A scan reassigns the occurrence numbers of equal rows. A row that has already updated plugin state, and that the
//! scan has not yet reached, must have a `ReplayRecord` under its new id. Such *unclaimed* records are stored at the
//! consecutive occurrence numbers that the scan assigns next.

use std::sync::Arc;

use anyhow::Result;

use super::evaluator::UpsertEvaluator;
use super::record_moves::move_record;
use crate::error::{Interruptible, is_completed};
use crate::multiset::RowCount;
use crate::record::{Cause, Change, Table};
use crate::state::ReplayRecord;

impl UpsertEvaluator<'_> {
    /// Applies `change`. An update is a delete and an insert, like a key change. Returns the part that was deferred.
    pub(super) fn apply_multiset_change<'c>(
        &mut self,
        table: &Arc<Table>,
        mut change: Change<'c>,
    ) -> Result<Option<Change<'c>>> {
        if let Some(before) = change.before
            && !is_completed(self.remove_occurrence(table, &mut change, before))?
        {
            return Ok(Some(change));
        }
        if let Some(after) = change.after
            && !is_completed(self.add_occurrence(table, change.cause, after))?
        {
            return Ok(Some(Change { before: None, ..change }));
        }
        Ok(None)
    }

    fn may_have_unclaimed_records(&self, cause: Cause) -> bool {
        cause != Cause::Snapshot && self.route.chain.is_stateful() && self.subscription.is_scanning()
    }

    /// Returns the occurrence numbers of the unclaimed records.
    fn find_unclaimed_records(&self, count: &RowCount) -> Result<std::ops::Range<i64>> {
        let start = count.get_count().max(0);
        let mut end = start;
        while ReplayRecord::load(self.transaction, &count.make_row_id(end))?.is_some() {
            end += 1;
        }
        Ok(start..end)
    }

    fn remove_occurrence(
        &mut self,
        table: &Arc<Table>,
        change: &mut Change<'_>,
        image: &[u8],
    ) -> Interruptible {
        let count = RowCount::load(self.transaction, self.subscription, image)?;
        let row = count.get_last_row();
        let mut last_unclaimed = None;
        if self.may_have_unclaimed_records(change.cause) {
            last_unclaimed =
                self.find_unclaimed_records(&count)?.last().map(|occurrence| count.make_row_id(occurrence));
        }
        // The scan omits a row that is deleted before it is scanned, so that row claims its record here.
        if count.get_count() <= 0
            && let Some(unclaimed) = last_unclaimed.take()
            && ReplayRecord::load(self.transaction, &row)?.is_none()
        {
            move_record(self.transaction, &unclaimed, &row)?;
        }
        self.retract_old_id(table, &row, change)?;
        if let Some(unclaimed) = last_unclaimed {
            move_record(self.transaction, &unclaimed, &row)?;
        }
        count.add(self.transaction, self.subscription, -1);
        Ok(())
    }

    fn add_occurrence(&mut self, table: &Arc<Table>, cause: Cause, image: &[u8]) -> Interruptible {
        let count = RowCount::load(self.transaction, self.subscription, image)?;
        let mut first_free_row = None;
        if self.may_have_unclaimed_records(cause) {
            first_free_row = Some(count.make_row_id(self.find_unclaimed_records(&count)?.end));
        }
        match (count.get_next_row(), first_free_row) {
            (Some(row), first_free_row) => {
                if let Some(free_row) = first_free_row {
                    move_record(self.transaction, &row, &free_row)?;
                }
                self.apply_to_row(table, &row, cause, None, Some(image))?;
            }
            // The row replaces a deleted row in the scan. It updates the state now, and its record is unclaimed.
            (None, Some(free_row)) => {
                let row = count.get_last_row();
                self.apply_to_row(table, &row, cause, None, Some(image))?;
                move_record(self.transaction, &row, &free_row)?;
                self.apply_to_row(table, &row, Cause::Snapshot, None, None)?;
            }
            (None, None) => {}
        }
        count.add(self.transaction, self.subscription, 1);
        Ok(())
    }
}
