//! A deserialized value with its line number.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer};

pub struct Spanned<T> {
    pub value: T,
    /// For a YAML alias, the line of the alias rather than of its anchor.
    pub line: u64,
}

/// A string with its line number, before `${NAME}` expansion.
pub type SpannedString = Spanned<String>;

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Spanned<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let node = serde_saphyr::Spanned::deserialize(deserializer)?;
        Ok(Self { value: node.value, line: node.referenced.line() })
    }
}

impl<T: JsonSchema> JsonSchema for Spanned<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Spanned_{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}
