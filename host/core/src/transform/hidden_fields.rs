//! The fields that a route masks or removes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::lineage::get_inner_path;

/// The number of visible characters of a value that is not hidden.
pub const FULLY_VISIBLE: u32 = u32::MAX;

/// Prefixes the path of a field that a transform adds, to distinguish it from a source field of the same
/// name.
pub(super) const ADDED_PREFIX: char = '+';

/// The fields that a route masks or removes, by their paths in the source row, before any rename.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HiddenFields {
    /// Maps each masked path to the number of characters that stay visible.
    pub(super) masked: BTreeMap<String, u32>,
    pub(super) dropped: Vec<String>,
    /// For each `keep` step, the paths that it retains.
    pub(super) kept: Vec<Vec<String>>,
    /// The path of each added field, with the number of `keep` steps that precede its addition.
    pub(super) added: Vec<(String, usize)>,
    /// The paths whose cleartext values reach the sink in another field, or outside the fields.
    pub(super) copied: Vec<String>,
    /// Whether a transform replaces the key of the source table.
    pub(super) has_derived_key: bool,
    pub(super) has_camel_case: bool,
}

/// Whether `path` is `ancestor` or inside it. Case and underscores are ignored, as `case: camel` changes them.
pub(super) fn is_within(path: &str, ancestor: &str) -> bool {
    let normalize = |path: &str| path.to_lowercase().replace('_', "") + ".";
    ancestor.is_empty() || normalize(path).starts_with(&normalize(ancestor))
}

pub(super) fn format_path(path: &str) -> &str {
    path.trim_start_matches(ADDED_PREFIX)
}

pub(super) fn is_overlapping(left: &str, right: &str) -> bool {
    is_within(left, right) || is_within(right, left)
}

impl HiddenFields {
    pub fn is_empty(&self) -> bool {
        self.masked.is_empty() && self.dropped.is_empty() && self.kept.is_empty()
    }

    pub fn has_masks(&self) -> bool {
        !self.masked.is_empty()
    }

    /// Whether a key that is built from the source's cleartext values could expose a masked value.
    pub fn may_mask_key(&self, key_names: &[String]) -> bool {
        key_names.iter().any(|name| self.has_hidden_value(name)) || (self.has_derived_key && self.has_masks())
    }

    /// Whether the top-level field `name`, or a value inside it, is masked.
    pub fn has_masked_value(&self, name: &str) -> bool {
        self.masked.keys().any(|path| is_overlapping(path, name))
    }

    /// Whether any part of the top-level field `name`, of the source or added, is masked or removed.
    pub fn has_hidden_value(&self, name: &str) -> bool {
        let added_path = format!("{ADDED_PREFIX}{name}");
        let is_hidden = |path: &str| {
            self.has_masked_value(path)
                || self.is_removed(path)
                || self.dropped.iter().any(|dropped| is_overlapping(dropped, path))
        };
        is_hidden(name) || (self.get_preceding_keep_count(&added_path).is_some() && is_hidden(&added_path))
    }

    /// The number of `keep` steps before the field of `path` is added. `None` if `path` is not in an added
    /// field.
    fn get_preceding_keep_count(&self, path: &str) -> Option<usize> {
        self.added.iter().rev().find(|(added, _)| is_within(path, added)).map(|&(_, keep_count)| keep_count)
    }

    /// Whether `new` hides `path` only in a spelling, with or without underscores, that the field no longer has.
    fn is_misspelled_in(&self, new: &Self, path: &str) -> bool {
        let was_camel_case = self.has_camel_case && path != path.to_lowercase();
        let mut equivalent_paths = new
            .masked
            .keys()
            .chain(&new.dropped)
            .filter(|other| is_within(path, other) && is_within(other, path));
        !new.has_camel_case
            && equivalent_paths.any(|other| (other.to_lowercase() == path.to_lowercase()) == was_camel_case)
    }

    fn is_copied(&self, path: &str, key_names: &[String]) -> bool {
        let clear_key_names =
            key_names.iter().filter(|name| !self.has_derived_key && !self.has_masked_value(name));
        self.copied.iter().chain(clear_key_names).any(|copied| is_overlapping(path, copied))
    }

    pub(super) fn is_removed(&self, path: &str) -> bool {
        self.dropped.iter().any(|dropped| is_within(path, dropped)) || self.is_omitted_by_keep(path)
    }

    fn is_omitted_by_keep(&self, path: &str) -> bool {
        let first_keep_index = self.get_preceding_keep_count(path).unwrap_or(0);
        let is_retained = |kept_paths: &Vec<String>| kept_paths.iter().any(|kept| is_overlapping(path, kept));
        !self.kept[first_keep_index..].iter().all(is_retained)
    }

