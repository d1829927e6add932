//! SQL values and their types.

mod comparator;
mod datum;
mod decimal;
mod json;
mod json_order;
mod json_packing;
mod json_parser;
mod json_shape;
mod json_text;
mod number_text;
mod result;
mod result_json;
#[cfg(test)]
mod result_tests;
mod sort_key;
mod sql_type;

pub(crate) use comparator::{DatumComparator, compare_text};
pub use datum::Datum;
pub use decimal::Decimal;
pub use json::Json;
pub use json_parser::parse_json_string;
pub use json_shape::JsonShape;
pub use number_text::format_double;
pub(crate) use number_text::{
    DOUBLE_COLUMN_TEXT_LENGTH, format_fixed, format_narrow_double, measure_number_prefix,
};
pub use result::ResultEncoder;
pub use sort_key::SortKeyEncoder;
pub use sql_type::{Coercibility, MAX_DECIMAL_PRECISION, MAX_DECIMAL_SCALE, Origin, SqlType};
