//! The transforms' access to lookup tables during one evaluation.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::table::{LookupDeclaration, LookupId, LookupTable};
use crate::record::{ANY_TEXT_HASH, Cause, Coercion, Fields, Operand, Record, Value, check_constant};
use crate::storage::{Keyspace, StoredBytes, Transaction, get_slot};

const MAX_CACHED_HEADS: usize = 4096;
/// The maximum total size of the lookup keys of one evaluation.
const MAX_LOOKUP_KEY_BYTES: usize = 16 << 20;

/// A declared lookup, with its lookup tables.
#[derive(Clone)]
pub struct LookupBinding {
    pub declaration: LookupDeclaration,
    /// Keyed by database, or by the empty string without a `database_pattern`. The first table has no coercions. There
    /// is no entry while the source table is missing or cannot be looked up.
    pub tables: BTreeMap<String, Vec<BoundTable>>,
}

#[derive(Clone)]
pub struct BoundTable {
    pub table: Arc<LookupTable>,
    /// Whether the table is loaded. Until then, lookups return no rows.
    pub is_ready: bool,
}

impl LookupBinding {
    /// Returns the lookup tables that the rows of `database` use.
    #[inline]
    pub fn get_tables(&self, database: &str) -> &[BoundTable] {
        let tables = match self.declaration.database_pattern {
            Some(_) => self.tables.get(database),
            None => self.tables.values().next(),
        };
        tables.map_or(&[], Vec::as_slice)
    }

    fn load_row(&self, table: &LookupTable, image: &[u8], row: &mut Record) -> Result<()> {
        row.load(&table.row_schema, Cause::Rerun, image);
        // The table may also store the columns of other lookups.
        if let Some(columns) = &self.declaration.columns
            && self.declaration.columns != table.declaration.columns
        {
            row.fields.select(columns);
        }
        if let Some(name) = row.fields.find_invalid_text() {
            bail!(
                "`{name}` of a row of {} holds bytes that are not text in its character set",
                table.row_schema.name
            );
        }
        Ok(())
    }
}

/// A lookup that coerces its columns to other types, and so needs a separate lookup table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("a lookup table is being loaded")]
pub struct CoercedLookup {
    pub id: LookupId,
    pub coercions: Vec<Coercion>,
}

/// The query that `LookupContext::visit_rows` executes.
pub struct PreparedLookup {
    binding_index: usize,
    table_index: usize,
    /// The offset of the lookup key in `LookupContext::lookup_keys`.
    key_start: usize,
    spellings: Vec<u8>,
}

#[derive(Default)]
pub struct LookupContext {
    /// The engine's transaction, during an evaluation.
    pub(crate) transaction: Option<Transaction>,
    pub(crate) bindings: Arc<[LookupBinding]>,
    /// The index in `bindings` of the running transform's first lookup.
    pub(crate) first_binding_index: usize,
    /// The keys of the evaluation's lookups, concatenated.
    pub(crate) lookup_keys: Vec<u8>,
    /// If `Some`, collects the table and the packed values of each lookup.
    pub recorded_lookups: Option<Vec<(Arc<LookupTable>, Vec<u8>)>>,
    /// A lookup whose coerced table is missing. If set, the evaluation's outcome is discarded.
    pub(crate) missing_table: Option<CoercedLookup>,
    /// The database of the source row.
    pub(crate) database: String,
    /// The committed group heads, keyed by slot.
    cached_heads: HashMap<Vec<u8>, Option<StoredBytes>>,
    /// The `Transaction::get_seal_count` that `cached_heads` is valid for.
    seal_count: u64,
}

fn get_binding<'a>(
    bindings: &'a [LookupBinding],
    index: usize,
    database: &str,
) -> Result<(&'a LookupBinding, &'a [BoundTable])> {
    let binding = bindings.get(index).context("a lookup handle did not come from `prepare`")?;
    let tables = binding.get_tables(database);
    ensure!(!tables.is_empty(), "the table {} is not loaded", binding.declaration.table);
    Ok((binding, tables))
}

