//! Updates the contributions of a feeder's rows. Each contribution is stored as the key of one of its row's outputs.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::evaluator::{CurrentRow, UpsertEvaluator};
use crate::derived::get_contribution;
use crate::error::Interruptible;
use crate::ids::TargetId;
use crate::outbox::Address;
use crate::output_index::{self, Output, OutputEntry, UNKNOWN_HASH};
use crate::record::Table;
use crate::route::model::Side;
use crate::row_id::RowId;
use crate::state::{Invocation, StateMode};
use crate::transform::{Rejection, TransformOutcome};

/// A contribution's address belongs to no target.
const NO_TARGET: TargetId = TargetId(0);

impl UpsertEvaluator<'_> {
    /// Replaces the row's contributions. A rejected row keeps its old contributions, and is parked.
    pub(super) fn upsert_feeder_row(
        &mut self,
        table: &Arc<Table>,
        row: CurrentRow<'_>,
        old_entry: Option<&OutputEntry<'_>>,
    ) -> Interruptible {
        let invocation = Invocation::new(row.cause, StateMode::Replay);
        let outcome =
            self.route.transform_row(self.transaction, table, row.image, &invocation, Side::After)?;
        let epoch = self.get_epoch(row, old_entry);
        let image = self.track_row(table, row, epoch, self.route.chain.has_lookups())?;

        let old_outputs = old_entry.map_or(&[][..], |entry| &entry.outputs);
        let definition =
            self.route.settings.derived_table.as_ref().context("a feeder has no derived table")?;
        let new_outputs: Result<Vec<Output<'_>>, Rejection> = match outcome {
            TransformOutcome::Records(record_count) => self.route.records[Side::After as usize]
                [..record_count]
                .iter()
                .map(|record| {
                    let address = Address::for_document(NO_TARGET, get_contribution(record, definition)?);
                    Ok(Output { address, hash: UNKNOWN_HASH })
                })
                .collect(),
            TransformOutcome::Ignored => Ok(old_outputs.to_vec()),
            TransformOutcome::Rejected(rejection) => Err(rejection),
        };
        let (outputs, rejection) = match new_outputs {
            Ok(outputs) => (outputs, None),
            Err(rejection) => (old_outputs.to_vec(), Some(rejection)),
        };

        self.route.counts.output_bytes += output_index::iter_keys(&outputs).map(<[u8]>::len).sum::<usize>();
        let entry = OutputEntry { epoch, is_pending_delete: false, outputs, image: image.as_deref() };
        if old_entry != Some(&entry) {
            self.derived.replace_contributions(
                self.transaction,
                self.subscription.consumer.get_derived_table(),
                row.id,
                output_index::iter_keys(old_outputs),
                output_index::iter_keys(&entry.outputs),
            )?;
            output_index::put_entry(self.transaction, row.id, &entry);
        }
        match rejection {
            Some(rejection) => self.park_row(row.id, rejection, Some(row.image))?,
            None => drop(self.parked.unpark(self.transaction, row.id)?),
        }
        Ok(self.reread_queue.remove(self.transaction, row.id)?)
    }

    pub(super) fn subtract_feeder_row(&mut self, row: &RowId, old_outputs: &[Output<'_>]) -> Result<()> {
        self.derived.replace_contributions(
            self.transaction,
            self.subscription.consumer.get_derived_table(),
            row,
            output_index::iter_keys(old_outputs),
            std::iter::empty(),
        )
    }
}
