//! Adds rows of other tables to a record, as SQL's joins do.

mod settings;

use std::collections::BTreeSet;

use rowmill_common::Conditions;
use rowmill_sdk::privacy::{self, CopySource};
use rowmill_sdk::{Field, Lookup, Record, Result, Transform, Value, Verdict, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(try_from = "settings::Settings")]
struct Join {
    table: String,
    lookup: Lookup,
    /// The lookup key is the values of these record fields, followed by `constants`.
    fields: Vec<Field>,
    constants: Vec<Value>,
    residual_conditions: Conditions,
    ancestors: Option<Ancestors>,
    nested_joins: Vec<Join>,
    is_first_only: bool,
    is_inner: bool,
    /// Each selected column of a matching row, with its field name in the result.
    outputs: Vec<(Field, Field)>,
    /// Whether a matching row has columns that `outputs` omits or renames.
    needs_projection: bool,
    shape: OutputShape,
    /// `(source, destination)` paths of each value that the result duplicates, for the privacy declarations.
    copied_fields: Vec<(Field, Field)>,
    key: Vec<Field>,
}

struct Ancestors {
    lookup: Lookup,
    /// The columns that identify a row.
    id_columns: Vec<Field>,
    /// The columns that reference the row's parent.
    parent_columns: Vec<Field>,
    root: Option<Conditions>,
}

enum OutputShape {
    Fields,
    Object(Field),
    Array(Field),
    /// Holds one separator for each output.
    Concat(Vec<String>),
    Each,
}

impl Join {
    /// The fields that the join adds to a record.
    fn get_added_fields(&self) -> Vec<Field> {
        match self.shape {
            OutputShape::Object(field) | OutputShape::Array(field) => vec![field],
            OutputShape::Fields | OutputShape::Concat(_) | OutputShape::Each => {
                self.outputs.iter().map(|&(_, field)| field).collect()
            }
        }
    }

    fn filter_rows(&self, candidates: Vec<Record>) -> Result<Vec<Record>> {
        let mut rows = Vec::new();
        for row in candidates {
            if self.residual_conditions.evaluate(&row)? {
                rows.push(row);
            }
        }
        Ok(rows)
    }

    /// Returns the path from the topmost ancestor to `row`. The search stops at a row that matches `root`,
    /// has no parent, or closes a cycle. The path is empty if `root` is set and no row matches it.
    fn find_ancestor_path(&self, ancestors: &Ancestors, row: Record) -> Result<Vec<Record>> {
        let mut path = Vec::new();
        let mut visited_ids = BTreeSet::new();
        let mut next_row = Some(row);
        while let Some(row) = next_row.take() {
            if !visited_ids.insert(row.json(&ancestors.id_columns)) {
                break;
            }
            let is_root = match &ancestors.root {
                Some(root) => root.evaluate(&row)?,
                None => false,
            };
            if !is_root {
                let parents = ancestors.lookup.find_for(&row, &ancestors.parent_columns, &self.constants);
                next_row = self.filter_rows(parents)?.into_iter().next();
            }
            path.push(row);
        }
        if let (Some(root), Some(topmost_row)) = (&ancestors.root, path.last())
            && !root.evaluate(topmost_row)?
        {
            path.clear();
        }
        path.reverse();
        Ok(path)
    }

    fn find_matches(&self, record: &Record) -> Result<Vec<Record>> {
        let rows = if self.is_first_only {
            self.find_first_match(record)?
        } else {
            self.expand_candidates(self.lookup.find_for(record, &self.fields, &self.constants))?
        };
        if rows.is_empty() && record.has_fixed_columns() {
            record.require(&self.fields)?;
        }
        Ok(rows)
    }

    /// Finds the first match. Reads the candidates with an increasing limit, so that the cost depends on the
    /// index of the first match and not on the candidate count.
    fn find_first_match(&self, record: &Record) -> Result<Vec<Record>> {
        let mut checked_count = 0;
        let mut limit: u32 = 2;
        loop {
            let mut candidates = self.lookup.find_first(record, &self.fields, &self.constants, limit);
            let has_more = candidates.len() == limit as usize;
            let mut rows = self.expand_candidates(candidates.split_off(checked_count))?;
            if !rows.is_empty() || !has_more {
                rows.truncate(1);
                return Ok(rows);
            }
            checked_count = limit as usize;
            limit = limit.saturating_mul(16);
        }
    }

