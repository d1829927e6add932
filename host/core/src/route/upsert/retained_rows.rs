//! Writes the outputs of deleted rows in a stateful route, and keeps those rows for refreshes and retries.

use std::sync::Arc;

use anyhow::Result;

use super::evaluator::{Evaluation, UpsertEvaluator};
use crate::error::Interruptible;
use crate::outbox::Operation;
use crate::output_index::{self, Write};
use crate::record::{Cause, Table};
use crate::row_id::RowId;
use crate::state::{Invocation, StateMode, StateReads};
use crate::storage::decode_all;
use crate::transform::Rejection;
use crate::write_order::{self, RetainedRow};

impl UpsertEvaluator<'_> {
    /// Writes the output of a delete that has just updated the state, where other rows still produce its address.
    pub(super) fn write_shared_outputs(
        &mut self,
        retained: &RetainedRow,
        encoded_writes: &[u8],
    ) -> Result<()> {
        for write in decode_all::<Write<'_>>(encoded_writes)? {
            let is_active = |other: &RowId| Ok(!self.subscriptions.get(other.get_subscription()).is_inactive);
            if output_index::find_producer(self.transaction, &write.address, 1, is_active)?.is_some() {
                self.write_retained_output(retained, &write)?;
            }
        }
        Ok(())
    }

    /// Retains the row, because replaying the remaining rows does not reproduce its output.
    fn write_retained_output(&mut self, retained: &RetainedRow, write: &Write<'_>) -> Result<()> {
        let target = self.catalog.get_target(write.address.target);
        if write.body.is_some()
            && !write_order::is_superseded(self.transaction, &target, &write.address, retained.sequence)?
        {
            write_order::record_sequence(self.transaction, &target, &write.address, retained.sequence);
            write_order::retain_row(
                self.transaction,
                self.subscription.id,
                &target,
                &write.address,
                retained,
            );
            self.operations.push(&Operation::without_row(self.subscription.id, write.address, write.body));
        }
        Ok(())
    }

    /// Parks a delete that a transform has rejected, so that a retry updates the state.
    pub(super) fn park_delete(&mut self, row: &RowId, image: Vec<u8>, rejection: Rejection) -> Result<()> {
        let retained = RetainedRow { image, cause: Cause::Delete, sequence: 0, reads: StateReads::new() };
        let id = write_order::retain_unapplied_row(self.transaction, self.subscription.id, &retained);
        let description = format!("the delete of {}", self.subscription.describe_row(row.get_row_key()));
        self.park_described_row(&id, description, rejection, Some(&retained.image))
    }

    /// Parks the retained row of a write that the sink has rejected.
    pub(super) fn park_retained_writer(
        &mut self,
        operation: &Operation<'_>,
        rejection: Rejection,
    ) -> Result<()> {
        let target = self.catalog.get_target(operation.address.target);
        match write_order::find_retained_writer(
            self.transaction,
            self.subscription.id,
            &target,
            &operation.address,
        )? {
            Some(id) => self.park_described_row(&id, self.describe_deleted_row(), rejection, None),
            None => Ok(()),
        }
    }

    fn describe_deleted_row(&self) -> String {
        format!("a deleted row of {}", self.subscription.table_name)
    }

    /// Rewrites a retained row's documents, or applies its delete if that is still due. Discards the row if later
    /// changes have overwritten all its documents.
    pub fn replay_retained_row(
        &mut self,
        table: &Arc<Table>,
        id: &RowId,
        retained: &RetainedRow,
    ) -> Interruptible {
        let is_applied = retained.sequence != 0;
        let mode = if is_applied { StateMode::Replay } else { StateMode::Apply };
        let mut invocation =
            Invocation { reads: retained.reads.clone(), ..Invocation::new(retained.cause, mode) };
        let encoded_writes = match self.evaluate(table, None, &mut invocation, &retained.image)? {
            Evaluation::Produced(encoded) => encoded,
            Evaluation::Rejected(rejection) => {
                return Ok(self.park_described_row(
                    id,
                    self.describe_deleted_row(),
                    rejection,
                    Some(&retained.image),
                )?);
            }
            Evaluation::Ignored if is_applied => return Ok(()),
            Evaluation::Ignored => Vec::new(),
        };
        write_order::remove_retained_row(self.transaction, id);
        self.parked.unpark(self.transaction, id)?;
        if is_applied {
            for write in decode_all(&encoded_writes)? {
                self.write_retained_output(retained, &write)?;
            }
        } else if invocation.has_updated_state() {
            let applied = RetainedRow {
                image: retained.image.clone(),
                cause: retained.cause,
                sequence: invocation.sequence,
                reads: invocation.reads,
            };
            self.write_shared_outputs(&applied, &encoded_writes)?;
        }
        Ok(())
    }
}
