//! Converts a row's diff into operations, accounting for other rows that produce the same addresses.

use anyhow::Result;

use crate::catalog::TargetCatalog;
use crate::outbox::{Address, Operation, OperationBuffer};
use crate::output_index::{self, Diff, Output, OutputEntry, Producer, Retraction, UNKNOWN_HASH, Write};
use crate::record::Cause;
use crate::reread_queue::RereadQueue;
use crate::route::model::{DamagedDocument, Route};
use crate::row_id::RowId;
use crate::state::{Invocation, StateMode};
use crate::storage::Transaction;
use crate::subscription::{Subscription, SubscriptionRegistry};
use crate::transform::{Rejection, RejectionOrigin};
use crate::write_order;

const SAME_UNIQUE_KEY: &str =
    "has the same values in the table's unique key; make the record's own key the table's instead";
const SAME_EMPTY_KEY: &str =
    "has the same id, because an empty key is encoded as `\\e`; use `derive-key` with `hash`";
const SAME_KEY_IN_QUERY: &str =
    "gives a result row with the same key; choose an `_id` or a `key` that is unique";
const SAME_KEY_IN_OTHER_TABLE: &str =
    "has the same key in the target; add a column that distinguishes the tables with `derive-key`";
const SAME_KEY_IN_OTHER_ROUTE: &str = "has the same key in the target, through another route; give the routes different \
                                       keys with `derive-key`, or let them share the document with `partial`";
/// The maximum number of producers that are examined to find the row that wrote an address.
const MAX_PARKED_PRODUCERS: usize = 64;

pub(super) struct OperationWriter<'a> {
    pub transaction: &'a mut Transaction,
    pub operations: &'a mut OperationBuffer,
    pub reread_queue: &'a mut RereadQueue,
    pub route: &'a mut Route,
    pub catalog: &'a TargetCatalog,
    pub subscription: &'a Subscription,
    pub subscriptions: &'a SubscriptionRegistry,
}

