//! Human-readable JSON of a record's key, target, script and fields.

use super::Record;
use super::json::{self, Dialect};

/// Returns the members of a JSON object, without the enclosing braces.
pub fn describe_record(record: &Record) -> Vec<u8> {
    let mut out = Vec::new();
    let mut key = Vec::new();
    if record.write_key(&mut key) {
        write_string_member("key", &String::from_utf8_lossy(&key), &mut out);
    }
    if !record.target.is_empty() {
        write_string_member("target", &record.target, &mut out);
    }
    if let Some(routing) = &record.routing {
        write_string_member("routing", routing, &mut out);
    }
    if let Some(script) = &record.script {
        write_string_member("part", &script.part, &mut out);
        write_json_member("params", &script.params, &mut out);
        write_json_member("undo", &script.undo, &mut out);
    }
    if record.is_delete {
        write_json_member("delete", "true", &mut out);
    }
    out.extend_from_slice(br#""fields":"#);
    json::write_object(record.fields.iter(), Dialect::Exact, &mut out);
    out
}

fn write_string_member(name: &str, text: &str, out: &mut Vec<u8>) {
    write_json_member(name, &serde_json::Value::from(text).to_string(), out);
}

/// Appends the member with a trailing comma.
fn write_json_member(name: &str, json: &str, out: &mut Vec<u8>) {
    out.extend_from_slice(format!("\"{name}\":{json},").as_bytes());
}
