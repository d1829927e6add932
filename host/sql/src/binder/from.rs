//! Binds the FROM clause: tables, views, derived tables and joins.

use std::sync::Arc;

use rowmill_core::record::TableName;
use sqlparser::ast::{self, JoinConstraint, JoinOperator, Spanned, TableFactor};
use sqlparser::tokenizer::Span;

use super::scope::{Frame, ScopeColumn, find_columns};
use super::{Binder, BoundQuery, MAX_TABLE_REFERENCES, get_name_parts, is_same_name, make_unsupported_error};
use crate::catalog::{CatalogEntry, SourceTable, View};
use crate::error::{QueryError, QueryResult};
use crate::expression::{ColumnId, Expression, make_comparison};
use crate::relation::{Relation, RelationKind, TableReference};
use crate::syntax::parse_query;
use crate::value::SqlType;

/// A relation with the names of its columns, in the order in which `*` lists them.
pub struct BoundTables {
    pub relation: Arc<Relation>,
    pub columns: Vec<ScopeColumn>,
}

#[derive(Clone, Copy, PartialEq)]
enum JoinKind {
    Inner,
    Left,
    Right,
}

fn classify_join(join: &ast::Join) -> QueryResult<(JoinKind, &JoinConstraint)> {
    match &join.join_operator {
        JoinOperator::Join(constraint)
        | JoinOperator::Inner(constraint)
        | JoinOperator::CrossJoin(constraint)
        | JoinOperator::StraightJoin(constraint) => Ok((JoinKind::Inner, constraint)),
        JoinOperator::Left(constraint) | JoinOperator::LeftOuter(constraint) => {
            Ok((JoinKind::Left, constraint))
        }
        JoinOperator::Right(constraint) | JoinOperator::RightOuter(constraint) => {
            Ok((JoinKind::Right, constraint))
        }
        _ => Err(make_unsupported_error("this kind of join", join.relation.span())
            .with_fix("use JOIN, LEFT JOIN or RIGHT JOIN; a FULL JOIN is the UNION of the last two")),
    }
}

/// Applies the column list of `alias` to `query`, and names its columns.
pub fn name_columns(
    mut query: BoundQuery,
    table_alias: &str,
    alias: Option<&ast::TableAlias>,
) -> QueryResult<BoundTables> {
    if let Some(alias) = alias.filter(|alias| !alias.columns.is_empty()) {
        if alias.columns.len() != query.outputs.len() {
            let message = format!(
                "`{}` names {} columns, but its query has {}",
                alias.name.value,
                alias.columns.len(),
                query.outputs.len()
            );
            return Err(QueryError::new(message).with_span(alias.name.span));
        }
        for (output, definition) in query.outputs.iter_mut().zip(&alias.columns) {
            output.name.clone_from(&definition.name.value);
        }
    }
    let columns = query.outputs.into_iter().enumerate().map(|(position, output)| ScopeColumn {
        position,
        database: String::new(),
        table_alias: table_alias.to_owned(),
        name: output.name,
        column: output.column,
        is_merged: false,
        is_assumed: false,
    });
    Ok(BoundTables { relation: query.relation, columns: columns.collect() })
}

