//! Converts a column's raw value to a packed value. Snapshots and the binlog share this code, so they produce
//! identical values.

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use mysql_async::Value as SqlValue;
use rowmill_core::record::{DataType, DateTime, Time, Value, json};

use super::{ByteReader, Charset};
use crate::sql::{ColumnDescription, format_literal, quote_identifier};

pub struct Codec {
    pub column: ColumnDescription,
    content: Content,
    /// The ENUM or SET labels. A cell is empty until its label has been fetched.
    labels: Vec<OnceLock<String>>,
    /// Whether the server prints an integral double in JSON without `.0`, as MySQL 5.7 does.
    pub omits_double_fraction: bool,
}

/// A value contains an ENUM or SET member whose label has not been fetched.
#[derive(Debug, thiserror::Error)]
#[error("the server does not report the label of member {} of `{column}`", index + 1)]
pub struct UnknownLabel {
    pub column: String,
    pub index: usize,
}

enum Content {
    Text(Charset),
    /// JSON as text, which the binlog has only on MariaDB.
    JsonText,
    /// A fixed-width value, whose trailing zeros the binlog omits.
    Padded {
        width: usize,
        format: DisplayFormat,
    },
    Bytes,
}

#[derive(Clone, Copy)]
enum DisplayFormat {
    Bytes,
    Uuid,
    IpAddress,
}

impl Codec {
    pub fn new(column: ColumnDescription, charset: Option<Charset>) -> Self {
        let content = match (column.data_type.as_str(), column.kind, charset) {
            (_, DataType::Json, _) => Content::JsonText,
            ("binary", DataType::Bytes { length }, _) => {
                Content::Padded { width: length as usize, format: DisplayFormat::Bytes }
            }
            ("uuid", ..) => Content::Padded { width: 16, format: DisplayFormat::Uuid },
            ("inet4", ..) => Content::Padded { width: 4, format: DisplayFormat::IpAddress },
            ("inet6", ..) => Content::Padded { width: 16, format: DisplayFormat::IpAddress },
            (_, _, Some(charset)) => Content::Text(charset),
            (_, _, None) => Content::Bytes,
        };
        let create_label_cell = |label: &String| {
            if ColumnDescription::is_lossy_label(label) { OnceLock::new() } else { label.clone().into() }
        };
        Self {
            labels: column.labels.iter().map(create_label_cell).collect(),
            column,
            content,
            omits_double_fraction: false,
        }
    }

    pub fn set_label(&self, index: usize, label: &str) {
        self.labels[index].get_or_init(|| label.to_owned());
    }

    #[inline]
    fn get_label(&self, index: usize) -> Result<&str> {
        let cell = self
            .labels
            .get(index)
            .context("the value has a member that is not in the column's definition")?;
        Ok(cell.get().ok_or_else(|| UnknownLabel { column: self.column.name.clone(), index })?)
    }

    #[inline]
    pub fn pack_bytes(&self, bytes: &[u8], buffer: &mut String, output: &mut Vec<u8>) -> Result<()> {
        match (&self.content, self.column.kind) {
            (Content::Text(charset), _) => {
                charset.decode(bytes, buffer).map_or(Value::Bytes(bytes), Value::Text).pack(output)
            }
            (Content::JsonText, _) => match std::str::from_utf8(bytes) {
                Ok(text) => {
                    json::compact(text).as_deref().map_or(Value::Text(text), Value::Json).pack(output)
                }
                Err(_) => Value::Bytes(bytes).pack(output),
            },
            (&Content::Padded { width, format }, _) => pack_padded(bytes, width, format, output)?,
            (Content::Bytes, DataType::Geometry) => Value::Geometry(bytes).pack(output),
            (Content::Bytes, DataType::Vector { .. }) => Value::Vector(bytes).pack(output),
            (Content::Bytes, _) => Value::Bytes(bytes).pack(output),
        }
        Ok(())
    }

    /// Packs the label of an ENUM index, or the labels of a SET bitmask.
    #[inline]
    pub fn pack_labels(&self, number: u64, buffer: &mut String, output: &mut Vec<u8>) -> Result<()> {
        if self.column.kind != DataType::Set {
            let label = match usize::try_from(number)? {
                // A non-strict session stores an invalid value as member 0, the empty string.
                0 => "",
                member => self.get_label(member - 1)?,
            };
            Value::Text(label).pack(output);
            return Ok(());
        }
        buffer.clear();
        for bit in (0..64).filter(|bit| number >> bit & 1 == 1) {
            let separator = if buffer.is_empty() { "" } else { "," };
            write!(buffer, "{separator}{}", self.get_label(bit)?)?;
        }
        Value::Set(buffer).pack(output);
        Ok(())
    }

    /// Returns the expression that selects the column in the representation that the binlog uses.
    pub fn build_select_expression(&self) -> String {
        let name = quote_identifier(&self.column.name);
        match (&self.content, self.column.kind) {
            (_, DataType::Enum { .. } | DataType::Set) => format!("CAST({name} AS UNSIGNED)"),
            (Content::Padded { width, format: DisplayFormat::Uuid | DisplayFormat::IpAddress }, _) => {
                format!("CAST({name} AS BINARY({width}))")
            }
            _ => name,
        }
    }

