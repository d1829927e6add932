//! Decides the fields and the key of a query's records.

use std::sync::Arc;

use rowmill_core::error::suggest_alternatives;
use rowmill_core::record::{Table, TableName};

use crate::binder::BoundQuery;
use crate::canonical_row::{RowCanonicalizer, describe_row};
use crate::compile::{CompileOptions, Destination};
use crate::error::{QueryError, QueryResult};
use crate::expression::{ColumnId, Expression, make_stored};
use crate::plan::{ResultColumn, ResultKey, ResultLayout};
use crate::relation::{QueryContext, find_unique_keys, get_column};
use crate::value::{Datum, ResultEncoder, SqlType};

const ID_COLUMN: &str = "_id";
pub const DUPLICATE_KEY_MESSAGE: &str = "the query gives different rows with the same key; choose an _id or a key that is unique, or aggregate the rows";

/// The columns of the select list, followed by those that only the key needs.
pub struct ResultColumns {
    pub columns: Vec<ResultColumn>,
    pub key_indexes: Vec<usize>,
    pub is_key_proven_unique: bool,
    has_id_column: bool,
}

fn make_column(name: &str, value: Expression, is_hidden: bool) -> ResultColumn {
    let value = make_stored(value);
    ResultColumn { name: name.to_owned(), encoder: ResultEncoder::new(&value.sql_type), value, is_hidden }
}

fn find_by_name(columns: &[ResultColumn], name: &str) -> Option<usize> {
    columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
}

/// The key is the column `_id`, or else the configured key, or else a key that the query proves unique.
pub fn choose_columns(
    context: &QueryContext,
    query: &BoundQuery,
    options: &CompileOptions<'_>,
) -> QueryResult<ResultColumns> {
    let mut columns: Vec<ResultColumn> = Vec::new();
    for output in &query.outputs {
        if find_by_name(&columns, &output.name).is_some() {
            return Err(QueryError::new(format!("the result has two columns named `{}`", output.name))
                .with_fix("rename one with AS"));
        }
        columns.push(make_column(&output.name, context.make_reference(output.column), false));
    }
    let id_index = find_by_name(&columns, ID_COLUMN);
    let key_indexes = match id_index {
        Some(_) if options.key.iter().any(|name| name.to_lowercase() != ID_COLUMN) => {
            return Err(QueryError::new("the query has a column `_id`, and the route has a `key`")
                .with_fix("remove one of them"));
        }
        Some(index) => vec![use_id_column(query, &mut columns, index, options.destination)],
        None if options.key.is_empty() => infer_key(context, query, &mut columns, options.destination)?,
        None => options.key.iter().map(|name| find_key_column(&columns, name)).collect::<QueryResult<_>>()?,
    };
    let key_columns: Vec<ColumnId> =
        key_indexes.iter().filter_map(|index| get_column(&columns[*index].value)).collect();
    // Several rows can have NULL in any unique key but the first. A row whose `_id` is NULL is parked anyway.
    let usable_key_count = if id_index.is_some() { usize::MAX } else { 1 };
    let is_key_proven_unique = (id_index.is_none() && options.key.is_empty())
        || find_unique_keys(context, &query.relation)
            .iter()
            .take(usable_key_count)
            .any(|key| key.iter().all(|column| key_columns.contains(column)));
    Ok(ResultColumns { columns, key_indexes, is_key_proven_unique, has_id_column: id_index.is_some() })
}

/// Builds the columns of `Destination::Comparison`.
pub fn make_comparison_columns(
    context: &QueryContext,
    query: &BoundQuery,
) -> QueryResult<(ResultColumns, Arc<RowCanonicalizer>)> {
    let values: Vec<Expression> =
        query.outputs.iter().map(|output| make_stored(context.make_reference(output.column))).collect();
    let types: Vec<SqlType> = values.iter().map(|value| value.sql_type.clone()).collect();
    let canonicalizer =
        Arc::new(RowCanonicalizer::new(&types, context.has_unordered_concatenation, &context.session)?);
    let make_text_column = |name: &str, format: fn(&RowCanonicalizer, &[Option<Vec<u8>>]) -> String| {
        let canonicalizer = Arc::clone(&canonicalizer);
        let value = Expression::from_eager_call(
            name,
            values.clone(),
            context.session.make_text_type(u64::MAX),
            move |values| Ok(Datum::from_text(format(&canonicalizer, &canonicalizer.format_values(values)))),
        );
        make_column(name, value, name == ID_COLUMN)
    };
    let columns = vec![
        make_text_column(ID_COLUMN, |canonicalizer, values| canonicalizer.hash_row(values).to_string()),
        make_text_column("row", |_, values| describe_row(values)),
    ];
    // Rows with the same hash are interchangeable.
    Ok((
        ResultColumns { columns, key_indexes: vec![0], is_key_proven_unique: true, has_id_column: true },
        canonicalizer,
    ))
}