    /// Applies the residual conditions, `ancestors` and the nested joins to the rows that the lookup has found.
    fn expand_candidates(&self, candidates: Vec<Record>) -> Result<Vec<Record>> {
        let mut rows = self.filter_rows(candidates)?;
        if let Some(ancestors) = &self.ancestors {
            for row in std::mem::take(&mut rows) {
                rows.extend(self.find_ancestor_path(ancestors, row)?);
            }
        }
        for nested_join in &self.nested_joins {
            for mut row in std::mem::take(&mut rows) {
                let mut copies = Vec::new();
                if nested_join.join_record(&mut row, &mut copies)? {
                    rows.push(row);
                }
                rows.append(&mut copies);
            }
        }

        Ok(rows)
    }

    fn create_null_row(&self) -> Result<Record> {
        let mut row = self.lookup.blank();
        for nested_join in &self.nested_joins {
            nested_join.join_record(&mut row, &mut Vec::new())?;
        }
        Ok(row)
    }

    fn project_rows(&self, rows: &mut [Record]) -> Result<()> {
        if !self.needs_projection {
            return Ok(());
        }
        for row in rows {
            let full_row = row.copy();
            row.retain(&[]);
            row.add_from(&full_row, &self.outputs)?;
        }
        Ok(())
    }

    /// Returns whether to keep `record`. With `each`, `record` is joined with the first match, and a copy
    /// for each further match is appended to `copies`.
    fn join_record(&self, record: &mut Record, copies: &mut Vec<Record>) -> Result<bool> {
        let mut rows = self.find_matches(record)?;
        ensure!(
            rows.len() <= 1 || !matches!(self.shape, OutputShape::Fields | OutputShape::Object(_)),
            "several rows of `{}` match; set one of `array`, `concat`, `each` and `first` on the join",
            self.table
        );
        match &self.shape {
            OutputShape::Fields | OutputShape::Each => {
                for row in rows.iter().skip(1) {
                    let mut copy = record.copy();
                    copy.add_from(row, &self.outputs)?;
                    copies.push(copy);
                }
                match rows.first() {
                    Some(row) => record.add_from(row, &self.outputs)?,
                    None => record.add_from(&self.create_null_row()?, &self.outputs)?,
                }
            }
            OutputShape::Object(field) => {
                self.project_rows(&mut rows)?;
                match rows.first() {
                    Some(row) => record.attach_object(field, row),
                    None => record.set(field, Value::Null),
                }
            }
            OutputShape::Array(field) => {
                self.project_rows(&mut rows)?;
                record.attach_array(field, &rows);
            }
            OutputShape::Concat(separators) => {
                for ((column, field), separator) in self.outputs.iter().zip(separators) {
                    let texts: Vec<String> = rows.iter().filter_map(|row| row.text(column)).collect();
                    // Copies the column's collation. This fails for an existing field, which keeps its collation.
                    if !texts.is_empty() {
                        record.add_from(&rows[0], &[(*column, *field)]).ok();
                    }
                    record.set(field, (!texts.is_empty()).then(|| texts.join(separator)));
                }
            }
        }
        Ok(!rows.is_empty() || !self.is_inner)
    }
}

impl Transform for Join {
    fn prepare(&mut self) -> Result<()> {
        ensure!(
            !self.key.is_empty() || !matches!(self.shape, OutputShape::Each),
            "with `each`, set `key` to the fields that uniquely identify each record"
        );
        privacy::declare_added(&self.get_added_fields());
        for &(field, path) in &self.copied_fields {
            privacy::declare_copy(CopySource::Field(field), Some(path));
        }
        if !self.key.is_empty() {
            privacy::declare_key(&self.key);
        }
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        let mut copies = Vec::new();
        let should_keep = self.join_record(record, &mut copies)?;
        if !self.key.is_empty() {
            for copy in &mut copies {
                copy.key_by(&self.key)?;
            }
            record.key_by(&self.key)?;
        }
        for copy in copies {
            copy.emit();
        }
        Ok(Verdict::keep_if(should_keep))
    }
}

rowmill_sdk::export!(Join);
