//! The keys by which ORDER BY sorts and GROUP BY groups.

use super::{Datum, DatumComparator, Json, SqlType};
use crate::error::QueryResult;
use crate::expression::Session;

/// The first byte of a key. Values of a static type that are not NULL all have the tag `NUMBER`.
mod tag {
    pub const NULL: u8 = 0;
    pub const NUMBER: u8 = 1;
    pub const TEXT: u8 = 2;
    pub const BYTES: u8 = 3;
    pub const DATETIME: u8 = 4;
    pub const TIME: u8 = 5;
    pub const JSON: u8 = 6;
}

#[derive(Clone)]
pub struct SortKeyEncoder {
    sql_type: SqlType,
    /// The comparator of the type, or of text if the type is dynamic.
    comparator: DatumComparator,
}

impl SortKeyEncoder {
    pub fn new(sql_type: &SqlType, session: &Session) -> QueryResult<Self> {
        Ok(Self { sql_type: sql_type.clone(), comparator: DatumComparator::new(sql_type, session)? })
    }

    /// Appends a prefix-free key that sorts as ORDER BY does, and is equal exactly for the values of one group.
    #[inline]
    pub fn write_key(&self, value: &Datum, out: &mut Vec<u8>) {
        if value.is_null() {
            return out.push(tag::NULL);
        }
        if self.sql_type.is_dynamic {
            return self.write_dynamic_key(value, out);
        }
        out.push(tag::NUMBER);
        match value {
            Datum::Text(text) if let Some(ordinal) = self.sql_type.find_ordinal(text) => {
                DatumComparator::Integer.write_key(&Datum::Uint(ordinal), out);
            }
            Datum::Decimal(number) if let Some(scale) = self.sql_type.get_fixed_scale() => {
                self.comparator.write_key(&Datum::Decimal(number.round(scale.into())), out);
            }
            _ => self.comparator.write_key(value, out),
        }
    }

    fn write_dynamic_key(&self, value: &Datum, out: &mut Vec<u8>) {
        let (tag, comparator) = match value {
            Datum::Text(_) => (tag::TEXT, &self.comparator),
            Datum::Bytes(_) => (tag::BYTES, &DatumComparator::Bytes),
            Datum::Date(_) | Datum::DateTime(_) => (tag::DATETIME, &DatumComparator::Temporal),
            Datum::Time(_) => (tag::TIME, &DatumComparator::Temporal),
            Datum::Json(Json::Text(text)) => return self.write_dynamic_key(&Datum::Text(text.clone()), out),
            Datum::Json(
                Json::Bool(_) | Json::Int(_) | Json::Uint(_) | Json::Double(_) | Json::Decimal(_),
            ) => (tag::NUMBER, &DatumComparator::Decimal),
            Datum::Json(_) => (tag::JSON, &DatumComparator::Json),
            _ => (tag::NUMBER, &DatumComparator::Decimal),
        };
        out.push(tag);
        comparator.write_key(value, out);
    }
}

#[cfg(test)]
mod tests {
    use rowmill_core::record::{DataType, TextProperties};

    use super::*;
    use crate::value::Decimal;

    #[test]
    fn keys_are_ordered_and_prefix_free() {
        let labels = vec!["b".to_owned(), "a".to_owned()];
        let properties = TextProperties { labels, ..TextProperties::default() }.intern();
        let session = Session::new(properties);
        let enum_type =
            SqlType { text_properties: Some(properties), ..SqlType::new(DataType::Enum { characters: 1 }) };
        let to_decimal = |text| Datum::Decimal(Decimal::parse(text).unwrap());
        let cases = [
            (SqlType::integer(8), [i64::MIN, -256, -1, 0, 255, 256].map(Datum::Int).to_vec()),
            (SqlType::double(None), [-2.0, -0.5, -0.0, 1e-300, 3.0].map(Datum::Double).to_vec()),
            (
                SqlType::decimal(65, 2),
                ["-1e50", "-1.25", "-1.2", "0", "0.01", "1.2", "1.25", "10"].map(to_decimal).to_vec(),
            ),
            (session.make_text_type(9), ["", "a\t", "a", "ab"].map(Datum::from_text).to_vec()),
            (enum_type, ["b", "a"].map(Datum::from_text).to_vec()),
            (
                SqlType::dynamic(),
                vec![Datum::Int(1), to_decimal("1.5"), Datum::Uint(2), Datum::from_text("0")],
            ),
        ];
        for (sql_type, values) in cases {
            let encoder = SortKeyEncoder::new(&sql_type, &session).unwrap();
            let mut previous_key = Vec::new();
            encoder.write_key(&Datum::Null, &mut previous_key);
            for value in values {
                let mut key = Vec::new();
                encoder.write_key(&value, &mut key);
                assert!(previous_key < key && !key.starts_with(&previous_key), "{value:?}");
                previous_key = key;
            }
        }
    }
}
