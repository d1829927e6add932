//! The `lookups` interface.

use anyhow::{Context, Result, ensure};
use rowmill_core::lookup::{LookupContext, LookupDeclaration, PreparedLookup};
use rowmill_core::record::{Operand, Value};

use super::bindings::{lookups, value_from_guest, wit};
use super::guest::Guest;

const MAX_LOOKUPS: usize = 1000;
const MAX_KEY_COLUMNS: usize = 16;
const MAX_TABLE_NAME_BYTES: usize = 512;
const NO_LOOKUP_CONTEXT_MESSAGE: &str =
    "rows can be looked up only in `apply`, by a lookup that was prepared in `configure`";

impl Guest {
    /// Returns the handles of the first `max_rows` matching rows. The lookup key is the `fields` of `row`,
    /// followed by `constants`.
    fn find_rows(
        &mut self,
        lookup: u32,
        row: u32,
        fields: &[u32],
        constants: Vec<wit::Value>,
        max_rows: usize,
    ) -> Result<Vec<u32>> {
        let value_count = fields.len() + constants.len();
        ensure!(
            value_count <= MAX_KEY_COLUMNS,
            "a lookup has {value_count} values, over the limit of {MAX_KEY_COLUMNS}"
        );
        let mut context = self.lookups.take().context(NO_LOOKUP_CONTEXT_MESSAGE)?;
        let mut rows = Vec::new();
        let result = match self.write_lookup_key(&mut context, lookup, row, fields, constants) {
            Ok(Some(key)) => context.visit_rows(&key, |load| {
                if rows.len() < max_rows {
                    rows.push(self.add_row(load)?);
                }
                Ok(rows.len() < max_rows)
            }),
            Ok(None) => Ok(()),
            Err(error) => Err(error),
        };
        // The context must be restored after an error too.
        self.lookups = Some(context);
        self.capture_storage_error(result.map(|()| rows))
    }

    fn write_lookup_key(
        &self,
        context: &mut LookupContext,
        lookup: u32,
        row: u32,
        fields: &[u32],
        mut constants: Vec<wit::Value>,
    ) -> Result<Option<PreparedLookup>> {
        let row_fields = &self.get_row(row)?.fields;
        let to_operand =
            |name| row_fields.get_member(name).map_or(Operand::from_constant(Value::Null), Operand::from);
        let mut operands: Vec<Operand<'_>> = self.names.resolve_all(fields)?.map(to_operand).collect();
        for constant in &mut constants {
            operands
                .push(Operand::from_constant(value_from_guest(constant).context("invalid lookup value")?));
        }
        context.prepare_lookup(lookup as usize, &mut operands)
    }
}

impl lookups::Host for Guest {
    fn prepare(&mut self, table: String, by: Vec<u32>, columns: Option<Vec<u32>>) -> Result<u32> {
        ensure!(self.rows.is_empty(), "a lookup must be prepared in `configure`, before the first record");
        ensure!(self.declarations.len() < MAX_LOOKUPS, "the plugin has prepared over {MAX_LOOKUPS} lookups");
        ensure!(
            (1..=MAX_KEY_COLUMNS).contains(&by.len()),
            "a lookup's `by` has {} columns; it must have 1 to {MAX_KEY_COLUMNS}",
            by.len()
        );
        ensure!(
            (1..=MAX_TABLE_NAME_BYTES).contains(&table.len()) && !table.contains(['*', '?']),
            "a lookup's `table` must be a name of 1 to {MAX_TABLE_NAME_BYTES} bytes, without `*` or `?`"
        );
        let resolve_names = |fields: &[u32]| {
            anyhow::Ok(self.names.resolve_all(fields)?.map(str::to_owned).collect::<Vec<String>>())
        };
        let declaration = LookupDeclaration {
            table,
            database_pattern: None,
            by: resolve_names(&by)?,
            columns: columns.as_deref().map(resolve_names).transpose()?,
        };
        self.declarations.push(declaration);
        Ok(u32::try_from(self.declarations.len() - 1)?)
    }

    fn find(&mut self, lookup: u32, values: Vec<wit::Value>) -> Result<Vec<u32>> {
        self.find_rows(lookup, 0, &[], values, usize::MAX)
    }

    fn find_for(
        &mut self,
        lookup: u32,
        row: u32,
        fields: Vec<u32>,
        constants: Vec<wit::Value>,
    ) -> Result<Vec<u32>> {
        self.find_rows(lookup, row, &fields, constants, usize::MAX)
    }

    fn find_first(
        &mut self,
        lookup: u32,
        row: u32,
        fields: Vec<u32>,
        constants: Vec<wit::Value>,
        limit: u32,
    ) -> Result<Vec<u32>> {
        self.find_rows(lookup, row, &fields, constants, limit as usize)
    }

    fn blank(&mut self, lookup: u32) -> Result<u32> {
        let context = self.lookups.take().context(NO_LOOKUP_CONTEXT_MESSAGE)?;
        let row = self.add_row(|row| context.load_blank_row(lookup as usize, row));
        self.lookups = Some(context);
        row
    }
}
