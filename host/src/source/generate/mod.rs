//! The `generate` source: seeded pseudorandom rows, for testing a pipeline without a database.

mod settings;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rand::prelude::*;
use rand::rngs::Xoshiro256PlusPlus;
use rowmill_core::record::{
    Cause, DataType, DateTime, ImageBuffer, SourceInfo, Table, TableName, Value, json, pack_member,
};
use rowmill_core::settings::DefaultDatabase;
use rowmill_core::source::{
    Rewind, RowChanges, SchemaChange, Source, SourceBatch, SourceCapabilities, SourceEvent, SourceOffset,
    SourceRequirements, SourceStart, SourceState,
};
pub use settings::SOURCE_TYPE;
use settings::{ColumnGenerator, GenerateSource};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::mysql::format_uuid;
use super::{ChannelClosedError, MAX_BATCH_BYTES};
use crate::check::SourceCheck;
use crate::source::{BatchChannel, NoopSourceHandle, SourceConnector, SourceContext, spawn_source_thread};

const POSITION_KEY: &str = "generated";
/// 2026-01-01T00:00:00Z. Generated times are within one year after it.
const MIN_UNIX_SECONDS: u32 = 1_767_225_600;

pub struct Generator {
    config: GenerateSource,
    /// The routes' tables, which all receive the same rows.
    tables: Vec<Arc<Table>>,
    row_count: u64,
    follows_input: bool,
}

impl SourceConnector for GenerateSource {
    fn get_capabilities(&self) -> SourceCapabilities {
        SourceCapabilities {
            type_name: "generate",
            can_reread: false,
            starts_with_snapshot: false,
            is_shared: false,
            rewind: Rewind::Regenerate,
            default_database: DefaultDatabase::Any,
        }
    }

    fn start(&self, _: &SourceContext, start: SourceStart, batches: BatchChannel) -> Result<Box<dyn Source>> {
        let generator = Generator::open(self, &start.requirements, &start.state)?;
        spawn_source_thread(move || generator.run(&batches))?;
        Ok(Box::new(NoopSourceHandle))
    }

    fn check(&self, _: &mut SourceCheck<'_>) -> Result<()> {
        Ok(())
    }
}

impl Generator {
    pub fn open(
        config: &GenerateSource,
        requirements: &SourceRequirements,
        source_state: &SourceState,
    ) -> Result<Self> {
        let serial_columns =
            config.columns.iter().filter(|(_, column)| matches!(column, ColumnGenerator::Serial));
        let key: Vec<String> = serial_columns.map(|(name, _)| name.clone()).take(1).collect();
        let mut names: Vec<&TableName> =
            requirements.tables.iter().map(|table| &table.pattern.qualified_name).collect();
        names.sort();
        names.dedup();
        let has_lookups = requirements.tables.iter().any(|table| !table.pattern.lookup_columns.is_empty());
        let tables = names
            .into_iter()
            .map(|name| Arc::new(Table::new_schemaless(name.clone(), &key, !has_lookups)))
            .collect();
        let row_count =
            source_state.get(POSITION_KEY).map(|bytes| postcard::from_bytes(bytes)).transpose()?.unwrap_or(0);
        Ok(Self { config: config.clone(), tables, row_count, follows_input: requirements.follows_input })
    }

    /// Blocks the calling thread until all rows are generated or the pipeline stops.
    pub fn run(mut self, batch_sender: &BatchChannel) {
        if let Err(error) = self.generate_rows(batch_sender) {
            let _ = batch_sender.blocking_send(Err(error));
        }
    }

