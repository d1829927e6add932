//! Access to values by a case-insensitive path such as `user.email`, inside JSON, attached rows and arrays.

use crate::adapter::paths;
use crate::record::to_handles;
use crate::{Field, Record, Result, Value};

impl Record {
    /// Fails if the table has fixed columns, and the top-level field of a path in `required` is absent.
    pub fn require_paths(&self, required: &[Field]) -> Result<()> {
        match paths::find_absent_root(self.0, &to_handles(required)) {
            Some(absent) if self.has_fixed_columns() => Err(self.build_missing_field_error(Field(absent))),
            _ => Ok(()),
        }
    }

    pub fn get_path_values(&self, path: Field) -> Vec<Value> {
        paths::get_values(self.0, path.0)
    }

    /// Replaces each non-null value at `path`, and the key components derived from it.
    pub fn replace_path_texts(
        &mut self,
        path: Field,
        replace: impl Fn(&str) -> Result<String>,
    ) -> Result<()> {
        let texts = paths::get_texts(self.0, path.0)
            .iter()
            .map(|text| replace(text))
            .collect::<Result<Vec<String>>>()?;
        if !texts.is_empty() {
            paths::replace_texts(self.0, path.0, &texts);
        }
        Ok(())
    }

    /// Whether a key component was derived from a field that `path` matches.
    pub fn is_in_key(&self, path: Field) -> bool {
        paths::is_in_key(self.0, path.0)
    }

    pub fn remove_paths(&mut self, removed: &[Field]) {
        paths::remove_paths(self.0, &to_handles(removed));
    }

    /// Removes all values except those at the `retained` paths.
    pub fn retain_paths(&mut self, retained: &[Field]) {
        paths::retain_paths(self.0, &to_handles(retained));
    }
}
