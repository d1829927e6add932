//! Compiles a SELECT statement in MySQL's dialect into transforms and derived tables that maintain its result.
//!
//! `syntax` parses the text, `binder` builds a `relation`, `planner` turns that into a `plan`, and `executor` runs it.

mod binder;
mod canonical_row;
pub mod catalog;
mod compile;
pub mod error;
mod executor;
pub mod expression;
pub mod functions;
mod lineage;
mod plan;
mod planner;
mod relation;
mod result;
pub mod syntax;
pub mod value;

pub use canonical_row::{RowCanonicalizer, describe_row};
pub use compile::{CompileOptions, CompiledQuery, CompiledStage, Destination, Feeder, compile_query};
