//! Static analysis of which source fields a route masks or removes, from the steps that its plugins declare.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::hidden_fields::{ADDED_PREFIX, HiddenFields, format_path, is_overlapping, is_within};
use super::interface::PrivacyStep;
use super::lineage::QueryLineage;
use super::query_privacy::QueryRedaction;
use crate::record::TableName;
use crate::settings::SourceLocation;

#[derive(Default)]
pub struct Privacy {
    /// If the route has a query, the paths are those of the query's result.
    pub hidden_fields: HiddenFields,
    pub query: Option<QueryLineage>,
    pub query_redaction: QueryRedaction,
    /// Paths that are masked after the source table's key was copied, each with the location of its mask.
    masks_after_key_copy: Vec<(String, SourceLocation)>,
}

/// A copy of a value that is made before any mask applies to it.
struct CleartextCopy {
    source: String,
    /// The destination field. `None` for the key, the target, the routing or a script.
    destination: Option<String>,
}

/// The state of the analysis after a prefix of the steps.
#[derive(Default)]
struct PrivacyAnalysis {
    privacy: Privacy,
    /// Maps the current name of each renamed field to its name in the source.
    source_names: BTreeMap<String, String>,
    /// The source paths of the key fields. `None` while the key is the source table's.
    key: Option<Vec<String>>,
    is_source_key_copied: bool,
    /// The names that keep their underscores after a conversion to camel case. `None` before such a conversion.
    snake_case_names: Option<Vec<String>>,
    copies: Vec<CleartextCopy>,
    mask_locations: Vec<(String, SourceLocation)>,
}

impl PrivacyAnalysis {
    fn get_source_path(&self, path: &str) -> String {
        let (root, rest) = path.split_at(path.find('.').unwrap_or(path.len()));
        let renamed =
            self.source_names.iter().find(|(name, _)| is_within(name, root) && is_within(root, name));
        renamed.map_or_else(|| path.to_owned(), |(_, source_name)| format!("{source_name}{rest}"))
    }

    fn get_source_paths(&self, paths: &[String]) -> Vec<String> {
        paths.iter().map(|path| self.get_source_path(path)).collect()
    }

    /// Fails if `path` uses a name that an earlier step has changed. In a source without fixed columns, such
    /// a path would silently match nothing.
    fn check_path_is_current(&self, path: &str, location: &SourceLocation) -> Result<()> {
        let renamed = self.source_names.iter().find(|(_, source_name)| is_within(path, source_name));
        if let Some((name, _)) = renamed
            && self.get_source_path(path) == path
            && !self.source_names.contains_key(path)
        {
            bail!(
                "{location}: cannot hide `{path}`, which an earlier transform renames to `{name}`; use the new name"
            );
        }
        let root = path.split('.').next().unwrap_or_default();
        let is_renamed = |names: &Vec<String>| {
            root.trim_start_matches('_').contains('_') && names.iter().all(|name| name != root)
        };
        ensure!(
            !self.snake_case_names.as_ref().is_some_and(is_renamed),
            "{location}: cannot hide `{path}`, because an earlier transform changes names to camel case; use the new name"
        );
        Ok(())
    }

    fn apply_step(&mut self, step: &PrivacyStep, location: &SourceLocation) -> Result<()> {
        match step {
            PrivacyStep::Query(lineage) => self.privacy.query = Some(lineage.clone()),
            PrivacyStep::Mask { path, visible_characters } => {
                self.mask_path(path, *visible_characters, location)?
            }
            PrivacyStep::Drop(paths) => {
                for path in paths {
                    self.check_path_is_current(path, location)?;
                }
                self.privacy.hidden_fields.dropped.extend(self.get_source_paths(paths));
            }
            PrivacyStep::CamelCase => {
                self.snake_case_names = Some(self.source_names.keys().cloned().collect());
            }
            PrivacyStep::Add(names) => self.add_fields(names),
            PrivacyStep::Keep(paths) => self.privacy.hidden_fields.kept.push(self.get_source_paths(paths)),
            PrivacyStep::Rename(renames) => self.rename_fields(renames),
            PrivacyStep::SetKey(fields) => self.key = Some(self.get_source_paths(fields)),
            PrivacyStep::Copy { source: Some(source), destination } => {
                self.copy_field(self.get_source_path(source), destination)
            }
            PrivacyStep::Copy { source: None, destination } => self.copy_key(destination),
        }
        Ok(())
    }

    fn mask_path(&mut self, path: &str, visible_characters: u32, location: &SourceLocation) -> Result<()> {
        self.check_path_is_current(path, location)?;
        let source_path = self.get_source_path(path);
        // The key retains the value of a dropped field, and a mask does not apply to it there.
        if self.privacy.hidden_fields.is_removed(&source_path) {
            self.copy_key(&None);
        }
        if self.is_source_key_copied {
            self.privacy.masks_after_key_copy.push((source_path.clone(), location.clone()));
        }
        self.mask_locations.push((source_path.clone(), location.clone()));
        self.privacy.hidden_fields.masked.insert(source_path, visible_characters);
        Ok(())
    }

    fn add_fields(&mut self, names: &[String]) {
        let hidden = &mut self.privacy.hidden_fields;
        for name in names {
            let added_path = format!("{ADDED_PREFIX}{name}");
            hidden.added.push((added_path.clone(), hidden.kept.len()));
            self.source_names.insert(name.clone(), added_path);
        }
        if let Some(snake_case_names) = &mut self.snake_case_names {
            snake_case_names.extend_from_slice(names);
        }
    }