impl Binder<'_> {
    pub(super) fn bind_from(&mut self, items: &[ast::TableWithJoins]) -> QueryResult<BoundTables> {
        let mut inputs = Vec::new();
        let mut columns = Vec::new();
        for item in items {
            let tables = self.bind_joined_tables(item, &columns)?;
            inputs.push(tables.relation);
            columns.extend(tables.columns);
        }
        if inputs.is_empty() {
            inputs.push(self.context.make_relation(RelationKind::SingleRow));
        }
        Ok(BoundTables { relation: self.context.make_join(inputs, Vec::new()), columns })
    }

    /// `preceding` has the columns that a LATERAL table may refer to.
    fn bind_joined_tables(
        &mut self,
        item: &ast::TableWithJoins,
        preceding: &[ScopeColumn],
    ) -> QueryResult<BoundTables> {
        let mut left = self.bind_table_factor(&item.relation, preceding)?;
        for join in &item.joins {
            let (kind, constraint) = classify_join(join)?;
            let mut lateral_columns = preceding.to_vec();
            if kind != JoinKind::Right {
                lateral_columns.extend_from_slice(&left.columns);
            }
            let right = self.bind_table_factor(&join.relation, &lateral_columns)?;
            left = self
                .bind_join(left, right, kind, constraint)
                .map_err(|error| error.with_span(join.relation.span()))?;
        }
        Ok(left)
    }

    fn bind_join(
        &mut self,
        left: BoundTables,
        right: BoundTables,
        kind: JoinKind,
        constraint: &JoinConstraint,
    ) -> QueryResult<BoundTables> {
        let all_columns = [left.columns.as_slice(), &right.columns].concat();
        let (preserved, other) = if kind == JoinKind::Right { (right, left) } else { (left, right) };
        let (columns, conditions) = match constraint {
            JoinConstraint::None => (all_columns, Vec::new()),
            JoinConstraint::On(condition) => {
                let (frame, conditions) = self.bind_in_frame(Frame::with_columns(all_columns), |binder| {
                    binder.bind_conditions(condition)
                })?;
                (frame.columns, conditions)
            }
            JoinConstraint::Using(names) => {
                let names: Vec<&str> =
                    names.iter().flat_map(get_name_parts).map(|name| name.value.as_str()).collect();
                self.merge_columns(&preserved.columns, &other.columns, &names)?
            }
            JoinConstraint::Natural if all_columns.iter().all(|column| !column.is_assumed) => {
                let names: Vec<&str> = preserved
                    .columns
                    .iter()
                    .filter(|column| {
                        !column.is_merged && !find_columns(&other.columns, &[], &column.name).is_empty()
                    })
                    .map(|column| column.name.as_str())
                    .collect();
                self.merge_columns(&preserved.columns, &other.columns, &names)?
            }
            _ => return Err(make_unsupported_error("this join condition", Span::empty()).with_fix("use ON")),
        };
        let relation = if kind == JoinKind::Inner {
            self.context.make_join(vec![preserved.relation, other.relation], conditions)
        } else {
            self.context.make_relation(RelationKind::LeftJoin {
                left: preserved.relation,
                right: other.relation,
                conditions,
            })
        };
        Ok(BoundTables { relation, columns })
    }

    /// Binds `USING (names)`. Returns the join's columns, with the common ones first, and its conditions.
    fn merge_columns(
        &self,
        preserved: &[ScopeColumn],
        other: &[ScopeColumn],
        names: &[&str],
    ) -> QueryResult<(Vec<ScopeColumn>, Vec<Expression>)> {
        let mut conditions = Vec::new();
        for name in names {
            let (left, right) = (find_columns(preserved, &[], name), find_columns(other, &[], name));
            let ([left], [right]) = (left.as_slice(), right.as_slice()) else {
                return Err(QueryError::new(format!(
                    "each side of the join must have exactly one column `{name}`"
                )));
            };
            conditions.push(make_comparison(
                &ast::BinaryOperator::Eq,
                self.context.make_reference(left.column),
                self.context.make_reference(right.column),
                &self.context.session,
            )?);
        }
        let is_common = |column: &ScopeColumn| names.iter().any(|name| is_same_name(name, &column.name));
        let (mut columns, remaining): (Vec<ScopeColumn>, Vec<ScopeColumn>) =
            preserved.iter().cloned().partition(is_common);
        columns.extend(remaining);
        for column in other {
            columns.push(ScopeColumn { is_merged: column.is_merged || is_common(column), ..column.clone() });
        }
        Ok((columns, conditions))
    }

    fn bind_table_factor(
        &mut self,
        factor: &TableFactor,
        preceding: &[ScopeColumn],
    ) -> QueryResult<BoundTables> {
        match factor {
            TableFactor::Table {
                name, alias, args: None, version: None, sample: None, partitions, ..
            } if partitions.is_empty() => {
                self.bind_named_table(name, alias.as_ref()).map_err(|error| error.with_span(name.span()))
            }
            TableFactor::Derived { lateral, subquery, alias, sample: None } => {
                let visible_columns = if *lateral { preceding.to_vec() } else { Vec::new() };
                let (_, query) = self.bind_in_frame(Frame::with_columns(visible_columns), |binder| {
                    binder.bind_query(subquery)
                })?;
                name_columns(query, alias.as_ref().map_or("", |alias| &alias.name.value), alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                self.bind_joined_tables(table_with_joins, preceding)
            }
            TableFactor::JsonTable { json_expr, .. } => {
                Err(make_unsupported_error("JSON_TABLE", json_expr.span())
                    .with_fix("select the JSON value, and expand it in a transform"))
            }
            _ => Err(make_unsupported_error("this kind of table", factor.span())
                .with_fix("use a table, a view, a CTE or a subquery")),
        }
    }

    fn bind_named_table(
        &mut self,
        name: &ast::ObjectName,
        alias: Option<&ast::TableAlias>,
    ) -> QueryResult<BoundTables> {
        let table_name = match get_name_parts(name).as_slice() {
            [table] if table.quote_style.is_none() && is_same_name(&table.value, "dual") => {
                return self.bind_from(&[]);
            }
            [table] => TableName::new("", &table.value),
            [database, table] => TableName::new(&database.value, &table.value),
            _ => {
                return Err(QueryError::new(format!(
                    "`{name}` is not of the form `table` or `database.table`"
                )));
            }
        };
        let table_alias = alias.map_or(&table_name.name, |alias| &alias.name.value);
        if table_name.database.is_empty()
            && let Some(query) = self.bind_cte_reference(&table_name.name)?
        {
            return name_columns(query, table_alias, alias);
        }
        match self.catalog.find(&table_name)? {
            CatalogEntry::Table(table) => self.bind_source_table(table, table_alias),
            CatalogEntry::View(view) => {
                let query = self.bind_view(&view).map_err(|error| {
                    QueryError::new(format!("in the view `{table_name}`: {}", error.message))
                })?;
                let mut tables = name_columns(query, table_alias, None)?;
                for column in &mut tables.columns {
                    column.database.clone_from(&table_name.database);
                }
                Ok(tables)
            }
        }
    }

    fn bind_view(&mut self, view: &View) -> QueryResult<BoundQuery> {
        let definition = parse_query(&view.definition)?;
        let frames = std::mem::take(&mut self.frames);
        let ctes = std::mem::take(&mut self.ctes);
        let result = self.bind_query(&definition);
        self.frames = frames;
        self.ctes = ctes;
        let mut query = result?;
        for (output, name) in query.outputs.iter_mut().zip(&view.column_names) {
            output.name.clone_from(name);
        }
        Ok(query)
    }

    fn bind_source_table(&mut self, table: Arc<SourceTable>, table_alias: &str) -> QueryResult<BoundTables> {
        if self.context.tables.len() == MAX_TABLE_REFERENCES {
            return Err(QueryError::new(format!(
                "the query refers to tables over {MAX_TABLE_REFERENCES} times, counting each use of a view or a CTE"
            )));
        }
        self.context.tables.push(Arc::clone(&table));
        let typed_names: Vec<(&str, SqlType)> = match &table.columns {
            Some(columns) => {
                columns.iter().map(|column| (column.name.as_str(), SqlType::from_column(column))).collect()
            }
            None => {
                let other_words =
                    self.words.iter().filter(|word| !table.key.iter().any(|name| is_same_name(name, word)));
                table.key.iter().chain(other_words).map(|name| (name.as_str(), SqlType::dynamic())).collect()
            }
        };
        let mut columns = Vec::new();
        for (name, sql_type) in typed_names {
            columns.push(ScopeColumn {
                position: columns.len(),
                database: table.name.database.clone(),
                table_alias: table_alias.to_owned(),
                name: name.to_owned(),
                column: self.context.add_column(name, sql_type),
                is_merged: false,
                is_assumed: table.columns.is_none(),
            });
        }
        let find_ids = |names: &Vec<String>| -> Option<Vec<ColumnId>> {
            names
                .iter()
                .map(|name| Some(columns.iter().find(|column| column.name == *name)?.column))
                .collect()
        };
        let keys = [&table.key].into_iter().chain(&table.unique_keys).take_while(|key| !key.is_empty());
        let reference = TableReference {
            columns: columns.iter().map(|column| column.column).collect(),
            unique_keys: keys.filter_map(find_ids).collect(),
            table,
        };
        Ok(BoundTables { relation: self.context.make_relation(RelationKind::Table(reference)), columns })
    }
}
