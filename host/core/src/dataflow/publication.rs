//! Passes the rows of the derived tables to their consumers: as changes with each commit, and as chunks on request.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::chunks::apply_chunk;
use super::components::Dataflow;
use super::derived_tables::is_publishable;
use super::dispatch::dispatch_changes;
use super::reevaluation::reevaluate_row;
use crate::derived::{MAX_LIST_BYTES, RowChange};
use crate::ids::DerivedTableId;
use crate::record::{Cause, Change, SourceInfo, Table, TableName};
use crate::row_id::RowId;
use crate::source::{Chunk, ChunkRequest, Continuation, Cursor};

/// The longest time that a changelog waits for re-evaluations, which continuous writes may never let finish.
const MAX_HOLD_TIME: Duration = Duration::from_secs(1);

fn make_source_info(dataflow: &Dataflow) -> SourceInfo {
    SourceInfo { unix_millis: dataflow.get_time().to_unix_millis(), ..SourceInfo::default() }
}

/// Publishes the changed groups of each table that is complete. Call it once, immediately before a commit.
pub fn publish_derived_tables(dataflow: &mut Dataflow) -> Result<()> {
    let ids: Vec<DerivedTableId> = dataflow.derived.iter().map(|table| table.metadata.id).collect();
    let now = dataflow.get_time();
    let held_since = dataflow.publication_held_since.take().unwrap_or(now);
    for id in ids {
        let Some(table) = dataflow.derived.get(id).filter(|table| is_publishable(dataflow, table)) else {
            continue;
        };
        if now < held_since + MAX_HOLD_TIME && awaits_reevaluations(dataflow, &table.definition.table.name) {
            dataflow.publication_held_since = Some(held_since);
        } else {
            publish_table(dataflow, id)?;
        }
    }
    Ok(())
}

/// Whether a changelog reads `table`, and would get rows that reflect only a part of a transaction.
fn awaits_reevaluations(dataflow: &Dataflow, table: &TableName) -> bool {
    let is_changelog = |id| dataflow.subscriptions.get(id).kind.is_changelog();
    dataflow.dependencies.count_invalidations() > 0
        && dataflow.subscriptions.get_attached_ids(table).into_iter().any(is_changelog)
}

fn publish_table(dataflow: &mut Dataflow, id: DerivedTableId) -> Result<()> {
    let Some(state) = dataflow.derived.get_mut(id) else { return Ok(()) };
    let had_oversized_groups = state.metadata.oversized_count > 0;
    let changes = state.publish(&mut dataflow.transaction)?;
    if state.metadata.oversized_count > 0 && !had_oversized_groups {
        tracing::error!(
            limit = MAX_LIST_BYTES,
            "a list aggregate exceeds its size limit; see `rowmill status`"
        );
    }
    if state.metadata.is_loaded {
        let table = Arc::clone(&state.definition.table);
        return dispatch_row_changes(dataflow, &table, &changes);
    }
    // Every consumer is about to scan the table.
    if !state.has_unpublished_groups() {
        state.metadata.is_loaded = true;
        dataflow.progress.restart();
    }
    Ok(())
}

fn get_cause(change: &RowChange) -> Option<Cause> {
    match (&change.before, &change.after) {
        (before, after) if before == after => None,
        (None, _) => Some(Cause::Insert),
        (_, None) => Some(Cause::Delete),
        _ => Some(Cause::Update),
    }
}

fn dispatch_row_changes(dataflow: &mut Dataflow, table: &Arc<Table>, changes: &[RowChange]) -> Result<()> {
    let source_info = &make_source_info(dataflow);
    for id in dataflow.subscriptions.get_attached_ids(&table.name) {
        // Deletes come first, because a new row may produce the key that a deleted row has produced.
        for cause in [Cause::Delete, Cause::Update, Cause::Insert] {
            let mut selected = changes.iter().filter(|change| get_cause(change) == Some(cause)).peekable();
            // Even an empty dispatch makes a held refresh count again, which causes another commit and publication.
            if selected.peek().is_none() {
                continue;
            }
            let events = selected.map(|change| Change {
                cause,
                before: change.before.as_deref(),
                after: change.after.as_deref(),
                source_info,
            });
            dispatch_changes(dataflow, id, table, events)?;
        }
        // A lost run may have written an intermediate value of a group whose changes cancel out. See `restores`.
        if dataflow.is_recovering && dataflow.subscriptions.get(id).kind.is_upsert() {
            let unchanged = changes.iter().filter(|change| get_cause(change).is_none());
            for image in unchanged.filter_map(|change| change.after.as_deref()) {
                reevaluate_row(
                    dataflow,
                    table,
                    &RowId::from_image(id, table, image),
                    Some(image),
                    source_info,
                )?;
            }
        }
    }
    Ok(())
}

/// Reads and applies one chunk for each request of a derived table. Returns whether there was a request.
pub fn serve_derived_chunks(dataflow: &mut Dataflow) -> Result<bool> {
    let requests = dataflow.refreshes.get_derived_requests();
    for request in &requests {
        let chunk = read_chunk(dataflow, request)?;
        apply_chunk(dataflow, &chunk)?;
    }
    Ok(!requests.is_empty())
}

/// A cursor holds the last row key, in hexadecimal digits.
fn read_chunk(dataflow: &Dataflow, request: &ChunkRequest) -> Result<Chunk> {
    let table =
        dataflow.derived.find(&request.table.name).context("a removed derived table is being read")?;
    let after = request.after.as_ref().map(|Cursor(parts)| hex::decode(parts.concat())).transpose()?;
    let page = match &request.filter {
        Some(filter) => {
            let row_keys = filter.values.iter().filter(|&row_key| Some(row_key) > after.as_deref());
            table.get_rows(&dataflow.transaction, row_keys)?
        }
        None => table.scan_rows(&dataflow.transaction, after.as_deref(), request.max_rows)?,
    };
    Ok(Chunk {
        request_id: request.id,
        rows: page.images,
        changed_rows: Default::default(),
        source_info: make_source_info(dataflow),
        is_first: true,
        is_inexact: false,
        continuation: page
            .continues_after
            .map_or(Continuation::End, |row_key| Continuation::After(Cursor(vec![hex::encode(row_key)]))),
        estimated_row_count: None,
    })
}