fn find_key_column(columns: &[ResultColumn], name: &str) -> QueryResult<usize> {
    find_by_name(columns, name).ok_or_else(|| {
        let hint = suggest_alternatives(name, columns.iter().map(|column| column.name.as_str()));
        QueryError::new(format!("the `key` names `{name}`, which is not a column of the result{hint}"))
    })
}

/// Returns the index of the key column. If another column is the same as `_id`, that is the key, so that a mask on it also
/// covers the key. Otherwise `_id` is hidden, except in a table, which needs a column for its key.
fn use_id_column(
    query: &BoundQuery,
    columns: &mut Vec<ResultColumn>,
    id_index: usize,
    destination: Destination,
) -> usize {
    let id_column = query.outputs[id_index].column;
    let copy_index =
        (0..query.outputs.len()).find(|&index| index != id_index && query.outputs[index].column == id_column);
    match copy_index {
        Some(index) => {
            columns.remove(id_index);
            if index > id_index { index - 1 } else { index }
        }
        None => {
            columns[id_index].is_hidden = destination != Destination::Table;
            id_index
        }
    }
}

fn infer_key(
    context: &QueryContext,
    query: &BoundQuery,
    columns: &mut Vec<ResultColumn>,
    destination: Destination,
) -> QueryResult<Vec<usize>> {
    let keys = find_unique_keys(context, &query.relation);
    let Some(key) = keys.first() else {
        return Err(QueryError::new(
            "the query does not prove that any columns identify a row of its result",
        )
        .with_fix("select a unique value `AS _id`, or list the unique columns in the route's `key`"));
    };
    let is_table = destination == Destination::Table;
    if key.is_empty() {
        let constant = Expression::from_constant(Datum::Int(1), SqlType::integer(4));
        columns.push(make_column(ID_COLUMN, constant, !is_table));
        return Ok(vec![columns.len() - 1]);
    }
    let find_output = |column: &ColumnId| query.outputs.iter().position(|output| output.column == *column);
    let mut indexes = Vec::new();
    for column in key {
        indexes.push(find_output(column).unwrap_or_else(|| {
            // A table gets a further column for a part of the key that is not selected.
            let mut name = context.get_column(*column).name.clone();
            while find_by_name(columns, &name).is_some() {
                name.insert(0, '_');
            }
            columns.push(make_column(&name, context.make_reference(*column), !is_table));
            columns.len() - 1
        }));
    }
    Ok(indexes)
}

impl ResultColumns {
    /// Returns the key's columns, or `None` if a part of the key is computed.
    pub fn get_key_columns(&self) -> Option<Vec<ColumnId>> {
        self.key_indexes.iter().map(|index| get_column(&self.columns[*index].value)).collect()
    }

    pub fn into_layout(
        self,
        table_name: TableName,
        is_root_key: bool,
        destination: Destination,
    ) -> ResultLayout {
        let has_fixed_columns = self.columns.iter().all(|column| !column.value.sql_type.is_dynamic);
        let definitions =
            self.columns.iter().map(|column| column.encoder.make_column(&column.name)).collect();

        ResultLayout {
            table: Arc::new(Table::new(table_name, definitions, self.key_indexes.clone(), has_fixed_columns)),
            key: ResultKey {
                column_indexes: self.key_indexes,
                is_root_key,
                is_proven_unique: self.is_key_proven_unique,
                escapes_missing_values: destination != Destination::Table && !self.has_id_column,
                is_nullable: destination == Destination::Table && !self.has_id_column,
            },
            columns: self.columns,
        }
    }
}
