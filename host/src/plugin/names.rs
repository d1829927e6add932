//! Interns one instance's field names, and maps them to and from handles.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

const MAX_NAMES: usize = 100_000;
pub const MAX_NAME_BYTES: usize = 1024;

#[derive(Default)]
pub struct FieldNames {
    names_by_handle: Vec<Arc<str>>,
    handles_by_name: HashMap<Arc<str>, u32>,
}

impl FieldNames {
    pub fn intern(&mut self, name: &str) -> Result<u32> {
        if let Some(&handle) = self.handles_by_name.get(name) {
            return Ok(handle);
        }
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "a field name has {} bytes, over the limit of {MAX_NAME_BYTES}",
            name.len()
        );
        ensure!(
            self.names_by_handle.len() < MAX_NAMES,
            "the plugin has used over {MAX_NAMES} different field names"
        );
        let handle = u32::try_from(self.names_by_handle.len())?;
        let name = Arc::<str>::from(name);
        self.names_by_handle.push(Arc::clone(&name));
        self.handles_by_name.insert(name, handle);
        Ok(handle)
    }

    #[inline]
    pub fn resolve(&self, field: u32) -> Result<&str> {
        self.names_by_handle
            .get(field as usize)
            .map(|name| &**name)
            .context("a field handle did not come from `field-named`")
    }

    pub fn resolve_all<'a>(&'a self, fields: &'a [u32]) -> Result<impl Iterator<Item = &'a str> + Clone> {
        for &field in fields {
            self.resolve(field)?;
        }
        Ok(fields.iter().map(|&field| &*self.names_by_handle[field as usize]))
    }
}
