//! Packs JSON whose shape is known as objects with typed members, from which a sink derives an exact mapping.

use compact_str::CompactString;
use rowmill_core::record::{DataType, Time, Value, pack_member, pack_member_header};

use super::{Json, JsonShape};

/// How a JSON value is packed in a record. Every layout yields the JSON that MySQL returns.
#[derive(Clone)]
pub(super) enum JsonLayout {
    /// The core value of a scalar, in a field of this type.
    Scalar(DataType),
    /// A `Value::Json`, in a field of this type.
    Text(DataType),
    /// A `Value::Object`. The members are sorted by `Json::compare_keys`.
    Object(Vec<MemberLayout>),
    /// A `Value::Array` of objects and nulls.
    Nested(Vec<MemberLayout>),
}

#[derive(Clone)]
pub(super) struct MemberLayout {
    key: CompactString,
    /// The packed key and data type.
    header: Vec<u8>,
    layout: JsonLayout,
}

impl JsonLayout {
    /// Returns the layout of a result column, which has the JSON type even if its value is a scalar.
    pub fn for_column(shape: &JsonShape) -> Self {
        match Self::for_member(shape) {
            Self::Scalar(_) => Self::Text(DataType::InferredJson),
            layout => layout,
        }
    }

    fn for_member(shape: &JsonShape) -> Self {
        match shape {
            JsonShape::Scalar(sql_type) => match sql_type.data_type {
                _ if sql_type.is_dynamic => Self::Text(DataType::InferredJson),
                data_type @ (DataType::Json | DataType::Geometry) => Self::Text(data_type),
                DataType::InferredJson | DataType::Object | DataType::Nested => {
                    Self::Text(DataType::InferredJson)
                }
                // An index maps undeclared text in MySQL's datetime format as a date with that format.
                DataType::DateTime { .. } | DataType::Timestamp { .. } | DataType::Bit { .. } => {
                    Self::Scalar(DataType::ANY_TEXT)
                }
                DataType::Float => Self::Scalar(DataType::Double),
                data_type => Self::Scalar(data_type),
            },
            JsonShape::Object(members) => Self::Object(make_member_layouts(members)),
            JsonShape::Array(element) if let JsonShape::Object(members) = element.as_ref() => {
                Self::Nested(make_member_layouts(members))
            }
            JsonShape::Array(_) | JsonShape::Unknown => Self::Text(DataType::InferredJson),
        }
    }

    pub fn get_data_type(&self) -> DataType {
        match self {
            Self::Scalar(data_type) | Self::Text(data_type) => *data_type,
            Self::Object(_) => DataType::Object,
            Self::Nested(_) => DataType::Nested,
        }
    }

    /// Whether `pack` accepts `json`. A column of a recursive CTE has the shape of its first branch, which the
    /// values of the other branches need not have.
    #[inline]
    pub fn matches_value(&self, json: &Json) -> bool {
        match (self, json) {
            (Self::Text(_), _) | (_, Json::Null) | (Self::Object(_), Json::Object(_)) => true,
            (Self::Scalar(data_type), _) => *data_type != DataType::Unknown && !json.is_container(),
            (Self::Nested(_), Json::Array(elements)) => {
                elements.iter().all(|element| matches!(element, Json::Object(_) | Json::Null))
            }
            _ => false,
        }
    }

    pub fn pack(&self, json: &Json, out: &mut Vec<u8>) {
        match (self, json) {
            (_, Json::Null) => Value::Null.pack(out),
            (Self::Scalar(_), _) => pack_scalar(json, out),
            (Self::Object(layouts), _) => pack_object(layouts, json, out),
            (Self::Nested(layouts), _) => Value::pack_array(out, |out| {
                for element in json.as_elements() {
                    pack_object(layouts, element, out);
                }
            }),
            (Self::Text(_), _) => Value::Json(&json.to_compact_text()).pack(out),
        }
    }
}

fn make_member_layouts(members: &[(String, JsonShape)]) -> Vec<MemberLayout> {
    let make_layout = |(key, shape): &(String, JsonShape)| {
        let layout = JsonLayout::for_member(shape);
        let mut header = Vec::new();
        pack_member_header(key, layout.get_data_type(), &mut header);
        MemberLayout { key: key.into(), header, layout }
    };
    members.iter().map(make_layout).collect()
}

#[inline]
fn pack_scalar(json: &Json, out: &mut Vec<u8>) {
    match json {
        Json::Time(time) => Value::Time(Time { fraction_digits: 6, ..*time }).pack(out),
        // A sink writes an invalid date as null, because a date field cannot index it.
        Json::DateTime(datetime) | Json::Timestamp(datetime) if !datetime.is_valid_date() => {
            Value::Null.pack(out);
        }
        Json::DateTime(_) | Json::Timestamp(_) => Value::Text(&json.to_unquoted_text()).pack(out),
        _ => json.pack_element(out),
    }
}

/// Packs `json`, which is an object or null.
fn pack_object(layouts: &[MemberLayout], json: &Json, out: &mut Vec<u8>) {
    let Json::Object(members) = json else { return Value::Null.pack(out) };
    Value::pack_object(out, |out| {
        for (index, (key, value)) in members.iter().enumerate() {
            // The index differs only if an earlier member is absent.
            let member_layout = layouts.iter().skip(index).find(|member_layout| member_layout.key == *key);
            match member_layout.filter(|member_layout| member_layout.layout.matches_value(value)) {
                Some(MemberLayout { header, layout, .. }) => {
                    out.extend_from_slice(header);
                    layout.pack(value, out);
                }
                None => pack_member(key, DataType::InferredJson, Value::Json(&value.to_compact_text()), out),
            }
        }
    });
}
