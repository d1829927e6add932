//! SQL's `IN`, in constant time for lists of only integers or only text.

use std::cmp::Ordering;

use anyhow::Result;
use foldhash::{HashMap, HashSet};

use super::{Coercion, Comparator, Operand, compare};
use crate::record::{DataType, Value, unpack_values};

pub struct ConstantSet {
    packed: Vec<u8>,
    /// The constants, if they are all integers.
    integers: Option<HashSet<i64>>,
    /// The constants' keys, if all constants are text, by the memory address of each compared `TextProperties`.
    text_keys: Option<HashMap<usize, HashSet<Vec<u8>>>>,
}

impl ConstantSet {
    pub fn new(packed: Vec<u8>) -> Self {
        let to_integer = |value| if let Value::Int(integer) = value { Some(integer) } else { None };
        let integers = unpack_values(&packed).map(to_integer).collect();
        let is_text = unpack_values(&packed).all(|value| matches!(value, Value::Text(_)));
        Self { integers, text_keys: is_text.then(HashMap::default), packed }
    }

    /// Returns whether `field` equals a constant, or `None` if `field` is null.
    pub fn contains(&mut self, field: &Operand<'_>) -> Result<Option<bool>> {
        match (field.value, &self.integers, &mut self.text_keys) {
            (Value::Null, ..) => Ok(None),
            (Value::Int(integer), Some(integers), _) if field.data_type != DataType::Year => {
                Ok(Some(integers.contains(&integer)))
            }
            (Value::Text(_), _, Some(text_keys)) => {
                let comparator = Comparator::new(field, &Coercion::None)?;
                let make_key = |operand: &Operand<'_>| {
                    let mut key = Vec::new();
                    comparator.write_key(operand, &mut key);
                    key
                };
                let properties_address =
                    field.text_properties.map_or(0, |text| std::ptr::from_ref(text).addr());
                let keys = text_keys.entry(properties_address).or_insert_with(|| {
                    unpack_values(&self.packed)
                        .map(|value| make_key(&Operand::from_constant(value)))
                        .collect()
                });
                Ok(Some(keys.contains(&make_key(field))))
            }
            _ => self.search_linearly(field).map(Some),
        }
    }

    fn search_linearly(&self, field: &Operand<'_>) -> Result<bool> {
        let has_several_constants = unpack_values(&self.packed).nth(1).is_some();
        let expands_years =
            !has_several_constants || field.text_properties.is_some_and(|text| text.expands_years_in_lists);
        let mut field = *field;
        // As a plain integer, the field does not convert two-digit constants to years.
        if field.data_type == DataType::Year && !expands_years {
            field.data_type = DataType::from_value(field.value);
        }
        for constant in unpack_values(&self.packed) {
            if compare(&field, &Operand::from_constant(constant))? == Some(Ordering::Equal) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
