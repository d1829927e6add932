//! Follows the fields that a route masks or removes back through its query, to the source.

use anyhow::{Result, bail};

use super::hidden_fields::{FULLY_VISIBLE, HiddenFields};
use super::lineage::{QueryLineage, ResultField, SourceField, get_inner_path};
use crate::record::TableName;
use crate::settings::SourceLocation;

/// What the reports of a query's route and of its feeders must not show.
#[derive(Clone, Default, PartialEq)]
pub struct QueryRedaction {
    masked_sources: Vec<SourceField>,
    /// Whether the route masks or removes any field. A query's error can quote a value of any of its tables.
    pub hides_values: bool,
}

impl QueryRedaction {
    /// Fails if the source of a masked field reaches the sink in another field or in the key. `masks` has the path and
    /// the location of each mask.
    pub(super) fn analyze(
        lineage: &QueryLineage,
        hidden: &HiddenFields,
        masks: &[(String, SourceLocation)],
    ) -> Result<Self> {
        let mut masked_sources = Vec::new();
        for (mask_path, location) in masks {
            for source in lineage.find_sources(hidden, mask_path) {
                let mut uses = lineage.find_uses(&source).into_iter();
                if let Some((field, _)) = uses.find(|(field, path)| {
                    lineage.get_field_visibility(hidden, field, path) == FULLY_VISIBLE
                        && hidden.find_inner_path(mask_path, &field.path).is_none()
                }) {
                    bail!(describe_leak(location, mask_path, field, &source));
                }
                masked_sources.push(source);
            }
        }
        Ok(Self { masked_sources, hides_values: !hidden.is_empty() })
    }

    pub(super) fn is_column_masked(&self, table: &TableName, name: &str) -> bool {
        let column = SourceField { table: table.clone(), path: name.to_owned() };
        self.masked_sources.iter().any(|source| source.get_part_inside(&column).is_some())
    }
}

fn describe_leak(location: &SourceLocation, path: &str, field: &ResultField, source: &SourceField) -> String {
    let (destination, fix) = if field.is_key_only {
        ("the key".to_owned(), "give the route a `key`, or select the key as a field and hash it too")
    } else {
        (format!("`{}`", field.path), "mask that field too, or remove it from the query")
    };
    format!(
        "{location}: masking `{path}` leaves its clear value in {destination}, which the query also computes from \
         `{}` of {}\n  fix: {fix}",
        source.path, source.table
    )
}

impl QueryLineage {
    /// Returns the sources of the value that a transform of the route names by `path`.
    fn find_sources(&self, hidden: &HiddenFields, path: &str) -> Vec<SourceField> {
        let get_sources = |field: &ResultField| {
            Some(field.get_sources_of_part(&hidden.find_inner_path(path, &field.path)?))
        };
        self.fields.iter().filter_map(get_sources).flatten().collect()
    }

    /// Returns the sources of all fields, and of each masked or dropped part of a field.
    pub(crate) fn list_sources(&self, hidden: &HiddenFields) -> Vec<SourceField> {
        let hidden_parts = hidden.iter_hidden_paths().flat_map(|path| self.find_sources(hidden, path));
        self.fields.iter().flat_map(|field| field.sources.clone()).chain(hidden_parts).collect()
    }

    /// Returns how many characters of the part `path` of `field` reach the sink.
    fn get_field_visibility(&self, hidden: &HiddenFields, field: &ResultField, path: &str) -> u32 {
        if field.is_key_only {
            if hidden.replaces_key() { 0 } else { FULLY_VISIBLE }
        } else if hidden.matches_exactly(path) {
            hidden.get_visibility(path, &self.key_names)
        } else {
            FULLY_VISIBLE
        }
    }

    /// Returns how many characters of `source` reach the sink, or `None` if no field is computed from it.
    pub(crate) fn get_source_visibility(&self, hidden: &HiddenFields, source: &SourceField) -> Option<u32> {
        let uses = self.find_uses(source).into_iter();
        uses.map(|(field, path)| self.get_field_visibility(hidden, field, &path)).max()
    }

    /// Returns how many characters of the result's `path` reach the sink, or `None` if the result lacks it.
    pub(crate) fn get_result_visibility(&self, hidden: &HiddenFields, path: &str) -> Option<u32> {
        let get_visibility = |field: &ResultField| {
            let path = format!("{}{}", field.path, get_inner_path(path, &field.path)?);
            Some(self.get_field_visibility(hidden, field, &path))
        };
        self.fields.iter().filter_map(get_visibility).max()
    }
}
