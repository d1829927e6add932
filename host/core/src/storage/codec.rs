//! Encodes stored values with postcard, which identifies fields and variants by order, not by name.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::error::StorageError;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(128);
    encode_into(value, &mut bytes);
    bytes
}

pub fn encode_into(value: &impl Serialize, output: &mut Vec<u8>) {
    postcard::to_io(value, output).expect("writing to a vector cannot fail");
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).context(StorageError::Corrupt)
}

/// Decodes the values that successive calls to `encode_into` have appended.
pub fn decode_all<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> Result<Vec<T>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let value;
        (value, bytes) = postcard::take_from_bytes(bytes).context(StorageError::Corrupt)?;
        values.push(value);
    }
    Ok(values)
}
