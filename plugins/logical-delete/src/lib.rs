//! Omits the rows that a column marks as deleted.

use rowmill_common::{ValueList, get_field};
use rowmill_sdk::{Field, Record, Result, Transform, Value, Verdict, bail, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LogicalDelete {
    column: Field,
    values: Option<ValueList>,
    #[serde(default)]
    not_null: bool,
}

impl LogicalDelete {
    /// Interprets `value` as a deletion flag: a boolean, a number, boolean text, or a date such as `deleted_at`.
    fn is_flag_set(&self, value: &Value) -> Result<bool> {
        Ok(match value {
            Value::Null => false,
            Value::Boolean(flag) => *flag,
            Value::Signed(number) => *number != 0,
            Value::Unsigned(number) => *number != 0,
            Value::Float(number) => *number != 0.0,
            Value::Decimal(digits) => digits.bytes().any(|digit| matches!(digit, b'1'..=b'9')),
            Value::Date(date) => date.year != 0,
            Value::Datetime(datetime) | Value::Timestamp(datetime) => datetime.year != 0,
            Value::Text(text) if matches_any_word(text, &["", "0", "n", "no", "f", "false"]) => false,
            Value::Text(text) if matches_any_word(text, &["1", "y", "yes", "t", "true"]) => true,
            Value::Text(_) | Value::Bytes(_) | Value::Time(_) | Value::Json(_) => bail!(
                "`{}` holds {} that is not a recognized flag; list the deleted `values`, or set `not_null: true`",
                self.column,
                value.type_name()
            ),
        })
    }
}

fn matches_any_word(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word))
}

impl Transform for LogicalDelete {
    fn prepare(&mut self) -> Result<()> {
        ensure!(self.values.is_none() || !self.not_null, "set `values` or `not_null`, not both");
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        let is_deleted = match &self.values {
            Some(values) => values.contains(record, self.column)? == Some(true),
            None if self.not_null => get_field(record, self.column)? != Value::Null,
            None => self.is_flag_set(&get_field(record, self.column)?)?,
        };
        Ok(Verdict::keep_if(!is_deleted))
    }
}

rowmill_sdk::export!(LogicalDelete);
