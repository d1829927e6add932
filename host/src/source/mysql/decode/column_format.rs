//! Decodes one column value of a row event.

use anyhow::{Result, bail};
use rowmill_core::record::{DataType, DateTime, Value};

use super::{ByteReader, Codec, decimal, jsonb, temporal};

/// The column types of a table map.
pub mod types {
    pub const TINY: u8 = 1;
    pub const SHORT: u8 = 2;
    pub const LONG: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const OLD_TIMESTAMP: u8 = 7;
    pub const LONGLONG: u8 = 8;
    pub const INT24: u8 = 9;
    pub const DATE: u8 = 10;
    pub const OLD_TIME: u8 = 11;
    pub const OLD_DATETIME: u8 = 12;
    pub const YEAR: u8 = 13;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    pub const MARIADB_COMPRESSED_BLOB: u8 = 140;
    pub const MARIADB_COMPRESSED_VARCHAR: u8 = 141;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    pub const BLOB: u8 = 252;
    pub const STRING: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

/// The storage format of a column. `width` is in bytes: the width of the length prefix for `LengthPrefixed`
/// and `Json`, and otherwise that of the value.
#[derive(Clone, Copy)]
pub enum ColumnFormat {
    Int { width: u8 },
    Bit { width: u8 },
    Year,
    Float,
    Double,
    Decimal { precision: u8, scale: u8 },
    Enum { width: u8 },
    Set { width: u8 },
    LengthPrefixed { width: u8 },
    Json { width: u8 },
    Date,
    Time { digits: u8 },
    DateTime { digits: u8 },
    Timestamp { digits: u8 },
    OldTime,
    OldDateTime,
    OldTimestamp,
}

impl ColumnFormat {
    /// Consumes the bytes for `column_type` from the table map's `metadata`.
    pub fn new(column_type: u8, metadata: &mut ByteReader<'_>) -> Result<Self> {
        use types::*;
        let length_prefixed =
            |max_length: usize| Self::LengthPrefixed { width: if max_length > 255 { 2 } else { 1 } };
        let format = match column_type {
            TINY => Self::Int { width: 1 },
            SHORT => Self::Int { width: 2 },
            INT24 => Self::Int { width: 3 },
            LONG => Self::Int { width: 4 },
            LONGLONG => Self::Int { width: 8 },
            YEAR => Self::Year,
            DATE => Self::Date,
            OLD_TIME => Self::OldTime,
            OLD_DATETIME => Self::OldDateTime,
            OLD_TIMESTAMP => Self::OldTimestamp,
            FLOAT => metadata.read_byte().map(|_| Self::Float)?,
            DOUBLE => metadata.read_byte().map(|_| Self::Double)?,
            TIME => Self::Time { digits: metadata.read_byte()? },
            DATETIME => Self::DateTime { digits: metadata.read_byte()? },
            TIMESTAMP => Self::Timestamp { digits: metadata.read_byte()? },
            BLOB | GEOMETRY | VECTOR => Self::LengthPrefixed { width: metadata.read_byte()? },
            JSON => Self::Json { width: metadata.read_byte()? },
            DECIMAL => metadata.read_array().map(|[precision, scale]| Self::Decimal { precision, scale })?,
            BIT => metadata
                .read_array()
                .map(|[bits, bytes]| Self::Bit { width: bytes.saturating_add((bits > 0).into()) })?,
            VARCHAR => length_prefixed(u16::from_le_bytes(metadata.read_array()?).into()),
            STRING => match metadata.read_array()? {
                [ENUM, width] => Self::Enum { width },
                [SET, width] => Self::Set { width },
                // The two high bits of a long CHAR's length are stored inverted in the first byte.
                [real_type, low_byte] => {
                    length_prefixed(usize::from(!real_type & 0x30) << 4 | usize::from(low_byte))
                }
            },
            MARIADB_COMPRESSED_BLOB | MARIADB_COMPRESSED_VARCHAR => {
                bail!(
                    "the table has a compressed column\n  fix: remove COMPRESSED from the column's definition"
                )
            }
            other => bail!("rowmill cannot read the binlog's column type {other}"),
        };
        match format {
            Self::Time { digits: 7.. } | Self::DateTime { digits: 7.. } | Self::Timestamp { digits: 7.. } => {
                bail!("column type {column_type} has more than six fractional-second digits")
            }
            Self::Bit { width: 9.. } | Self::Enum { width: 9.. } | Self::Set { width: 9.. } => {
                bail!("column type {column_type} is wider than eight bytes")
            }
            Self::LengthPrefixed { width: 0 | 5.. } | Self::Json { width: 0 | 5.. } => {
                bail!("column type {column_type} has a length prefix that is not one to four bytes wide")
            }
            format => Ok(format),
        }
    }

