//! Typed sections: `source`, each sink and `state`, whose `type` determines their other settings.
//!
//! Serde buffers the values of an internally tagged enum or a flattened struct, which loses their line
//! numbers. So the first pass over the file reads only a section's `type` and setting names, and the type's
//! validator reads each of its settings structs in a pass of its own.

use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::reflection::get_field_names;
use super::{Diagnostics, Spanned, SpannedString, file};

/// One value of a section's `type`. `T` holds the validated settings.
pub struct SectionType<T> {
    /// The type name, followed by its aliases.
    pub names: &'static [&'static str],
    /// Every struct that `validate` reads. Their fields are the settings that the type accepts.
    pub settings: &'static [SettingsStruct],
    /// Validates the section. Must add an error to the diagnostics if it returns `None`.
    pub validate: fn(&Section<'_>, &mut Diagnostics) -> Option<T>,
}

/// Describes a struct that holds some of a section's settings.
pub struct SettingsStruct {
    get_field_names: fn() -> &'static [&'static str],
    pub(super) build_schema: fn(&mut SchemaGenerator) -> Schema,
}

impl SettingsStruct {
    /// Describes `T`, which must ignore unknown fields. A required setting is an `Option` with
    /// `#[schemars(required)]` that the validator passes to `Diagnostics::require_setting`, so that the other
    /// settings are validated in its absence.
    pub const fn of<T: DeserializeOwned + JsonSchema>() -> Self {
        Self { get_field_names: get_field_names::<T>, build_schema: T::json_schema }
    }
}

impl<T> SectionType<T> {
    fn get_setting_names(&self) -> impl Iterator<Item = &'static str> {
        self.settings.iter().flat_map(|settings| (settings.get_field_names)()).copied()
    }
}

/// Implemented by the validated form of a typed section.
pub(super) trait SectionRegistry: Sized + 'static {
    /// The term for the section's `type` in error messages.
    const TYPE_DESCRIPTION: &'static str;
    const TYPES: &'static [SectionType<Self>];
}

/// One section of the pipeline file, from which a validator deserializes its settings.
pub struct Section<'a> {
    /// The value of `type`.
    pub kind: &'a SpannedString,
    pub pipeline_name: &'a str,
    yaml: &'a str,
    /// The keys that lead from the document's root to the section.
    path: &'a [&'a str],
}

impl Section<'_> {
    /// Deserializes the section as `T`. Reports the first setting that has the wrong YAML type.
    pub fn read<T: DeserializeOwned>(&self, diagnostics: &mut Diagnostics) -> Option<T> {
        file::parse_with_seed(self.yaml, PathSeed { path: self.path, output: PhantomData }, diagnostics)
    }
}

/// The `type` and setting names of a section, from the first pass. The valid types are `T::TYPES`.
pub(super) struct SectionOutline<T> {
    pub kind: SpannedString,
    /// The name of each setting that is not null, with the line of its value.
    setting_names: Vec<Spanned<&'static str>>,
    registry: PhantomData<T>,
}

impl<T: SectionRegistry> SectionOutline<T> {
    /// Runs the validator of the section's type. `path` locates the section in `yaml`.
    pub fn validate(
        &self,
        yaml: &str,
        path: &[&str],
        pipeline_name: &str,
        diagnostics: &mut Diagnostics,
    ) -> Option<T> {
        let mut choices = Vec::new();
        for section_type in T::TYPES {
            choices.extend(section_type.names.iter().map(|name| (*name, section_type)));
        }
        let section_type = diagnostics.parse_choice(&self.kind, T::TYPE_DESCRIPTION, &choices)?;
        for name in &self.setting_names {
            if !section_type.get_setting_names().any(|accepted_name| accepted_name == name.value) {
                diagnostics.add(name, format!("type `{}` has no setting `{}`", self.kind.value, name.value));
            }
        }
        (section_type.validate)(&Section { kind: &self.kind, pipeline_name, yaml, path }, diagnostics)
    }
}

impl<'de, T: SectionRegistry> Deserialize<'de> for SectionOutline<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(OutlineVisitor(PhantomData))
    }
}

struct OutlineVisitor<T>(PhantomData<T>);

impl<'de, T: SectionRegistry> Visitor<'de> for OutlineVisitor<T> {
    type Value = SectionOutline<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a mapping with a `type`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut known_names = vec!["type"];
        for name in T::TYPES.iter().flat_map(SectionType::get_setting_names) {
            if !known_names.contains(&name) {
                known_names.push(name);
            }
        }
        let mut kind = None;
        let mut setting_names = Vec::new();
        while let Some(name) = entries.next_key_seed(SettingNameSeed { known_names: &known_names })? {
            if name == "type" {
                kind = Some(entries.next_value()?);
            } else if let Some(setting) = entries.next_value::<Option<Spanned<IgnoredAny>>>()? {
                setting_names.push(Spanned { value: name, line: setting.line });
            }
        }
        let kind = kind.ok_or_else(|| de::Error::missing_field("type"))?;
        Ok(SectionOutline { kind, setting_names, registry: PhantomData })
    }
}

/// Deserializes a key. Fails unless it is in `known_names`.
struct SettingNameSeed<'a> {
    known_names: &'a [&'static str],
}

impl<'de> DeserializeSeed<'de> for SettingNameSeed<'_> {
    type Value = &'static str;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_identifier(self)
    }
}

impl Visitor<'_> for SettingNameSeed<'_> {
    type Value = &'static str;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a setting name")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Self::Value, E> {
        match self.known_names.iter().find(|known_name| **known_name == name) {
            Some(known_name) => Ok(known_name),
            // `unknown_field` requires a static slice. The error ends the parse, so this leaks at most once
            // per invalid file.
            None => Err(E::unknown_field(name, self.known_names.to_vec().leak())),
        }
    }
}

/// Deserializes the value at `path` as `T`, and skips all other values.
struct PathSeed<'a, T> {
    path: &'a [&'a str],
    output: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> DeserializeSeed<'de> for PathSeed<'_, T> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        if self.path.is_empty() { T::deserialize(deserializer) } else { deserializer.deserialize_map(self) }
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for PathSeed<'_, T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<T, A::Error> {
        let mut value = None;
        while let Some(key) = entries.next_key::<String>()? {
            if key == self.path[0] {
                value =
                    Some(entries.next_value_seed(PathSeed { path: &self.path[1..], output: PhantomData })?);
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        value.ok_or_else(|| de::Error::custom(format!("the key `{}` is missing", self.path[0])))
    }
}
