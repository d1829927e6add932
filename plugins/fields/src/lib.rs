//! Selects, renames, converts and sets a record's fields.

mod convert;

use std::collections::BTreeMap;

use rowmill_sdk::{Field, Record, Result, Transform, Value, Verdict, privacy};
use serde::Deserialize;
use serde_json::Value as Json;

/// The plugin's settings, in the order in which they are applied.
#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default)]
struct Fields {
    defaults: BTreeMap<Field, Json>,
    convert: BTreeMap<Field, convert::Conversion>,
    keep: Option<Vec<Field>>,
    drop: Vec<Field>,
    rename: BTreeMap<Field, Field>,
    case: Option<Case>,
    constants: BTreeMap<Field, Json>,
    ignore_missing: bool,

    /// The columns in `rename`, `defaults` and `convert`, which must exist unless `ignore_missing` is set.
    #[serde(skip)]
    required_fields: Vec<Field>,
    /// The paths in `keep` and `drop`, which must also exist: a misspelled `drop` would leak a sensitive field.
    #[serde(skip)]
    required_paths: Vec<Field>,
    /// Cache of output names: the entries of `rename`, and the camel-case name of every other field seen.
    #[serde(skip)]
    output_names: BTreeMap<Field, Field>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Case {
    Camel,
}

/// Converts to camel case, preserving leading underscores and uppercase letters: `_owner_ID` becomes `_ownerID`.
fn to_camel_case(name: &str) -> String {
    let body = name.trim_start_matches('_');
    let mut camel = name[..name.len() - body.len()].to_owned();
    let mut words = body.split('_');
    camel.extend(words.next());
    for mut characters in words.map(str::chars) {
        camel.extend(characters.next().into_iter().flat_map(char::to_uppercase));
        camel.extend(characters);
    }
    camel
}

impl Transform for Fields {
    fn prepare(&mut self) -> Result<()> {
        if !self.ignore_missing {
            self.required_paths = self.keep.iter().flatten().chain(&self.drop).copied().collect();
            self.required_fields =
                self.rename.keys().chain(self.defaults.keys()).chain(self.convert.keys()).copied().collect();
        }
        self.output_names = self.rename.clone();
        if let Some(keep) = &self.keep {
            privacy::declare_kept(keep);
        }
        privacy::declare_dropped(&self.drop);
        privacy::declare_renamed(&self.rename.clone().into_iter().collect::<Vec<(Field, Field)>>());
        if self.case.is_some() {
            privacy::declare_camel_case();
        }
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        if !self.required_paths.is_empty() {
            record.require_paths(&self.required_paths)?;
        }
        if !self.required_fields.is_empty()
            && let Err(error) = record.require(&self.required_fields)
            && record.has_fixed_columns()
        {
            return Err(error);
        }
        for (field, default) in &self.defaults {
            if matches!(record.value(field), None | Some(Value::Null)) {
                record.set(field, default);
            }
        }
        for (&field, conversion) in &self.convert {
            conversion.apply(record, field)?;
        }
        if let Some(keep) = &self.keep {
            record.retain_paths(keep);
        }
        if !self.drop.is_empty() {
            record.remove_paths(&self.drop);
        }
        let renames: Vec<(Field, Field)> = match self.case {
            None => self.rename.iter().map(|(from, to)| (*from, *to)).collect(),
            Some(Case::Camel) => record
                .fields()
                .into_iter()
                .map(|from| {
                    let entry = self.output_names.entry(from);
                    (from, *entry.or_insert_with(|| Field::named(&to_camel_case(&from.name()))))
                })
                .filter(|(from, to)| from != to)
                .collect(),
        };
        if !renames.is_empty() {
            record.rename(&renames)?;
        }
        for (field, constant) in &self.constants {
            record.set(field, constant);
        }
        Ok(Verdict::Keep)
    }
}

rowmill_sdk::export!(Fields);
