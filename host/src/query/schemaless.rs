//! The tables of a source whose messages declare no columns.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rowmill_core::record::{Collation, TableName, TextProperties, WEIGHTED_RANGES};
use rowmill_core::settings::TablePattern;

use super::definitions::{Definition, SchemaReader, TableDefinition};

const DEFAULT_COLLATION: &str = "utf8mb4_0900_ai_ci";
/// The primary weights of the Unicode Collation Algorithm 9.0.0, as MySQL reports them: zlib data with a length byte and a
/// weight for each code point of `WEIGHTED_RANGES`. `./dev collation` writes the file.
const DEFAULT_COLLATION_WEIGHTS: &[u8] = include_bytes!("utf8mb4_0900_ai_ci.zlib");

pub struct SchemalessReader {
    /// The key columns by table name. The entry `*` is the default.
    pub keys: BTreeMap<String, Vec<String>>,
}

fn load_default_collation() -> Result<Collation> {
    let bytes = miniz_oxide::inflate::decompress_to_vec_zlib(DEFAULT_COLLATION_WEIGHTS)
        .ok()
        .context("the embedded collation is corrupt")?;
    let mut rest = bytes.as_slice();
    let mut weights = BTreeMap::new();
    for code_point in WEIGHTED_RANGES.into_iter().flatten() {
        let weight = rest.split_off_first().and_then(|length| rest.split_off(..usize::from(*length)));
        weights.insert(code_point, weight.context("the embedded collation is truncated")?);
    }
    let base = Collation::new_binary(DEFAULT_COLLATION, false);
    Ok(Collation::from_weights(base, true, None, |code_point| weights.get(&code_point).copied()))
}

impl SchemaReader for SchemalessReader {
    fn list_views(&mut self) -> Result<Vec<TableName>> {
        Ok(Vec::new())
    }

    fn read_definition(&mut self, pattern: &TablePattern) -> Result<Definition> {
        let name = &pattern.qualified_name;
        let key =
            [name.to_string(), name.name.clone(), "*".to_owned()].iter().find_map(|name| self.keys.get(name));
        Ok(Definition::Table(TableDefinition {
            columns: None,
            key: key.cloned().unwrap_or_default(),
            unique_keys: Vec::new(),
        }))
    }

    fn read_literal_properties(&mut self) -> Result<TextProperties> {
        Ok(TextProperties {
            collation_name: Some(DEFAULT_COLLATION.to_owned()),
            coerces_to_date: true,
            ..TextProperties::default()
        })
    }

    fn read_collation(&mut self, name: &str) -> Result<Arc<Collation>> {
        Ok(Arc::new(match name {
            DEFAULT_COLLATION => load_default_collation()?,
            "utf8mb4_bin" => Collation::new_binary(name, true),
            "utf8mb4_0900_bin" => Collation::new_binary(name, false),
            _ => bail!("the collation {name} needs a MySQL source"),
        }))
    }
}
