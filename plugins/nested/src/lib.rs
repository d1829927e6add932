//! Makes a record one element of an array in a shared document.

use rowmill_sdk::privacy::{self, CopySource};
use rowmill_sdk::{Context, Field, Record, Result, Transform, Verdict, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nested {
    path: Field,
    /// The fields that identify an element. Defaults to the source table's key.
    by: Option<Vec<Field>>,

    #[serde(skip, default = "rowmill_common::get_document_script")]
    script: String,
    #[serde(skip)]
    quoted_path: String,
}

impl Transform for Nested {
    fn prepare(&mut self) -> Result<()> {
        self.quoted_path = serde_json::to_string(&self.path.name())?;
        // The script step contains the element's `by` values, and all fields move under `path`.
        privacy::declare_copy(CopySource::EveryField, None);
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        let by = self.by.clone().unwrap_or_else(|| record.source_key());
        ensure!(!by.is_empty(), "the table has no key; set `by` to the fields that identify an element");
        record.require(&by).context(
            "elements are identified by the table's key; keep its columns, or set `by` to other fields",
        )?;

        let element_key = record.json(&by);
        let step = [r#"{"path":"#, &self.quoted_path, r#","match":"#, &element_key, "}"].concat();
        let part = [self.quoted_path.as_str(), &element_key].concat();
        record.attach_array(self.path, &[record.copy()]);
        record.retain(&[self.path]);
        record.set_shape(&rowmill_common::build_script_shape(&self.script, part, step.clone(), step));
        Ok(Verdict::Keep)
    }
}

rowmill_sdk::export!(Nested);
