//! Encodes records as documents and as script steps.

use anyhow::{Result, ensure};
use rowmill_core::catalog::Target;
use rowmill_core::record::Record;
use rowmill_core::record::json::{Dialect, write_object};
use rowmill_core::record::schema::{TargetSchema, widen_mapping_for_record};
use rowmill_core::sink::Encoder;

/// The server's limit on the size of an id. A longer id would fail the whole bulk request.
const MAX_ID_BYTES: usize = 512;

/// Replaces an empty key, because an id cannot be empty. Composite keys encode empty text in the same way.
const EMPTY_KEY: &[u8] = br"\e";

pub struct DocumentEncoder;

impl Encoder for DocumentEncoder {
    fn normalize_target_name(&self, name: &str) -> Result<String> {
        let name = name.to_lowercase();
        let is_forbidden = |character: char| character.is_control() || r#"\/*?"<>| ,#:"#.contains(character);
        ensure!(
            !name.contains(is_forbidden)
                && !name.starts_with(['-', '_', '+'])
                && !["", ".", ".."].contains(&name.as_str())
                && name.len() <= 255,
            "`{}` is not a valid index name; set a `target` of at most 255 bytes, without spaces or any of \\/*?\"<>|,#: and \
             without a leading -, _ or +",
            name.escape_debug()
        );
        Ok(name)
    }

    fn write_address(
        &self,
        _: &Target,
        record: &Record,
        output: &mut Vec<u8>,
        routing: &mut Vec<u8>,
    ) -> Result<()> {
        routing.extend(record.routing.iter().flat_map(|routing| routing.bytes()));
        let start = output.len();
        ensure!(
            record.write_key(output),
            "the record has no key, or its key is null; give it one with `derive-key`"
        );
        if output.len() == start {
            output.extend_from_slice(EMPTY_KEY);
        }
        let length = output.len() - start;
        ensure!(
            length <= MAX_ID_BYTES,
            "the key is {length} bytes long, but a document id is limited to {MAX_ID_BYTES} bytes; use `derive-key: {{ hash: sha256 }}`"
        );
        Ok(())
    }

    fn is_key_unambiguous(&self, _: &Target, _: &Record, key: &[u8]) -> bool {
        key != EMPTY_KEY
    }

    fn learn_schema(&self, schema: &mut TargetSchema, _: &[String], record: &Record) -> Result<bool> {
        widen_mapping_for_record(&mut schema.mapping, record)
    }

    fn write_body(&self, _: &Target, record: &Record, output: &mut Vec<u8>) -> Result<()> {
        let Some(script) = &record.script else {
            write_object(record.fields.iter(), Dialect::Exact, output);
            return Ok(());
        };
        output.extend_from_slice(br#"{"doc":"#);
        write_object(record.fields.iter(), Dialect::Script, output);
        super::bulk::finish_object(script.params.as_bytes(), output);
        Ok(())
    }
}
