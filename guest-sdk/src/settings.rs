//! Deserializes a transform from its settings, and lists the setting names.

use serde::de::{Deserializer, Error, Visitor, value};

use crate::{Result, Transform, anyhow};

pub fn configure<T: Transform>(settings: &str) -> Result<T> {
    let mut transform: T = serde_json::from_str(settings).map_err(|error| {
        // The location refers to host-generated JSON, not to the pipeline file, so it is removed.
        let location = format!(" at line {} column {}", error.line(), error.column());
        anyhow!(error.to_string().replace(&location, ""))
    })?;
    transform.prepare()?;
    Ok(transform)
}

pub fn get_setting_names<T: Transform>() -> Vec<String> {
    let mut names = Vec::new();
    let _ = T::deserialize(FieldNameCollector(&mut names));
    names
}

/// A deserializer that records the field names of a struct, then fails.
struct FieldNameCollector<'a>(&'a mut Vec<String>);

impl<'de> Deserializer<'de> for FieldNameCollector<'_> {
    type Error = value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(Error::custom("FieldNameCollector provides no values"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        self.0.extend(fields.iter().map(|&name| name.to_owned()));
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
