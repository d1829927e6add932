//! Buffers a transaction's changes until it commits: in memory up to a limit, then in a temporary file.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;
use rowmill_core::record::Table;
use rowmill_core::source::RowChanges;

const MAX_MEMORY_BYTES: usize = 4 << 20;

/// One row event.
pub struct SpooledEvent {
    /// The index among all row events of the transaction, including those of unwatched tables.
    pub index: u64,
    pub table: Arc<Table>,
    pub changes: RowChanges,
}

#[derive(Default)]
pub struct Spool {
    /// The events that follow those in `spill_file`.
    memory_events: Vec<SpooledEvent>,
    memory_bytes: usize,
    spill_file: Option<SpillFile>,
    savepoints: HashMap<String, u64>,
    /// Sorted, disjoint index ranges of the events that were rolled back.
    rolled_back_ranges: Vec<std::ops::Range<u64>>,
}

struct SpillFile {
    /// An anonymous temporary file, so that a crash leaves no file behind.
    writer: BufWriter<File>,
    event_count: usize,
    tables: Vec<Arc<Table>>,
}

impl Spool {
    pub fn is_empty(&self) -> bool {
        self.memory_events.is_empty() && self.spill_file.is_none()
    }

    /// Adds `event`. The last event stays in memory, because spilling it would only add copies of a large row.
    pub fn push(&mut self, event: SpooledEvent, directory: &Path) -> Result<()> {
        self.spill_if_larger_than(MAX_MEMORY_BYTES, directory)?;
        self.memory_bytes += event.changes.images.get_byte_count() + size_of::<SpooledEvent>();
        self.memory_events.push(event);
        Ok(())
    }

    pub fn spill_if_larger_than(&mut self, max_bytes: usize, directory: &Path) -> Result<()> {
        if self.memory_bytes > max_bytes {
            self.spill_to_file(directory)
                .with_context(|| format!("cannot spool a large transaction in {}", directory.display()))?;
        }
        Ok(())
    }

    fn spill_to_file(&mut self, directory: &Path) -> Result<()> {
        let spill_file = match &mut self.spill_file {
            Some(spill_file) => spill_file,
            None => {
                let writer = BufWriter::with_capacity(64 << 10, tempfile::tempfile_in(directory)?);
                self.spill_file.insert(SpillFile { writer, event_count: 0, tables: Vec::new() })
            }
        };
        for SpooledEvent { index, table, changes } in self.memory_events.drain(..) {
            let table_index =
                match spill_file.tables.iter().position(|existing| Arc::ptr_eq(existing, &table)) {
                    Some(table_index) => table_index,
                    None => {
                        spill_file.tables.push(table);
                        spill_file.tables.len() - 1
                    }
                };
            let bytes = postcard::to_stdvec(&(index, table_index, changes))?;
            spill_file.writer.write_all(&bytes.len().to_ne_bytes())?;
            spill_file.writer.write_all(&bytes)?;
            spill_file.event_count += 1;
        }
        self.memory_bytes = 0;
        Ok(())
    }

    /// Records the savepoint `name` at `next_index`, the index of the next row event.
    pub fn set_savepoint(&mut self, name: String, next_index: u64) {
        self.savepoints.insert(name, next_index);
    }

    /// Discards the events since the savepoint `name`, or all events if `name` is unknown: a savepoint set
    /// before the transaction's first event is not logged.
    pub fn roll_back_to(&mut self, name: &str, next_index: u64) {
        let start_index = self.savepoints.get(name).copied().unwrap_or(0);
        self.rolled_back_ranges
            .truncate(self.rolled_back_ranges.partition_point(|range| range.start < start_index));
        self.rolled_back_ranges.push(start_index..next_index);
    }

    pub fn into_events(self) -> Result<impl Iterator<Item = Result<SpooledEvent>>> {
        let spilled_events = self.spill_file.map(|SpillFile { writer, event_count, tables }| {
            let mut reader = BufReader::with_capacity(64 << 10, writer.into_inner()?);
            reader.rewind()?;
            anyhow::Ok((0..event_count).map(move |_| {
                let mut length = [0; size_of::<usize>()];
                reader.read_exact(&mut length)?;
                let mut bytes = vec![0; usize::from_ne_bytes(length)];
                reader.read_exact(&mut bytes)?;
                let (index, table_index, changes): (u64, usize, RowChanges) = postcard::from_bytes(&bytes)?;
                Ok(SpooledEvent { index, table: Arc::clone(&tables[table_index]), changes })
            }))
        });
        let rolled_back_ranges = self.rolled_back_ranges;
        let is_rolled_back = move |index: u64| {
            let range_index = rolled_back_ranges.partition_point(|range| range.end <= index);
            rolled_back_ranges.get(range_index).is_some_and(|range| range.contains(&index))
        };
        let events =
            spilled_events.transpose()?.into_iter().flatten().chain(self.memory_events.into_iter().map(Ok));
        Ok(events.filter(move |event| !event.as_ref().is_ok_and(|event| is_rolled_back(event.index))))
    }
}
