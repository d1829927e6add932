//! The static structure of JSON values.

use std::sync::Arc;

use rowmill_core::record::DataType;

use super::{Json, SqlType};

/// What the query's text proves about a JSON value. It gives the mapping of a result column.
///
/// At run time any value can be null, and any member can be absent.
#[derive(Clone)]
pub enum JsonShape {
    /// A value of this SQL type. With the type of the NULL literal, the value is always null. With the JSON
    /// type, it is the unchanged value of a source's column.
    Scalar(SqlType),
    Array(Arc<JsonShape>),
    /// The members, sorted by `Json::compare_keys`.
    Object(Vec<(String, JsonShape)>),
    Unknown,
}

impl JsonShape {
    /// The shape of a value that is always null, and of the elements of an empty array.
    pub fn null() -> Self {
        Self::Scalar(SqlType::new(DataType::Unknown))
    }

    /// Returns the shape that a value of `sql_type` has inside an array or an object.
    pub fn from_type(sql_type: &SqlType) -> Self {
        match &sql_type.json_shape {
            Some(shape) => Self::clone(shape),
            None if sql_type.is_dynamic => Self::Unknown,
            None => Self::Scalar(sql_type.clone()),
        }
    }

    /// Returns the JSON type that has this shape.
    pub fn into_type(self) -> SqlType {
        let mut sql_type = SqlType::new(DataType::Json);
        sql_type.json_shape = Some(Arc::new(self));
        sql_type
    }

    /// Returns a shape that describes the values of both `self` and `other`.
    pub fn unify(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Scalar(null), shape) | (shape, Self::Scalar(null))
                if null.data_type == DataType::Unknown && !null.is_dynamic =>
            {
                shape.clone()
            }
            (Self::Scalar(left), Self::Scalar(right)) => unify_scalars(left, right),
            (Self::Array(left), Self::Array(right)) => Self::Array(Arc::new(left.unify(right))),
            (Self::Object(left), Self::Object(right)) => {
                let mut members = left.clone();
                for (key, shape) in right {
                    match Json::search_members(&members, key) {
                        Ok(index) => members[index].1 = members[index].1.unify(shape),
                        Err(index) => members.insert(index, (key.clone(), shape.clone())),
                    }
                }
                Self::Object(members)
            }
            _ => Self::Unknown,
        }
    }
}

fn unify_scalars(left: &SqlType, right: &SqlType) -> JsonShape {
    let is_number = |sql_type: &SqlType| {
        sql_type.data_type.is_number() && !matches!(sql_type.data_type, DataType::Bool | DataType::Bit { .. })
    };
    if left.is_dynamic || right.is_dynamic {
        return JsonShape::Unknown;
    }
    let has_common_type = left.data_type == right.data_type
        || (is_number(left) && is_number(right))
        || (left.is_text() && right.is_text());
    if !has_common_type {
        return JsonShape::Unknown;
    }
    let mut common_type = left.clone();
    common_type.data_type = left.data_type.widen(right.data_type);
    JsonShape::Scalar(common_type)
}