impl OperationWriter<'_> {
    /// Returns a rejection if another row has written an address of `diff`, and no transform gave both rows that key.
    pub fn find_conflict(&self, row: &RowId, diff: &Diff<'_>) -> Result<Option<Rejection>> {
        let is_pattern = !self.route.settings.tables.is_exact();
        for (write, old_hash) in &diff.writes {
            let has_written = old_hash.is_some_and(|hash| hash != UNKNOWN_HASH);
            let may_conflict = is_pattern
                || (write.address.part.is_none() && (write.is_shared_target || !write.is_key_unambiguous));
            if has_written || !may_conflict {
                continue;
            }
            let Some(conflicting_row) = self.find_conflicting_row(row, write)? else { continue };
            let other = self.subscriptions.get(conflicting_row.get_subscription());
            let conflict = if other.id == self.subscription.id && self.route.settings.owner.is_some() {
                SAME_KEY_IN_QUERY
            } else if other.id == self.subscription.id {
                if write.address.key == br"\e" { SAME_EMPTY_KEY } else { SAME_UNIQUE_KEY }
            } else if other.kind == self.subscription.kind {
                SAME_KEY_IN_OTHER_TABLE
            } else {
                SAME_KEY_IN_OTHER_ROUTE
            };
            let reason = format!("{} {conflict}", other.describe_row(conflicting_row.get_row_key()));
            return Ok(Some(Rejection { reason, origin: RejectionOrigin::AfterOtherRow(conflict) }));
        }
        Ok(None)
    }

    fn find_conflicting_row(&self, row: &RowId, write: &Write<'_>) -> Result<Option<RowId>> {
        let max_rows = if write.is_key_unambiguous { 2 } else { MAX_PARKED_PRODUCERS };
        for address in self.catalog.get_target(write.address.target).iter_aliases(write.address) {
            let is_conflicting = |other_row: &RowId| {
                let other = self.subscriptions.get(other_row.get_subscription());
                let may_conflict = if other.id == self.subscription.id {
                    !write.is_key_unambiguous && other_row != row
                } else {
                    !other.is_inactive && (address.part.is_none() || other.kind == self.subscription.kind)
                };
                Ok(may_conflict && output_index::has_written(self.transaction, other_row, &address)?)
            };
            if let found @ Some(_) =
                output_index::find_producer(self.transaction, &address, max_rows, is_conflicting)?
            {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Removes from `diff` the writes that would overwrite a later change of another row. The row still
    /// produces their addresses.
    #[inline]
    pub fn skip_superseded_writes(
        &mut self,
        row: &RowId,
        diff: &mut Diff<'_>,
        invocation: &Invocation,
    ) -> Result<()> {
        if invocation.sequence == 0 && !diff.writes.iter().any(|(write, _)| write.has_derived_key) {
            return Ok(());
        }
        for (write, old_hash) in std::mem::take(&mut diff.writes) {
            if self.claim_write(row, &write, invocation)? {
                diff.writes.push((write, old_hash));
            } else {
                output_index::add_producer(self.transaction, &write.address, row);
            }
        }
        Ok(())
    }

    /// Returns whether `write` is the latest for its address, and if so records it as the latest.
    fn claim_write(&mut self, row: &RowId, write: &Write<'_>, invocation: &Invocation) -> Result<bool> {
        let target = self.catalog.get_target(write.address.target);
        if invocation.sequence != 0 {
            if invocation.mode != StateMode::Apply
                && write_order::is_superseded(self.transaction, &target, &write.address, invocation.sequence)?
            {
                return Ok(false);
            }
            write_order::record_sequence(self.transaction, &target, &write.address, invocation.sequence);
        } else if write.has_derived_key && matches!(invocation.cause, Cause::Insert | Cause::Update) {
            write_order::set_last_writer(self.transaction, &target, &write.address, row);
        } else if write.has_derived_key {
            let last_writer = write_order::get_last_writer(self.transaction, &target, &write.address)?;
            return Ok(last_writer.is_none_or(|writer| {
                writer == *row || self.subscriptions.get(writer.get_subscription()).is_inactive
            }));
        }
        Ok(true)
    }

    /// Queues the diff's operations, and stores the row's entry. The remaining producers of the retracted
    /// addresses are queued to write them again.
    #[inline]
    pub fn send_diff(
        &mut self,
        row: &RowId,
        cause: Cause,
        diff: &Diff<'_>,
        old_entry: Option<&OutputEntry<'_>>,
        new_entry: Option<&OutputEntry<'_>>,
    ) -> Result<()> {
        for retraction in &diff.retractions {
            output_index::remove_producer(self.transaction, &retraction.address, row);
        }
        let mut rewrites = Vec::new();
        for retraction in &diff.retractions {
            rewrites.extend(self.send_retraction(row, cause, retraction, &diff.outputs)?);
        }
        for (write, old_hash) in &diff.writes {
            if old_hash.is_none() || old_entry.is_none() {
                output_index::add_producer(self.transaction, &write.address, row);
            }
            self.operations.push(&Operation::for_row(row, write.address, write.body, write.hash));
        }
        if let Some(entry) = new_entry.filter(|_| new_entry != old_entry) {
            output_index::put_entry(self.transaction, row, entry);
        }
        for (producer, address) in &rewrites {
            output_index::invalidate_hash(self.transaction, producer, address)?;
            self.reread_queue.push(self.transaction, producer)?;
        }
        Ok(())
    }

    /// Queues the retraction, unless another row produces its address. Returns the rows and addresses to rewrite.
    fn send_retraction<'a>(
        &mut self,
        row: &RowId,
        cause: Cause,
        retraction: &Retraction<'a>,
        new_outputs: &[Output<'_>],
    ) -> Result<Vec<(RowId, Address<'a>)>> {
        let target = self.catalog.get_target(retraction.address.target);
        let mut remaining: Vec<(Producer, Address<'a>)> = Vec::new();
        for address in target.iter_aliases(retraction.address) {
            let producers = output_index::find_affected_producers(self.transaction, &address, row, |id| {
                !self.subscriptions.get(id).is_inactive
            })?;
            remaining.extend(producers.into_iter().map(|producer| (producer, address)));
        }
        if !remaining.iter().any(|(producer, _)| producer.is_exact_address_match) {
            self.operations.push(&Operation::for_row(row, retraction.address, None, UNKNOWN_HASH));
            write_order::forget_address(
                self.transaction,
                self.subscription.id,
                &target,
                &retraction.address,
            )?;
            self.record_damage(&retraction.address, new_outputs);
        }
        // A delete record retracts at each evaluation, so two such rows would requeue each other indefinitely.
        if !retraction.was_produced && cause == Cause::Rerun {
            return Ok(Vec::new());
        }
        let mut rewrites = Vec::new();
        for (producer, address) in remaining {
            let mut writer = producer.row;
            if producer.is_exact_address_match && address.target == target.id {
                let is_remaining = |last_writer: &RowId| {
                    last_writer != row && !self.subscriptions.get(last_writer.get_subscription()).is_inactive
                };
                writer = write_order::get_last_writer(self.transaction, &target, &address)?
                    .filter(is_remaining)
                    .unwrap_or(writer);
                write_order::set_last_writer(self.transaction, &target, &address, &writer);
            }
            rewrites.push((writer, address));
        }
        Ok(rewrites)
    }

    /// Marks a document as damaged if the undo of the retracted part may match live parts. That can happen when the
    /// fields that identify parts change.
    fn record_damage(&mut self, retracted: &Address<'_>, new_outputs: &[Output<'_>]) {
        let Some(part) = retracted.part else { return };
        let is_renamed_part = |output: &Output<'_>| {
            output.address.get_document() == retracted.get_document()
                && output.address.part.is_some_and(|new| new.name != part.name)
        };
        if self.subscription.refresh.is_some() || new_outputs.iter().any(is_renamed_part) {
            let document = DamagedDocument {
                subscription: self.subscription.id,
                target: retracted.target,
                key: retracted.key.to_vec(),
            };
            self.route.damaged_documents.insert(document);
        }
    }
}
