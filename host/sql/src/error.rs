//! The errors of compiling a query and of evaluating it.

use sqlparser::tokenizer::Span;

/// A position in the query's text. Lines and columns start at 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TextPosition {
    pub line: u64,
    pub column: u64,
}

/// The reason that a query is refused. The message ends with a `fix:` line if there is an alternative.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct QueryError {
    pub message: String,
    pub position: Option<TextPosition>,
}

impl QueryError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), position: None }
    }

    /// Appends an alternative to the message.
    pub fn with_fix(mut self, fix: impl AsRef<str>) -> Self {
        self.message = format!("{}\n  fix: {}", self.message, fix.as_ref());
        self
    }

    /// Sets the position to the start of `span`, unless the error has a position or the span is empty.
    pub fn with_span(mut self, span: Span) -> Self {
        if self.position.is_none() && span.start.line > 0 {
            self.position = Some(TextPosition { line: span.start.line, column: span.start.column });
        }
        self
    }
}

pub type QueryResult<T> = Result<T, QueryError>;

/// An `Err` is what MySQL reports as an error of the statement. The row is parked. The message quotes row data only
/// between backticks.
pub type EvaluationResult<T> = anyhow::Result<T>;
