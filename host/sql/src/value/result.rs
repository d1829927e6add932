//! Converts the values of a query's result to the fields of a record.

use rowmill_core::record::{Column, DataType, TextProperties, Value};

use super::result_json::JsonLayout;
use super::{Datum, Json, SqlType};
use crate::error::EvaluationResult;

/// One column of a query's result, as a field of a record.
#[derive(Clone)]
pub struct ResultEncoder {
    data_type: DataType,
    text_properties: Option<&'static TextProperties>,
    json_layout: JsonLayout,
}

impl ResultEncoder {
    pub fn new(sql_type: &SqlType) -> Self {
        let json_layout = sql_type
            .json_shape
            .as_deref()
            .map_or(JsonLayout::Text(DataType::InferredJson), JsonLayout::for_column);
        let data_type = match sql_type.data_type {
            _ if sql_type.is_dynamic => DataType::Unknown,
            _ if sql_type.json_shape.is_some() => json_layout.get_data_type(),
            DataType::Object | DataType::Nested => DataType::InferredJson,
            // In MySQL, the result of a predicate is an integer.
            DataType::Bool if sql_type.is_predicate => DataType::Int { bytes: 4, unsigned: false },
            data_type => data_type,
        };
        let text_properties =
            sql_type.text_properties.filter(|_| !sql_type.is_dynamic && !sql_type.is_json());
        Self { data_type, text_properties, json_layout }
    }

    /// Returns the column of the result table. Its type gives the index mapping or the created MySQL column.
    pub fn make_column(&self, name: &str) -> Column {
        Column { name: name.to_owned(), data_type: self.data_type, text_properties: self.text_properties }
    }

    /// Appends one packed value, as a source sends it for a column of this type.
    pub fn pack(&self, value: &Datum, out: &mut Vec<u8>) -> EvaluationResult<()> {
        match (value, self.data_type) {
            (Datum::Json(json), _) => self.pack_json(json, out),
            (Datum::Int(number), DataType::Bool) if matches!(number, 0 | 1) => {
                Value::Bool(*number == 1).pack(out);
            }
            (Datum::Decimal(number), DataType::Decimal { scale, .. })
                if number.get_scale() != u32::from(scale) =>
            {
                Datum::Decimal(number.round(scale.into())).with_value(|value| value.pack(out));
            }
            (Datum::Text(labels), DataType::Set) => Value::Set(labels).pack(out),
            (Datum::Bytes(stored), DataType::Geometry) => Value::Geometry(stored).pack(out),
            (Datum::Bytes(floats), DataType::Vector { .. }) => Value::Vector(floats).pack(out),
            (Datum::DateTime(datetime), DataType::Timestamp { .. }) => Value::Timestamp(*datetime).pack(out),
            _ => value.with_value(|value| value.pack(out)),
        }
        Ok(())
    }

    fn pack_json(&self, json: &Json, out: &mut Vec<u8>) {
        // A JSON column distinguishes JSON null from SQL NULL.
        if !matches!(json, Json::Null) && self.json_layout.matches_value(json) {
            self.json_layout.pack(json, out);
        } else {
            Value::Json(&json.to_compact_text()).pack(out);
        }
    }
}