    /// Packs a result of `build_select_expression`, read with the binary protocol and `RAW_RESULTS_SETTING`.
    #[inline]
    pub fn pack_sql_value(
        &self,
        sql_value: &SqlValue,
        buffer: &mut String,
        output: &mut Vec<u8>,
    ) -> Result<()> {
        let kind = self.column.kind;
        let digits = match kind {
            DataType::Time { digits } | DataType::DateTime { digits } | DataType::Timestamp { digits } => {
                digits
            }
            _ => 0,
        };
        let value = match (sql_value, kind) {
            (SqlValue::NULL, _) => Value::Null,
            (SqlValue::Int(number), DataType::Enum { .. } | DataType::Set) => {
                return self.pack_labels(number.cast_unsigned(), buffer, output);
            }
            (SqlValue::UInt(number), DataType::Enum { .. } | DataType::Set) => {
                return self.pack_labels(*number, buffer, output);
            }
            (SqlValue::Int(number), DataType::Int { unsigned: true, .. } | DataType::Bit { .. }) => {
                Value::Uint(u64::try_from(*number)?)
            }
            (SqlValue::UInt(number), DataType::Int { unsigned: true, .. } | DataType::Bit { .. }) => {
                Value::Uint(*number)
            }
            (SqlValue::Int(number), DataType::Int { .. } | DataType::Year) => Value::Int(*number),
            (SqlValue::Float(number), DataType::Float) => Value::Float(*number),
            (SqlValue::Double(number), DataType::Double) => Value::Double(*number),
            (&SqlValue::Date(year, month, day, hour, minute, second, micros), _) => {
                super::temporal::to_date_value(
                    kind,
                    DateTime { year, month, day, hour, minute, second, micros, fraction_digits: digits },
                )?
            }
            (&SqlValue::Time(is_negative, days, hours, minutes, seconds, micros), DataType::Time { .. }) => {
                Value::Time(Time::new(
                    is_negative,
                    [days * 24 + u32::from(hours), minutes.into(), seconds.into(), micros],
                    digits,
                ))
            }
            (SqlValue::Bytes(bits), DataType::Bit { .. }) => {
                Value::Uint(ByteReader(bits).read_uint_be(bits.len())?)
            }
            (SqlValue::Bytes(text), DataType::Decimal { .. }) => {
                Value::Decimal(strip_zerofill(std::str::from_utf8(text)?))
            }
            (
                SqlValue::Bytes(bytes),
                DataType::Text { .. }
                | DataType::Bytes { .. }
                | DataType::Json
                | DataType::Geometry
                | DataType::Vector { .. },
            ) => {
                return self.pack_bytes(bytes, buffer, output);
            }
            _ => bail!("the server sent a value that is not of type {}", self.column.data_type),
        };
        value.pack(output);
        Ok(())
    }

    /// Formats a literal whose comparison with the column is consistent with the column's sort order.
    pub fn format_literal(&self, value: Value<'_>) -> String {
        let find_label_index = |label: &str| {
            self.labels.iter().position(|cell| cell.get().is_some_and(|known_label| known_label == label))
        };
        match (value, self.column.kind) {
            (Value::Text(label), DataType::Enum { .. }) => {
                find_label_index(label).map_or(0, |index| index + 1).to_string()
            }
            (Value::Set(labels), _) => labels
                .split(',')
                .filter_map(find_label_index)
                .map(|bit| 1_u64 << bit)
                .sum::<u64>()
                .to_string(),
            _ => format_literal(value),
        }
    }

    /// Like `format_literal`, but keeps text in its own character set, because converting to Unicode can map
    /// two codes to the same character.
    pub fn format_sql_value_literal(&self, sql_value: &SqlValue) -> Result<String> {
        if let (SqlValue::Bytes(bytes), Content::Text(_), Some(charset)) =
            (sql_value, &self.content, &self.column.charset)
        {
            return Ok(format!("_{charset} x'{}'", hex::encode(bytes)));
        }
        let mut packed = Vec::new();
        self.pack_sql_value(sql_value, &mut String::new(), &mut packed)?;
        Ok(self.format_literal(Value::unpack(&packed)))
    }
}

fn strip_zerofill(decimal: &str) -> &str {
    let zero_count = decimal.len() - decimal.trim_start_matches('0').len();
    let has_integer_digit = decimal[zero_count..].starts_with(|character: char| character.is_ascii_digit());
    let start = if has_integer_digit { zero_count } else { zero_count.saturating_sub(1) };
    &decimal[start..]
}

fn pack_padded(bytes: &[u8], width: usize, format: DisplayFormat, output: &mut Vec<u8>) -> Result<()> {
    ensure!(bytes.len() <= width, "the value has {} bytes, but the column has {width}", bytes.len());
    let mut padded = bytes.to_vec();
    padded.resize(width, 0);
    let mut padded = ByteReader(&padded);
    match format {
        DisplayFormat::Bytes => Value::Bytes(padded.0).pack(output),
        DisplayFormat::Uuid => {
            Value::Text(&super::super::gtid::format_uuid(padded.read_array()?)).pack(output)
        }
        DisplayFormat::IpAddress if width == 4 => {
            Value::Text(&Ipv4Addr::from(padded.read_array::<4>()?).to_string()).pack(output)
        }
        DisplayFormat::IpAddress => {
            Value::Text(&Ipv6Addr::from(padded.read_array::<16>()?).to_string()).pack(output)
        }
    }
    Ok(())
}
