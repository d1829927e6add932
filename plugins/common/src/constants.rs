//! Values from the settings, which the host compares with fields as MySQL does.

use rowmill_sdk::{ConstantSet, Error, Field, Record, Result, Value, bail};
use serde::Deserialize;
use serde_json::Value as Json;

/// Converts a setting to a constant. As in SQL, a number with a decimal point is a decimal.
pub fn to_constant(json: &Json) -> Result<Value> {
    Ok(match (json, Value::from(json)) {
        (Json::Array(_) | Json::Object(_), _) => bail!("{json} is not a scalar value"),
        (_, Value::Float(number)) if (1e-30..1e35).contains(&number.abs()) => {
            Value::Decimal(number.to_string())
        }
        (_, value) => value,
    })
}

/// Like `Record::column`, but also resolves paths, and ignores case if the source has no fixed columns.
pub fn get_field(record: &Record, field: Field) -> Result<Value> {
    if let Some(value) = record.value(field) {
        return Ok(value);
    }
    record.require_paths(&[field])?;
    Ok(record.get_path_values(field).into_iter().next().unwrap_or(Value::Null))
}

/// The operand of `IN`. A null element means `IS NULL`.
#[derive(Deserialize)]
#[serde(try_from = "Vec<Json>")]
pub struct ValueList {
    constants: ConstantSet,
    has_null: bool,
    is_empty: bool,
}

impl TryFrom<Vec<Json>> for ValueList {
    type Error = Error;

    fn try_from(values: Vec<Json>) -> Result<Self> {
        let constants = values
            .iter()
            .filter(|value| !value.is_null())
            .map(to_constant)
            .collect::<Result<Vec<Value>>>()?;
        Ok(Self {
            constants: ConstantSet::new(&constants),
            has_null: constants.len() < values.len(),
            is_empty: values.is_empty(),
        })
    }
}

impl ValueList {
    /// Whether the list contains the value of `field`. `None` is SQL's NULL: neither `IN` nor `NOT IN` is true.
    pub fn contains(&self, record: &Record, field: Field) -> Result<Option<bool>> {
        let result_for_null = if self.has_null { Some(true) } else { self.is_empty.then_some(false) };
        Ok(record.is_in_set(field, self.constants)?.or(result_for_null))
    }
}