    /// Whether a column of `data_type` can have this storage format.
    pub fn is_compatible_with(self, data_type: DataType) -> bool {
        match self {
            Self::Int { width } => matches!(data_type, DataType::Int { bytes, .. } if bytes == width),
            Self::Bit { .. } => matches!(data_type, DataType::Bit { .. }),
            Self::Enum { .. } => matches!(data_type, DataType::Enum { .. }),
            Self::LengthPrefixed { .. } => matches!(
                data_type,
                DataType::Text { .. }
                    | DataType::Bytes { .. }
                    | DataType::Json
                    | DataType::Geometry
                    | DataType::Vector { .. }
            ),
            Self::Year => data_type == DataType::Year,
            Self::Float => data_type == DataType::Float,
            Self::Double => data_type == DataType::Double,
            Self::Decimal { precision, scale } => data_type == DataType::Decimal { precision, scale },
            Self::Set { .. } => data_type == DataType::Set,
            Self::Json { .. } => data_type == DataType::Json,
            Self::Date => data_type == DataType::Date,
            Self::Time { digits } => data_type == DataType::Time { digits },
            Self::DateTime { digits } => data_type == DataType::DateTime { digits },
            Self::Timestamp { digits } => data_type == DataType::Timestamp { digits },
            Self::OldTime => data_type == DataType::Time { digits: 0 },
            Self::OldDateTime => data_type == DataType::DateTime { digits: 0 },
            Self::OldTimestamp => data_type == DataType::Timestamp { digits: 0 },
        }
    }

    /// Decodes and packs one value. The format must be compatible with the data type of `codec`.
    #[inline]
    pub fn pack_value(
        self,
        bytes: &mut ByteReader<'_>,
        codec: &Codec,
        buffer: &mut String,
        output: &mut Vec<u8>,
    ) -> Result<()> {
        let data_type = codec.column.kind;
        let value = match self {
            Self::Int { width } => {
                let number = bytes.read_uint_le(width.into())?;
                let unused_bits = 64 - 8 * width;
                match data_type {
                    DataType::Int { unsigned: true, .. } => Value::Uint(number),
                    _ => Value::Int((number << unused_bits).cast_signed() >> unused_bits),
                }
            }
            Self::Bit { width } => Value::Uint(bytes.read_uint_be(width.into())?),
            Self::Year => {
                Value::Int(bytes.read_byte().map(|year| if year == 0 { 0 } else { 1900 + i64::from(year) })?)
            }
            Self::Float => Value::Float(f32::from_le_bytes(bytes.read_array()?)),
            Self::Double => Value::Double(f64::from_le_bytes(bytes.read_array()?)),
            Self::Decimal { precision, scale } => {
                buffer.clear();
                decimal::decode(bytes, precision, scale, buffer)?;
                Value::Decimal(buffer)
            }
            Self::Enum { width } | Self::Set { width } => {
                return codec.pack_labels(bytes.read_uint_le(width.into())?, buffer, output);
            }
            Self::LengthPrefixed { width } => {
                return codec.pack_bytes(bytes.read_length_prefixed(width.into())?, buffer, output);
            }
            Self::Json { width } => {
                return jsonb::pack_json(
                    bytes.read_length_prefixed(width.into())?,
                    codec.omits_double_fraction,
                    output,
                );
            }
            Self::Time { digits } => Value::Time(temporal::read_time(bytes, digits)?),
            Self::OldTime => Value::Time(temporal::read_old_time(bytes)?),
            Self::Date => temporal::to_date_value(data_type, temporal::read_date(bytes)?)?,
            Self::DateTime { digits } => {
                temporal::to_date_value(data_type, temporal::read_datetime(bytes, digits)?)?
            }
            Self::Timestamp { digits } => {
                temporal::to_date_value(data_type, temporal::read_timestamp(bytes, digits)?)?
            }
            Self::OldDateTime => temporal::to_date_value(data_type, temporal::read_old_datetime(bytes)?)?,
            Self::OldTimestamp => {
                Value::Timestamp(DateTime::from_epoch(u32::from_le_bytes(bytes.read_array()?), 0, 0))
            }
        };
        value.pack(output);
        Ok(())
    }

    /// Consumes a value without decoding it, such as that of a hidden column.
    pub fn skip_value(self, bytes: &mut ByteReader<'_>) -> Result<()> {
        let width = match self {
            Self::LengthPrefixed { width } | Self::Json { width } => {
                return bytes.read_length_prefixed(width.into()).map(drop);
            }
            Self::Decimal { precision, scale } => {
                return decimal::decode(bytes, precision, scale, &mut String::new());
            }
            Self::Int { width } | Self::Bit { width } | Self::Enum { width } | Self::Set { width } => width,
            Self::Year => 1,
            Self::Date | Self::OldTime => 3,
            Self::Float | Self::OldTimestamp => 4,
            Self::Double | Self::OldDateTime => 8,
            Self::Time { digits } => 3 + digits.div_ceil(2),
            Self::Timestamp { digits } => 4 + digits.div_ceil(2),
            Self::DateTime { digits } => 5 + digits.div_ceil(2),
        };
        bytes.take(width.into()).map(drop)
    }
}