/// Converts each operand for its column, as a comparison in SQL does.
fn convert_operands(table: &LookupTable, operands: &mut [Operand<'_>]) -> Result<()> {
    let has_fields = operands.iter().any(|operand| !operand.is_constant);
    for ((column, _), operand) in table.lookup_columns.iter().zip(operands) {
        // If any operand is a record's field, the constants come from the settings, so validate them.
        if has_fields {
            check_constant(column.data_type, operand)
                .map_err(|error| anyhow!("`{}` {error}", column.name))?;
        }
        *operand = operand.convert_constant_for(column.data_type);
    }
    Ok(())
}

fn has_matching_spellings(stored: &[u8], requested: &[u8]) -> bool {
    let any_spelling = ANY_TEXT_HASH.to_le_bytes();
    let mut pairs = stored.as_chunks::<8>().0.iter().zip(requested.as_chunks::<8>().0);
    pairs.all(|(stored, requested)| {
        stored == requested || *stored == any_spelling || *requested == any_spelling
    })
}

impl LookupContext {
    pub(crate) fn begin(&mut self, transaction: &Transaction, database: &str) {
        database.clone_into(&mut self.database);
        if self.seal_count != transaction.get_seal_count() || self.cached_heads.len() > MAX_CACHED_HEADS {
            self.seal_count = transaction.get_seal_count();
            self.cached_heads.clear();
        }
        self.lookup_keys.clear();
        self.transaction = Some(transaction.clone());
    }

    /// Loads a row in which every column is null. `lookup` is the running transform's handle.
    pub fn load_blank_row(&self, lookup: usize, row: &mut Record) -> Result<()> {
        let (binding, tables) =
            get_binding(&self.bindings, self.first_binding_index + lookup, &self.database)?;
        let mut image = Vec::new();
        tables[0].table.write_columns(&Fields::default(), &mut image);
        binding.load_row(&tables[0].table, &image, row)
    }

    /// Records the lookup as a dependency of the row. Returns `None` if no row can match.
    pub fn prepare_lookup(
        &mut self,
        lookup: usize,
        operands: &mut [Operand<'_>],
    ) -> Result<Option<PreparedLookup>> {
        let binding_index = self.first_binding_index + lookup;
        let (binding, tables) = get_binding(&self.bindings, binding_index, &self.database)?;
        let BoundTable { table: uncoerced, is_ready } = &tables[0];
        ensure!(
            operands.len() == uncoerced.lookup_columns.len(),
            "{} is looked up by {}, but {} values are given",
            uncoerced.row_schema.name,
            binding.declaration.by.join(", "),
            operands.len()
        );
        if operands.iter().any(|operand| operand.value == Value::Null) {
            return Ok(None);
        }
        convert_operands(uncoerced, operands)?;

        let pairs = uncoerced.lookup_columns.iter().zip(&*operands);
        let coercions =
            pairs.map(|((column, _), operand)| Coercion::select(&column.to_operand(Value::Null), operand));
        let mut table_index = 0;
        if *is_ready && coercions.clone().any(|coercion| coercion != Coercion::None) {
            let coercions: Vec<Coercion> = coercions.collect();
            let Some(index) =
                tables.iter().position(|bound| bound.is_ready && bound.table.coercions == coercions)
            else {
                self.missing_table = Some(CoercedLookup { id: binding.declaration.get_id(), coercions });
                return Ok(None);
            };
            table_index = index;
        }

        let table = &tables[table_index].table;
        let key_start = self.lookup_keys.len();
        let mut spellings = Vec::new();
        if !table.write_lookup_key(operands.iter().copied(), &mut self.lookup_keys, &mut spellings)
            || !is_ready
        {
            return Ok(None);
        }
        ensure!(key_start <= MAX_LOOKUP_KEY_BYTES, "one record has made too many lookups");
        if let Some(recorded_lookups) = &mut self.recorded_lookups {
            let mut packed = Vec::new();
            for operand in operands {
                operand.value.pack(&mut packed);
            }
            recorded_lookups.push((Arc::clone(table), packed));
        }
        Ok(Some(PreparedLookup { binding_index, table_index, key_start, spellings }))
    }

    /// Visits the matches of the last `prepare_lookup` in primary key order, until `visit` returns false.
    /// `visit` gets a function that loads the match into a record.
    pub fn visit_rows(
        &mut self,
        lookup: &PreparedLookup,
        mut visit: impl FnMut(&dyn Fn(&mut Record) -> Result<()>) -> Result<bool>,
    ) -> Result<()> {
        let (binding, tables) = get_binding(&self.bindings, lookup.binding_index, &self.database)?;
        let table = &tables[lookup.table_index].table;
        let transaction =
            self.transaction.as_ref().context("rows can be looked up only while a record is evaluated")?;
        let lookup_key = &self.lookup_keys[lookup.key_start..];
        let slot = get_slot(lookup_key);
        let uncommitted_head = transaction.get_uncommitted(Keyspace::LookupRows, slot);
        let head = match uncommitted_head.as_ref().or_else(|| self.cached_heads.get(slot)) {
            Some(head) => head,
            None => self
                .cached_heads
                .entry(slot.to_vec())
                .or_insert(transaction.get_backend().get(Keyspace::LookupRows, slot)?),
        };
        transaction.visit_group(Keyspace::LookupRows, head.as_ref(), lookup_key, None, |_, stored| {
            let (spellings, image) = stored.split_at(lookup.spellings.len());
            if has_matching_spellings(spellings, &lookup.spellings) {
                visit(&|row| binding.load_row(table, image, row))
            } else {
                Ok(true)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lookup::fixtures::{declare_lookup, make_parent_row, make_parent_table};
    use crate::record::{DataType, TableName};
    use crate::storage::MemoryBackend;
    use crate::time::Timestamp;

    #[test]
    fn the_cache_is_cleared_when_it_exceeds_its_limit() {
        let transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        for (head_count, expected_count) in [(MAX_CACHED_HEADS, MAX_CACHED_HEADS), (MAX_CACHED_HEADS + 2, 0)]
        {
            let cached_heads = (0..head_count).map(|slot| (slot.to_be_bytes().to_vec(), None)).collect();
            let mut context = LookupContext { cached_heads, ..LookupContext::default() };
            context.begin(&transaction, "");
            assert_eq!(context.cached_heads.len(), expected_count);
        }
    }

    /// Builds a context in which the running transform's lookup 0 finds `tables`. Each table gets one row for each of `codes`,
    /// with the ids 0, 1 and so on.
    fn make_context(
        declaration: LookupDeclaration,
        tables: Vec<BoundTable>,
        codes: &[Value<'_>],
    ) -> LookupContext {
        let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
        for bound in &tables {
            for (index, &code) in codes.iter().enumerate() {
                let fields = make_parent_row(i64::try_from(index).unwrap(), code);
                bound.table.insert(&mut transaction, &fields, index).unwrap();
            }
        }
        let earlier_binding = LookupBinding { declaration: declaration.clone(), tables: BTreeMap::new() };
        let binding = LookupBinding { declaration, tables: [(String::new(), tables)].into() };
        let mut context = LookupContext {
            bindings: [earlier_binding, binding].into(),
            first_binding_index: 1,
            ..LookupContext::default()
        };
        context.begin(&transaction, "shop");
        context
    }

    /// Binds a table with all columns, which is looked up by `code`.
    fn bind_table(code: Value<'_>, coercions: &[Coercion], is_ready: bool) -> BoundTable {
        let source_table = make_parent_table(DataType::from_value(code));
        let table = LookupTable::new(&declare_lookup(&["code"], None), coercions, &source_table).unwrap();
        BoundTable { table: Arc::new(table), is_ready }
    }

    fn find_ids(context: &mut LookupContext, code: Value<'_>) -> Vec<i64> {
        let operand = Operand {
            value: code,
            data_type: DataType::from_value(code),
            text_properties: None,
            is_constant: false,
        };
        let mut ids = Vec::new();
        let mut row = Record::default();
        if let Some(lookup) = context.prepare_lookup(0, &mut [operand]).unwrap() {
            let visit = context.visit_rows(&lookup, |load| {
                load(&mut row)?;
                let Some(Value::Int(id)) = row.fields.get("id") else { bail!("`id` is not an integer") };
                ids.push(id);
                Ok(true)
            });
            visit.unwrap();
        }
        ids
    }

    #[test]
    fn untyped_text_matches_its_number_but_not_another_spelling() {
        let declaration = declare_lookup(&["code"], None);
        let table = Arc::new(LookupTable::empty(&declaration, &TableName::default()));
        let codes = [Value::Int(1), Value::Text("1"), Value::Text("01"), Value::Int(2)];
        let mut context = make_context(declaration, vec![BoundTable { table, is_ready: true }], &codes);
        assert_eq!(find_ids(&mut context, Value::Int(1)), [0, 1, 2]);
        assert_eq!(find_ids(&mut context, Value::Text("1")), [0, 1]);
        assert_eq!(find_ids(&mut context, Value::Text("01")), [0, 2]);
        assert!(find_ids(&mut context, Value::Null).is_empty());
    }

    #[test]
    fn a_lookup_of_another_type_needs_a_ready_table_with_its_coercion() {
        let codes = [Value::Bytes(b"1"), Value::Bytes(b"1.0"), Value::Bytes(b"2")];
        for (coercion, is_ready, is_usable) in [
            (Coercion::Double, true, true),
            (Coercion::Double, false, false),
            (Coercion::DateTime, true, false),
        ] {
            let tables = vec![bind_table(codes[0], &[], true), bind_table(codes[0], &[coercion], is_ready)];
            let mut context = make_context(declare_lookup(&["code"], None), tables, &codes);
            assert_eq!(find_ids(&mut context, codes[0]), [0]);
            assert_eq!(
                find_ids(&mut context, Value::Int(1)),
                if is_usable { vec![0, 1] } else { Vec::new() }
            );
            let missing_coercions = context.missing_table.map(|lookup| lookup.coercions);
            assert_eq!(missing_coercions, (!is_usable).then(|| vec![Coercion::Double]));
        }
    }

    #[test]
    fn a_table_that_is_not_ready_returns_no_rows() {
        let code = Value::Bytes(b"1");
        let mut context =
            make_context(declare_lookup(&["code"], None), vec![bind_table(code, &[], false)], &[code]);
        assert!(find_ids(&mut context, code).is_empty());
        assert!(find_ids(&mut context, Value::Int(1)).is_empty());
        assert_eq!(context.missing_table, None);
    }

    #[test]
    fn a_blank_row_has_only_the_declared_columns() {
        let tables = vec![bind_table(Value::Int(0), &[], true)];
        let context = make_context(declare_lookup(&["code"], Some(&["id"])), tables, &[]);
        let mut row = Record::default();
        context.load_blank_row(0, &mut row).unwrap();
        assert_eq!(row.fields.names().collect::<Vec<_>>(), ["id"]);
        assert!(row.fields.get("id") == Some(Value::Null));
    }

    #[test]
    fn a_two_digit_constant_is_converted_for_a_year_column() {
        let source_table = make_parent_table(DataType::Year);
        let table = LookupTable::new(&declare_lookup(&["code"], None), &[], &source_table).unwrap();
        let mut operands = [Operand::from_constant(Value::Int(7))];
        convert_operands(&table, &mut operands).unwrap();
        assert!(operands[0].value == Value::Int(2007));
    }
}
