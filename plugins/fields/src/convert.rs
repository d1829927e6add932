//! The `convert` setting: converts a value to the type or date format that the target expects.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::tz::Offset;
use rowmill_sdk::{Error, Field, Record, Result, Value, bail, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub enum Conversion {
    Boolean,
    Text,
    EpochMillis,
    Strftime(String),
}

impl TryFrom<String> for Conversion {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        Ok(match name.to_lowercase().as_str() {
            "boolean" => Self::Boolean,
            "text" => Self::Text,
            "epoch_millis" => Self::EpochMillis,
            _ => {
                ensure!(
                    name.contains('%') && strtime::format(&name, Timestamp::UNIX_EPOCH).is_ok(),
                    "`{name}` is not boolean, text, epoch_millis or a format such as \"%Y-%m-%d %H:%M:%S\""
                );
                Self::Strftime(name)
            }
        })
    }
}

impl Conversion {
    pub fn apply(&self, record: &mut Record, field: Field) -> Result<()> {
        let Some(value) = record.value(field).filter(|value| *value != Value::Null) else { return Ok(()) };
        let text = record.text(field).unwrap_or_default();
        // A zero or invalid date becomes null, as it does in JSON.
        let parse_timestamp = || {
            let is_date = matches!(value, Value::Date(_) | Value::Datetime(_) | Value::Timestamp(_));
            ensure!(is_date, "`convert` needs a date in `{field}`, which is {}", value.type_name());
            let datetime = text.trim_end_matches('Z').parse::<DateTime>();
            Ok(datetime.and_then(|datetime| Offset::UTC.to_timestamp(datetime)).ok())
        };
        let converted: Value = match (self, &value) {
            (Self::Boolean, Value::Boolean(_)) => return Ok(()),
            (Self::Boolean, Value::Signed(_) | Value::Unsigned(_)) => (text != "0").into(),
            (Self::Boolean, _) => {
                bail!("`convert` needs an integer in `{field}`, which is {}", value.type_name())
            }
            (Self::Text, _) => text.into(),
            (Self::EpochMillis, _) => parse_timestamp()?.map(Timestamp::as_millisecond).into(),
            (Self::Strftime(format), _) => {
                parse_timestamp()?.map(|timestamp| strtime::format(format, timestamp)).transpose()?.into()
            }
        };
        record.set(field, converted);
        if let Self::Strftime(format) = self {
            record.mark_as_date(field, format);
        }
        Ok(())
    }
}
