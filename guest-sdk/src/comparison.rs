//! Comparison with MySQL's coercion rules. Text compares by the collation of its source column.

use std::cmp::Ordering;

use crate::adapter::comparison;
use crate::{Error, Record, Result, ToField, Value};

/// The constants of an SQL `IN`.
#[derive(Clone, Copy)]
pub struct ConstantSet(u32);

impl ConstantSet {
    /// Creates the set. Only callable while settings are deserialized or in [`prepare`](crate::Transform::prepare).
    pub fn new(constants: &[Value]) -> Self {
        Self(comparison::prepare_set(constants))
    }
}

impl Record {
    /// The ordering of `field` relative to `constant`. `None` if either is null.
    pub fn compare(&self, field: impl ToField, constant: &Value) -> Result<Option<Ordering>> {
        let sign = comparison::compare(self.0, field.to_field().0, constant).map_err(Error::msg)?;
        Ok(sign.map(|sign| sign.cmp(&0)))
    }

    /// Like [`compare`](Self::compare), with a field of `other`.
    pub fn compare_fields(
        &self,
        field: impl ToField,
        other: &Self,
        other_field: impl ToField,
    ) -> Result<Option<Ordering>> {
        let sign = comparison::compare_fields(self.0, field.to_field().0, other.0, other_field.to_field().0);
        Ok(sign.map_err(Error::msg)?.map(|sign| sign.cmp(&0)))
    }

    /// Whether `field` equals one of `constants`. `None` if `field` is null.
    pub fn is_in_set(&self, field: impl ToField, constants: ConstantSet) -> Result<Option<bool>> {
        comparison::is_in_set(self.0, field.to_field().0, constants.0).map_err(Error::msg)
    }
}