    fn generate_rows(&mut self, batch_sender: &BatchChannel) -> Result<()> {
        let start_time = Instant::now();
        let initial_row_count = self.row_count;
        let rate = self.config.rate.map(|rate| u64::from(rate.get()));
        // Without `count`, a run that does not follow its input generates one second of rows.
        let final_row_count = self
            .config
            .count
            .or(rate.filter(|_| !self.follows_input).map(|rate| initial_row_count + rate))
            .unwrap_or(u64::MAX);
        let mut events: Vec<SourceEvent> = self
            .tables
            .iter()
            .map(|table| SourceEvent::TableSchema(Arc::clone(table), SchemaChange::Unchanged))
            .collect();
        if final_row_count == u64::MAX {
            events.push(SourceEvent::CaughtUp);
        }
        loop {
            let elapsed_millis = u64::try_from(start_time.elapsed().as_millis())?;
            let due_row_count = rate.map_or(final_row_count, |rate| {
                final_row_count.min(initial_row_count + 1 + elapsed_millis * rate / 1000)
            });
            let mut rows = ImageBuffer::default();
            while self.row_count < due_row_count && rows.get_byte_count() < MAX_BATCH_BYTES {
                self.row_count += 1;
                rows.push_with(|out| self.write_row(out))?;
            }
            let unix_millis = jiff::Timestamp::now().as_millisecond();
            let file = Arc::from("generated");
            let source_info =
                SourceInfo { unix_millis, file, position: self.row_count, ..SourceInfo::default() };
            for table in self.tables.iter().filter(|_| !rows.is_empty()) {
                let changes =
                    RowChanges { cause: Cause::Insert, images: rows.iter().collect(), missing_columns: None };
                events.push(SourceEvent::Changes(Arc::clone(table), changes, source_info.clone()));
            }
            if self.row_count >= final_row_count {
                events.push(SourceEvent::Ended);
            }
            if !events.is_empty() {
                let state_changes =
                    vec![(POSITION_KEY.to_owned(), Some(postcard::to_stdvec(&self.row_count)?))];
                let offset = SourceOffset {
                    order: (0, self.row_count),
                    description: format!("row {}", self.row_count),
                    unix_millis: Some(unix_millis),
                    ..SourceOffset::default()
                };
                batch_sender
                    .blocking_send(Ok(SourceBatch {
                        events: std::mem::take(&mut events),
                        state_changes,
                        offset,
                    }))
                    .map_err(|_| ChannelClosedError)?;
            }
            if self.row_count >= final_row_count {
                return Ok(());
            }
            if self.row_count >= due_row_count {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Appends the current row to `out`. A row depends only on the seed and the row number.
    fn write_row(&self, out: &mut Vec<u8>) -> Result<()> {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(xxh3_64_with_seed(
            &self.row_count.to_le_bytes(),
            self.config.seed,
        ));
        let mut object = Vec::with_capacity(256);
        let mut text = String::new();
        for (name, column) in &self.config.columns {
            let value = generate_value(column, self.row_count, &mut rng, &mut text)?;
            pack_member(name, DataType::from_value(value), value, &mut object);
        }
        Value::Object(&object).pack(out);
        Ok(())
    }
}

fn generate_value<'a>(
    column: &'a ColumnGenerator,
    row_number: u64,
    rng: &mut impl Rng,
    text: &'a mut String,
) -> Result<Value<'a>> {
    Ok(match column {
        ColumnGenerator::Serial => Value::Int(i64::try_from(row_number)?),
        ColumnGenerator::Number { range, scale: 0 } => Value::Int(rng.random_range(range.clone())),
        ColumnGenerator::Number { range, scale } => {
            let unscaled = rng.random_range(range.clone());
            *text =
                format!("{}{:02$}", if unscaled < 0 { "-" } else { "" }, unscaled.unsigned_abs(), scale + 1);
            text.insert(text.len() - scale, '.');
            Value::Decimal(text)
        }
        ColumnGenerator::Text { length } => {
            *text = (0..*length).map(|_| char::from(rng.random_range(b'a'..=b'z'))).collect();
            Value::Text(text)
        }
        ColumnGenerator::Uuid => {
            *text = format_uuid(rng.random());
            Value::Text(text)
        }
        ColumnGenerator::Bool => Value::Bool(rng.random()),
        ColumnGenerator::DateTime => {
            Value::DateTime(DateTime::from_epoch(MIN_UNIX_SECONDS + rng.random_range(0..365 * 86_400), 0, 0))
        }
        ColumnGenerator::OneOf(values) => json::read_value(
            serde_json::from_str(values.choose(rng).context("the list of values is empty")?)?,
            text,
        )?,
        ColumnGenerator::OrNull(_) if rng.random_ratio(1, 10) => Value::Null,
        ColumnGenerator::OrNull(column) => generate_value(column, row_number, rng, text)?,
    })
}
