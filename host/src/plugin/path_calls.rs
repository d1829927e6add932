//! The `paths` interface.

use anyhow::Result;
use rowmill_core::record::path::{Edit, PathEditor, has_path_root, matches_whole_field, visit_path};
use rowmill_core::record::{Value, write_text};

use super::bindings::{paths, value_to_guest, wit, write_to_string};
use super::guest::Guest;

impl Guest {
    fn edit_paths(&mut self, row: u32, paths: &[u32], mut editor: PathEditor<'_>) -> Result<()> {
        self.edit_row(row, |record, names| {
            let paths: Vec<&str> = names.resolve_all(paths)?.collect();
            for name in &editor.edit_record(record, &paths)? {
                record.update_key_from(name);
            }
            Ok(())
        })
    }
}

impl paths::Host for Guest {
    fn find_absent_root(&mut self, row: u32, paths: Vec<u32>) -> Result<Option<u32>> {
        let record = self.get_row(row)?;
        Ok(self
            .names
            .resolve_all(&paths)?
            .position(|path| !has_path_root(record, path))
            .map(|index| paths[index]))
    }

    fn get_values(&mut self, row: u32, path: u32) -> Result<Vec<wit::Value>> {
        let mut values = Vec::new();
        visit_path(self.get_row(row)?, self.names.resolve(path)?, |value| {
            values.push(value_to_guest(value))
        })?;
        values.into_iter().collect()
    }

    fn get_texts(&mut self, row: u32, path: u32) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        visit_path(self.get_row(row)?, self.names.resolve(path)?, |value| {
            if value != Value::Null {
                texts.push(write_to_string(|buffer| write_text(value, buffer)));
            }
        })?;
        texts.into_iter().collect()
    }

    fn replace_texts(&mut self, row: u32, path: u32, texts: Vec<String>) -> Result<()> {
        let mut texts = texts.into_iter();
        let mut edit = |value: Value<'_>| match value {
            Value::Null => Edit::Keep,
            _ => texts.next().map_or(Edit::Remove, Edit::Replace),
        };
        self.edit_paths(row, &[path], PathEditor { edit: &mut edit, removes_unmatched: false })
    }

    fn is_in_key(&mut self, row: u32, path: u32) -> Result<bool> {
        let record = self.get_row(row)?;
        let path = self.names.resolve(path)?;
        Ok(record
            .fields
            .names()
            .any(|name| matches_whole_field(name, path) && record.is_key_taken_from(name)))
    }

    fn remove_paths(&mut self, row: u32, paths: Vec<u32>) -> Result<()> {
        self.edit_paths(row, &paths, PathEditor { edit: &mut |_| Edit::Remove, removes_unmatched: false })
    }

    fn retain_paths(&mut self, row: u32, paths: Vec<u32>) -> Result<()> {
        self.edit_paths(row, &paths, PathEditor { edit: &mut |_| Edit::Keep, removes_unmatched: true })
    }
}