    fn rename_fields(&mut self, renames: &[(String, String)]) {
        let new_source_names: Vec<_> =
            renames.iter().map(|(from, to)| (to.clone(), self.get_source_path(from))).collect();
        self.source_names.retain(|name, _| renames.iter().all(|(from, _)| from != name));
        self.source_names.extend(new_source_names);
        if let Some(snake_case_names) = &mut self.snake_case_names {
            snake_case_names.extend(renames.iter().map(|(_, to)| to.clone()));
        }
    }

    fn copy_field(&mut self, source: String, destination: &Option<String>) {
        // A copy of a copy has the sources of the first copy.
        let inherited = self
            .copies
            .iter()
            .filter(|copy| copy.destination.as_ref().is_some_and(|path| is_overlapping(path, &source)));
        let mut sources: Vec<String> = inherited.map(|copy| copy.source.clone()).collect();
        if !self.privacy.hidden_fields.masked.keys().any(|masked| is_within(&source, masked)) {
            sources.push(source);
        }
        let destination = destination.as_ref().map(|path| self.get_source_path(path));
        self.copies.extend(
            sources.into_iter().map(|source| CleartextCopy { source, destination: destination.clone() }),
        );
    }

    fn copy_key(&mut self, destination: &Option<String>) {
        self.is_source_key_copied |= self.key.is_none();
        for source in self.key.clone().unwrap_or_default() {
            self.copy_field(source, destination);
        }
    }
}

fn describe_leak(location: &SourceLocation, path: &str, destination: Option<&str>) -> String {
    let (destination, alternative) = match destination {
        Some(field) => (format!("`{}`", format_path(field)), ", or mask or drop the copy too"),
        None => ("the key, target, routing or a script".to_owned(), ""),
    };
    format!(
        "{location}: masking `{}` leaves its clear value in {destination}, where an earlier transform copies it\n  \
         fix: put `mask` before that transform{alternative}",
        format_path(path)
    )
}

impl Privacy {
    /// Analyzes `steps`. Fails if a masked value would reach the sink through a copy.
    pub fn analyze<'a>(steps: impl Iterator<Item = (&'a PrivacyStep, &'a SourceLocation)>) -> Result<Self> {
        let mut analysis = PrivacyAnalysis::default();
        // For each mask, the number of copies that precede it.
        let mut copy_counts = Vec::new();
        for (step, location) in steps {
            analysis.apply_step(step, location)?;
            copy_counts.resize(analysis.mask_locations.len(), analysis.copies.len());
        }
        let is_visible = |copy: &&CleartextCopy| {
            copy.destination
                .as_ref()
                .is_none_or(|field| analysis.privacy.hidden_fields.get_visible_characters(field).is_none())
        };
        for ((path, location), copy_count) in analysis.mask_locations.iter().zip(copy_counts) {
            for copy in analysis.copies[..copy_count].iter().filter(is_visible) {
                ensure!(
                    !is_overlapping(&copy.source, path),
                    describe_leak(location, path, copy.destination.as_deref())
                );
            }
        }
        let copied = analysis
            .copies
            .iter()
            .filter(is_visible)
            .map(|copy| &copy.source)
            .filter(|source| !source.is_empty());
        let clear_key = analysis
            .key
            .iter()
            .flatten()
            .filter(|path| !analysis.privacy.hidden_fields.has_masked_value(path));
        analysis.privacy.hidden_fields.copied = copied.chain(clear_key).cloned().collect();
        analysis.privacy.hidden_fields.has_camel_case = analysis.snake_case_names.is_some();
        analysis.privacy.hidden_fields.has_derived_key =
            analysis.key.is_some() && !analysis.is_source_key_copied;
        let mut privacy = analysis.privacy;
        if let Some(lineage) = &privacy.query {
            privacy.check_key(&lineage.key_names)?;
            privacy.query_redaction =
                QueryRedaction::analyze(lineage, &privacy.hidden_fields, &analysis.mask_locations)?;
        }
        Ok(privacy)
    }

    /// Returns the key columns of the records that the transforms get, if the route's table has `table_key_names`.
    fn get_key_names<'a>(&'a self, table_key_names: &'a [String]) -> &'a [String] {
        self.query.as_ref().map_or(table_key_names, |lineage| &lineage.key_names)
    }

    /// Whether a key that is built from cleartext values could expose a masked value.
    pub fn may_mask_key(&self, table_key_names: &[String]) -> bool {
        self.hidden_fields.may_mask_key(self.get_key_names(table_key_names))
    }

    /// Whether the route masks a value of the column `name` of its table `table`.
    pub fn is_column_masked(&self, table: &TableName, name: &str) -> bool {
        match self.query {
            Some(_) => self.query_redaction.is_column_masked(table, name),
            None => self.hidden_fields.has_masked_value(name),
        }
    }

    /// Fails if a masked value would reach the sink through a copy of a table's key.
    pub fn check_key(&self, table_key_names: &[String]) -> Result<()> {
        let key_names = self.get_key_names(table_key_names);
        for (path, location) in &self.masks_after_key_copy {
            if key_names.iter().any(|name| is_overlapping(path, name)) {
                bail!(describe_leak(location, path, None));
            }
        }
        Ok(())
    }
}
