//! The `comparison`, `paths` and `privacy` interfaces for native tests, whose rows have no column types.
//!
//! Numbers compare as doubles and other values by their text, and a path names one top-level field.
//! `rowmill plugin test` runs the host's own implementation.

use super::native::{format_text, host, to_handle, with_mock_host};
use crate::Value;

pub mod comparison {
    use super::*;

    pub fn compare(row: u32, field: u32, constant: &Value) -> Result<Option<i32>, String> {
        let value = host::get(row, field).unwrap_or(Value::Null);
        let Some((left, right)) = format_text(&value).zip(format_text(constant)) else { return Ok(None) };
        let are_texts = matches!((&value, constant), (Value::Text(_), Value::Text(_)));
        Ok(Some(match (left.parse::<f64>(), right.parse::<f64>()) {
            (Ok(left), Ok(right)) if !are_texts => left.total_cmp(&right) as i32,
            _ => left.cmp(&right) as i32,
        }))
    }

    pub fn compare_fields(
        row: u32,
        field: u32,
        other_row: u32,
        other_field: u32,
    ) -> Result<Option<i32>, String> {
        compare(row, field, &host::get(other_row, other_field).unwrap_or(Value::Null))
    }

    pub fn prepare_set(constants: &[Value]) -> u32 {
        with_mock_host(|mock_host| {
            mock_host.constant_sets.push(constants.to_vec());
            to_handle(mock_host.constant_sets.len() - 1)
        })
    }

    pub fn is_in_set(row: u32, field: u32, constants: u32) -> Result<Option<bool>, String> {
        let constants = with_mock_host(|mock_host| mock_host.constant_sets[constants as usize].clone());
        let is_equal = |constant: &Value| compare(row, field, constant) == Ok(Some(0));
        Ok(host::get_text(row, field).map(|_| constants.iter().any(is_equal)))
    }
}

pub mod paths {
    pub use super::host::{find_absent as find_absent_root, remove as remove_paths, retain as retain_paths};
    use super::*;

    pub fn get_values(row: u32, path: u32) -> Vec<Value> {
        host::get(row, path).into_iter().collect()
    }

    pub fn get_texts(row: u32, path: u32) -> Vec<String> {
        host::get_text(row, path).into_iter().collect()
    }

    pub fn replace_texts(row: u32, path: u32, texts: &[String]) {
        let key_fields = host::key_fields(row);
        for text in texts {
            host::set(row, path, &Value::Text(text.clone()));
        }
        if key_fields.contains(&path) {
            host::key_by(row, &key_fields).expect("the row has the fields of its key");
        }
    }

    pub fn is_in_key(row: u32, path: u32) -> bool {
        host::key_fields(row).contains(&path)
    }
}

/// No-ops: declarations apply to a whole route, and a native test runs one transform.
pub mod privacy {
    pub fn declare_masked(_: u32, _: u32) {}
    pub fn declare_dropped(_: &[u32]) {}
    pub fn declare_kept(_: &[u32]) {}
    pub fn declare_renamed(_: &[(u32, u32)]) {}
    pub fn declare_camel_case() {}
    pub fn declare_added(_: &[u32]) {}
    pub fn declare_key(_: &[u32]) {}
    pub fn declare_copy(_: Option<u32>, _: Option<u32>) {}
}
