//! Queries on lookup tables.

use crate::adapter::lookups;
use crate::record::to_handles;
use crate::{Field, Record, Value};

/// Finds rows of a table by the values of some columns. When the result of a query changes, the host
/// re-evaluates the record that made the query.
#[derive(Clone, Copy, Default)]
pub struct Lookup(Option<u32>);

impl Lookup {
    /// Declares a lookup on the `by` columns of `table`. Result rows have `columns`, or all columns if that
    /// is `None`. Only callable in [`Transform::prepare`](crate::Transform::prepare).
    pub fn new(table: &str, by: &[Field], columns: Option<&[Field]>) -> Self {
        Self(Some(lookups::prepare(table, &to_handles(by), columns.map(to_handles).as_deref())))
    }

    fn get_handle(self) -> u32 {
        self.0.expect("the lookup was not created with `Lookup::new`")
    }

    /// The rows whose `by` columns equal `values`, in primary-key order.
    pub fn find(self, values: &[Value]) -> Vec<Record> {
        lookups::find(self.get_handle(), values).into_iter().map(Record).collect()
    }

    /// Like [`find`](Self::find), with the values of the record's `fields`, followed by `constants`.
    pub fn find_for(self, record: &Record, fields: &[Field], constants: &[Value]) -> Vec<Record> {
        lookups::find_for(self.get_handle(), record.0, &to_handles(fields), constants)
            .into_iter()
            .map(Record)
            .collect()
    }

    /// Like [`find_for`](Self::find_for), but only the first `limit` rows.
    pub fn find_first(
        self,
        record: &Record,
        fields: &[Field],
        constants: &[Value],
        limit: u32,
    ) -> Vec<Record> {
        lookups::find_first(self.get_handle(), record.0, &to_handles(fields), constants, limit)
            .into_iter()
            .map(Record)
            .collect()
    }

    /// A row of nulls, as a left join returns when no row matches.
    pub fn blank(self) -> Record {
        Record(lookups::blank(self.get_handle()))
    }
}
