//! Merges a record's fields into the top level of a shared document.

use rowmill_sdk::{Field, Record, Result, Transform, Verdict};
use serde::Deserialize;
use serde_json::json;

/// All tables use the same part name. When one row is retracted, the host then rewrites the remaining
/// rows, which restores any field that two tables share.
const PART_NAME: &str = "fields";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Partial {
    #[serde(skip, default = "rowmill_common::get_document_script")]
    script: String,
    /// The previous record's fields, and the script step that removes them.
    #[serde(skip)]
    cached_undo: Option<(Vec<Field>, String)>,
}

impl Transform for Partial {
    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        let fields = record.fields();
        self.cached_undo.take_if(|(cached_fields, _)| *cached_fields != fields);
        let (_, undo) = self.cached_undo.get_or_insert_with(|| {
            let names: Vec<String> = fields.iter().map(|field| field.name()).collect();
            (fields, json!({ "remove": names }).to_string())
        });
        record.set_shape(&rowmill_common::build_script_shape(
            &self.script,
            PART_NAME.into(),
            "{}".into(),
            undo.clone(),
        ));
        Ok(Verdict::Keep)
    }
}

rowmill_sdk::export!(Partial);
