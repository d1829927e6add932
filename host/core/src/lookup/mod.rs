//! Lookup tables, and the index of the rows that depend on them.
//!
//! A lookup table is a local copy of the columns that transforms read from a source table. Each lookup has
//! a *lookup key*. A change to a lookup table invalidates the key, and the rows that used it are re-evaluated.

mod context;
mod dependency_index;
mod dependents;
#[cfg(test)]
mod fixtures;
mod invalidations;
mod specs;
mod store;
mod table;

pub use context::{BoundTable, CoercedLookup, LookupBinding, LookupContext, PreparedLookup};
pub use dependency_index::{DependencyIndex, DependentRow, StoredDependentRow};
pub use invalidations::{InvalidatedRow, Priority};
pub use specs::{DeclaredLookup, LookupTableInstance, LookupTableSpec};
pub use store::LookupStore;
pub use table::{LookupDeclaration, LookupId, LookupTable};