    /// Returns the number of characters of `path` that reach the sink, or `None` if `path` is not masked.
    pub(super) fn get_visible_characters(&self, path: &str) -> Option<u32> {
        if self.is_removed(path) {
            return Some(0);
        }
        let masks = self.masked.iter().filter(|(masked, _)| is_within(path, masked));
        masks.map(|(_, &visible_characters)| visible_characters).min()
    }

    /// Returns the number of characters of `path` that reach the sink, in its field, in a copy or in the key.
    pub(crate) fn get_visibility(&self, path: &str, key_names: &[String]) -> u32 {
        let visible_characters =
            self.get_visible_characters(path).filter(|_| !self.is_copied(path, key_names));
        visible_characters.unwrap_or(FULLY_VISIBLE)
    }

    /// Like `get_visibility`, for a path in a field that a transform adds. `None` if no transform adds that field.
    pub(crate) fn get_added_visibility(&self, path: &str) -> Option<u32> {
        let added_path = format!("{ADDED_PREFIX}{path}");
        self.get_preceding_keep_count(&added_path).map(|_| self.get_visibility(&added_path, &[]))
    }

    /// Yields the masked and dropped paths, except those in added fields.
    pub(crate) fn iter_hidden_paths(&self) -> impl Iterator<Item = &String> {
        self.masked.keys().chain(&self.dropped).filter(|path| !path.starts_with(ADDED_PREFIX))
    }

    /// Yields the paths of the added fields, and the masked and dropped paths in them.
    pub(crate) fn iter_added_paths(&self) -> impl Iterator<Item = &str> {
        let paths = self.masked.keys().chain(&self.dropped).chain(self.added.iter().map(|(path, _)| path));
        paths.filter_map(|path| path.strip_prefix(ADDED_PREFIX))
    }

    /// Whether the key that a record starts with does not reach the sink.
    pub(super) fn replaces_key(&self) -> bool {
        self.has_derived_key
    }

    /// Returns `get_inner_path` for a transform's `path` and a field that the record starts with. Unlike `is_within`, it
    /// distinguishes `_id` from `id`.
    pub(super) fn find_inner_path(&self, path: &str, field: &str) -> Option<String> {
        let normalize = |path: &str| {
            let name = path.trim_start_matches('_');
            let underscores = &path[..path.len() - name.len()];
            if self.has_camel_case {
                format!("{underscores}{}", name.replace('_', ""))
            } else {
                path.to_owned()
            }
        };
        get_inner_path(&normalize(path), &normalize(field)).map(str::to_owned)
    }

    /// Whether a step hides `field` in the spelling that it has.
    pub(super) fn matches_exactly(&self, field: &str) -> bool {
        self.is_omitted_by_keep(field)
            || self.iter_hidden_paths().any(|path| self.find_inner_path(path, field).is_some())
    }

    /// Describes the values that `self` hides and `new` exposes. `key_names` are the key columns of the route's
    /// tables.
    pub fn find_exposed_fields(&self, new: &Self, key_names: &[String]) -> Vec<String> {
        let old_paths = self.masked.keys().chain(&self.dropped);
        let new_paths = new.kept.iter().flatten().chain(&new.copied);
        let mut exposed = Vec::new();
        for path in old_paths.chain(new_paths).chain(key_names) {
            if self.is_exposed_by(new, path, key_names) {
                exposed.push(format!("`{}`", format_path(path)));
            }
        }
        for path in new.kept.iter().flatten() {
            if self.is_partly_kept(path) {
                exposed.push(format!("all of `{}`", format_path(path)));
            }
        }
        if !self.kept.is_empty() && new.kept.is_empty() {
            exposed.push("the fields that `keep` omits".to_owned());
        }
        exposed.sort();
        exposed.dedup();
        exposed
    }

    /// Whether `self` hides `path`, and `new` lets more of it reach the sink.
    fn is_exposed_by(&self, new: &Self, path: &str, key_names: &[String]) -> bool {
        let is_new_field = path.starts_with(ADDED_PREFIX) && self.get_preceding_keep_count(path).is_none();
        if is_new_field {
            return false;
        }
        let Some(old_visible_count) = self.get_visible_characters(path) else { return false };
        let is_newly_copied = new.is_copied(path, key_names) && !self.is_copied(path, key_names);
        let is_more_visible = new.get_visible_characters(path).is_none_or(|count| count > old_visible_count);
        is_newly_copied || is_more_visible || self.is_misspelled_in(new, path)
    }

    /// Whether the `keep` steps retain a value inside `path`, but not all of `path`.
    fn is_partly_kept(&self, path: &str) -> bool {
        let retains_all = |kept_paths: &Vec<String>| kept_paths.iter().any(|kept| is_within(path, kept));
        self.kept.iter().flatten().any(|kept| is_within(kept, path)) && !self.kept.iter().all(retains_all)
    }
}
