//! Declares which fields a transform masks, drops and copies. Call these functions in
//! [`Transform::prepare`](crate::Transform::prepare), in the order of the operations in `apply`.
//!
//! The host rejects a route that masks a value after it was copied, excludes masked values from its log,
//! and requires confirmation before a changed route exposes a field.

use crate::Field;
use crate::adapter::privacy;
use crate::record::{to_handle_pairs, to_handles};

pub enum CopySource {
    Key,
    Field(Field),
    EveryField,
}

pub fn declare_masked(path: Field, visible_characters: u32) {
    privacy::declare_masked(path.0, visible_characters);
}

pub fn declare_dropped(paths: &[Field]) {
    privacy::declare_dropped(&to_handles(paths));
}

/// Declares that all fields except `paths` are dropped.
pub fn declare_kept(paths: &[Field]) {
    privacy::declare_kept(&to_handles(paths));
}

pub fn declare_renamed(names: &[(Field, Field)]) {
    privacy::declare_renamed(&to_handle_pairs(names));
}

/// Declares that all fields are renamed to camel case, except those in the preceding [`declare_renamed`].
pub fn declare_camel_case() {
    privacy::declare_camel_case();
}

/// Declares that `fields` are added, with values that do not come from the record.
pub fn declare_added(fields: &[Field]) {
    privacy::declare_added(&to_handles(fields));
}

/// Declares that the key is derived from `fields`.
pub fn declare_key(fields: &[Field]) {
    privacy::declare_key(&to_handles(fields));
}

/// Declares a copy of `source` to `destination`. `None` means the key, the target, the routing or a script.
pub fn declare_copy(source: CopySource, destination: Option<Field>) {
    let source = match source {
        CopySource::Key => None,
        CopySource::Field(field) => Some(field.0),
        CopySource::EveryField => Some(Field::named("").0),
    };
    privacy::declare_copy(source, destination.map(|field| field.0));
}
