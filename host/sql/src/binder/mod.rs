//! Resolves the names and types of a parsed query, and builds its logical plan.

mod aggregate_functions;
mod from;
mod grouping;
mod ordering;
mod query;
mod recursion;
mod scope;
mod select;
mod subqueries;

use std::sync::Arc;

use foldhash::HashSet;
use scope::Frame;
use sqlparser::ast::{self, Spanned};
use sqlparser::dialect::MySqlDialect;
use sqlparser::tokenizer::{Span, Token, Tokenizer};

use crate::catalog::Catalog;
use crate::error::{QueryError, QueryResult};
use crate::expression::{ColumnId, Expression, NameResolver, Session, bind_expression, make_text};
use crate::relation::{QueryContext, Relation};
use crate::syntax::parse_query;

/// The limits of a query after each use of a view or a CTE has been replaced by its definition.
const MAX_TABLE_REFERENCES: usize = 256;
const MAX_QUERY_BLOCKS: usize = 1024;
const MAX_QUERY_DEPTH: usize = 63;

pub struct OutputColumn {
    pub name: String,
    pub column: ColumnId,
}

pub struct BoundQuery {
    pub relation: Arc<Relation>,
    pub outputs: Vec<OutputColumn>,
}

struct Binder<'a> {
    context: &'a mut QueryContext,
    catalog: &'a mut dyn Catalog,
    /// The enclosing SELECTs, the innermost last.
    frames: Vec<Frame>,
    /// The CTEs in scope, the innermost last.
    ctes: Vec<recursion::CteDefinition>,
    /// The words of the query's text. They are the possible columns of a table that declares none.
    words: Vec<String>,
    query_block_count: usize,
    query_depth: usize,
    /// The `query_depth` of the innermost EXISTS subquery.
    exists_depth: Option<usize>,
}

/// Binds the SELECT in `text`.
pub fn bind_statement(
    text: &str,
    context: &mut QueryContext,
    catalog: &mut dyn Catalog,
) -> QueryResult<BoundQuery> {
    let query = parse_query(text)?;
    if let Some(limit) = &query.limit_clause {
        let error = QueryError::new("a LIMIT on the whole result cannot be maintained")
            .with_fix("remove it, or limit the rows of each parent in a subquery or with ROW_NUMBER");
        return Err(error.with_span(limit.span()));
    }
    let mut binder = Binder {
        context,
        catalog,
        frames: Vec::new(),
        ctes: Vec::new(),
        words: collect_words(text),
        query_block_count: 0,
        query_depth: 0,
        exists_depth: None,
    };
    binder.bind_query(&query)
}

/// Returns the distinct words of `text` that are not followed by a dot or a parenthesis.
fn collect_words(text: &str) -> Vec<String> {
    let mut tokens =
        Tokenizer::new(&MySqlDialect {}, text.trim_start_matches('\u{FEFF}')).tokenize().unwrap_or_default();
    tokens.push(Token::EOF);
    let mut seen_words = HashSet::default();
    let mut words = Vec::new();
    for pair in tokens.windows(2) {
        if let Token::Word(word) = &pair[0]
            && !matches!(pair[1], Token::Period | Token::LParen)
            && seen_words.insert(word.value.to_lowercase())
        {
            words.push(word.value.clone());
        }
    }
    words
}

fn is_same_name(left: &str, right: &str) -> bool {
    left.chars().flat_map(char::to_lowercase).eq(right.chars().flat_map(char::to_lowercase))
}

fn make_unsupported_error(feature: &str, span: Span) -> QueryError {
    QueryError::new(format!("{feature} is not supported")).with_span(span)
}

/// Converts an ENUM or a SET to plain text, which has no ordinal.
fn make_label_text(value: Expression, session: &Session) -> QueryResult<Expression> {
    if value.sql_type.is_text() { make_text(value, session) } else { Ok(value) }
}

/// Returns the parts of a dotted name.
fn get_name_parts(name: &ast::ObjectName) -> Vec<&ast::Ident> {
    name.0.iter().filter_map(ast::ObjectNamePart::as_ident).collect()
}

impl Binder<'_> {
    fn bind(&mut self, node: &ast::Expr) -> QueryResult<Expression> {
        bind_expression(node, self)
    }
}

impl NameResolver for Binder<'_> {
    fn get_session(&self) -> &Session {
        &self.context.session
    }

    fn is_aggregated(&self, expression: &Expression) -> bool {
        let Some(frame) = self.frames.last() else { return false };
        let columns = self.context.collect_columns([expression]);
        frame.accumulator_calls.iter().any(|call| columns.contains(&call.column))
            || frame.window_calls.iter().any(|call| columns.contains(&call.column))
    }

    fn resolve(&mut self, node: &ast::Expr) -> QueryResult<Option<Expression>> {
        match node {
            ast::Expr::Identifier(name) => self.resolve_column(&[], name).map(Some),
            ast::Expr::CompoundIdentifier(parts) if let Some((name, qualifiers)) = parts.split_last() => {
                self.resolve_column(qualifiers, name).map(Some)
            }
            ast::Expr::Function(function) if function.over.is_some() => {
                self.bind_window_call(function).map(Some)
            }
            ast::Expr::Function(function) => {
                self.bind_aggregate_call(function).map_err(|error| error.with_span(function.name.span()))
            }
            _ => self.bind_subquery_expression(node),
        }
    }
}
