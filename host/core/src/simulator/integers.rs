//! Reads integers from records and lookups, for the model transforms.

use anyhow::{Context, Result, bail};

use crate::record::{Operand, Record, Value};
use crate::transform::TransformContext;

pub fn get_integer(record: &Record, name: &str) -> Result<i64> {
    match record.fields.get(name) {
        Some(Value::Int(number)) => Ok(number),
        _ => bail!("`{name}` is not an integer"),
    }
}

/// Returns `column` of each row that the route's lookup finds for the fields `names`.
pub fn look_up_integers(
    record: &Record,
    names: &[&str],
    column: &str,
    context: &mut TransformContext,
) -> Result<Vec<i64>> {
    let lookups = context.lookups.as_mut().context("the lookups are not bound")?;
    let members = names.iter().map(|name| record.fields.get_member(name).map(Operand::from));
    let mut operands: Vec<Operand<'_>> = members.collect::<Option<_>>().context("a field is missing")?;
    let mut values = Vec::new();
    if let Some(lookup) = lookups.prepare_lookup(0, &mut operands)? {
        let mut row = Record::default();
        lookups.visit_rows(&lookup, |load| {
            load(&mut row)?;
            values.push(get_integer(&row, column)?);
            Ok(true)
        })?;
    }
    Ok(values)
}
