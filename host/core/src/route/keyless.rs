//! Applies changes to rows without an id: messages that have no key, and messages of a shared group.
//!
//! Such a change writes what its after image produces, and retracts what only its before image produces.

use std::sync::Arc;

use anyhow::Result;

use super::model::{RejectedRow, describe_keyless_row, make_keyless_invocation, make_keyless_row_id};
use super::upsert::{Evaluation, UpsertEvaluator, infer_outputs};
use crate::error::{Interruptible, is_completed};
use crate::outbox::Operation;
use crate::output_index::{UNKNOWN_HASH, compute_diff};
use crate::parked::StoredChange;
use crate::record::{Change, Table};
use crate::state::{Invocation, StateMode};
use crate::storage::{decode, decode_all, encode_into};
use crate::transform::Rejection;
use crate::write_order;

/// The first byte of an `Operation::row` that holds an encoded change. No packed value starts with this byte.
const CHANGE_TAG: u8 = 0xFF;

#[derive(PartialEq)]
enum Attempt {
    First,
    /// A retry of a parked change. Later changes may have been written in the meantime.
    Retry,
}

/// Applies `change`. Returns the change if it was deferred.
pub fn apply_keyless_change<'c>(
    evaluator: &mut UpsertEvaluator<'_>,
    table: &Arc<Table>,
    change: Change<'c>,
) -> Result<Option<Change<'c>>> {
    let mut stored = StoredChange::new(evaluator.transaction, table, change);
    // If the row's last change was rejected, the target still holds that change's before image.
    let parked_id = stored.before.as_ref().map(|before| make_keyless_row_id(evaluator.subscription, before));
    if let Some(id) = &parked_id
        && let Some(mut parked) = evaluator.parked.get_row(evaluator.transaction, id)?
        && let Some(earlier_before) = parked.changes.pop().and_then(|rejected| rejected.before)
    {
        stored.before = Some(earlier_before);
    }
    let mut rejection = None;
    if !is_completed(
        evaluate_change(evaluator, table, &mut stored, &Attempt::First).map(|found| rejection = found),
    )? {
        return Ok(Some(change));
    }
    if let Some(id) = &parked_id {
        evaluator.parked.unpark(evaluator.transaction, id)?;
    }
    if let Some(rejection) = rejection {
        park_change(evaluator, stored, rejection)?;
    }
    Ok(None)
}

/// Evaluates a parked change again, and parks it again if it is rejected or deferred.
pub fn retry_keyless_change(
    evaluator: &mut UpsertEvaluator<'_>,
    table: &Arc<Table>,
    mut change: StoredChange,
) -> Result<()> {
    let mut rejection = Some(Rejection::new_deferred());
    if !evaluator.route.is_deferred() {
        is_completed(
            evaluate_change(evaluator, table, &mut change, &Attempt::Retry).map(|found| rejection = found),
        )?;
    }
    rejection.map_or(Ok(()), |rejection| park_change(evaluator, change, rejection))
}

/// Parks the change or the row whose `operation` the sink has rejected.
pub fn handle_rejected_operation(
    evaluator: &mut UpsertEvaluator<'_>,
    operation: &Operation<'_>,
    rejection: Rejection,
) -> Result<()> {
    let [CHANGE_TAG, encoded @ ..] = operation.row else {
        return evaluator.handle_rejected_operation(operation, rejection);
    };
    let change: StoredChange = decode(encoded)?;
    let target = evaluator.catalog.get_target(operation.address.target);
    if write_order::is_superseded(evaluator.transaction, &target, &operation.address, change.sequence)? {
        return Ok(());
    }
    park_change(evaluator, change, rejection)
}

fn evaluate_change(
    evaluator: &mut UpsertEvaluator<'_>,
    table: &Arc<Table>,
    change: &mut StoredChange,
    attempt: &Attempt,
) -> Interruptible<Option<Rejection>> {
    let mut invocation = match change.reads.clone() {
        Some(reads) => Invocation { reads, ..Invocation::new(change.cause, StateMode::Replay) },
        None => make_keyless_invocation(evaluator.subscription, table, change.cause),
    };
    let mut replay = Invocation::new(change.cause, StateMode::Replay);
    let before_invocation = if change.after.is_none() { &mut invocation } else { &mut replay };
    let before = change
        .before
        .as_ref()
        .map(|image| evaluator.evaluate(table, None, before_invocation, image))
        .transpose()?;
    let after = change
        .after
        .as_ref()
        .map(|image| evaluator.evaluate(table, None, &mut invocation, image))
        .transpose()?;
    change.reads =
        (invocation.has_updated_state() || invocation.mode == StateMode::Replay).then_some(invocation.reads);

    let writes = match &after {
        Some(Evaluation::Produced(encoded)) => decode_all(encoded)?,
        Some(Evaluation::Rejected(rejection)) => return Ok(Some(rejection.clone())),
        Some(Evaluation::Ignored) => return Ok(None),
        None => Vec::new(),
    };
    let diff = compute_diff(&infer_outputs(before.as_ref())?, writes);
    let mut row = vec![CHANGE_TAG];
    encode_into(change, &mut row);
    let retractions = diff.retractions.iter().map(|retraction| (retraction.address, None));
    for (address, body) in retractions.chain(diff.writes.iter().map(|(write, _)| (write.address, write.body)))
    {
        let target = evaluator.catalog.get_target(address.target);
        if *attempt == Attempt::First
            || !write_order::is_superseded(evaluator.transaction, &target, &address, change.sequence)?
        {
            write_order::record_sequence(evaluator.transaction, &target, &address, change.sequence);
            evaluator.operations.push(&Operation {
                address,
                body,
                hash: UNKNOWN_HASH,
                subscription: evaluator.subscription.id,
                row: &row,
            });
        }
    }
    Ok(None)
}

fn park_change(
    evaluator: &mut UpsertEvaluator<'_>,
    change: StoredChange,
    rejection: Rejection,
) -> Result<()> {
    let image = change.after.as_ref().or(change.before.as_ref()).map_or(&[][..], Vec::as_slice);
    let id = &make_keyless_row_id(evaluator.subscription, image);
    let description = describe_keyless_row(evaluator.subscription, &change);
    let row = RejectedRow { id, description, rejection, changes: vec![change], image: None };
    evaluator.route.park_row(evaluator.transaction, evaluator.parked, evaluator.subscription, row)
}
