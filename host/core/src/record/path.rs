//! Reads and edits the values at a path such as `user.email`: inside JSON, attached rows and arrays.
//!
//! Letter case is ignored, except in the top-level names of a table with fixed columns. A name may have dots in it.

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::json::{self, Dialect, write_list, write_string};
use super::{
    Column, DataType, Member, Record, TextProperties, Value, pack_member, unpack_members, unpack_values,
};

/// The maximum JSON depth that is searched. A record with deeper JSON on the path is rejected.
const MAX_DEPTH: usize = 128;

/// The action to apply to a value that a path matches.
pub enum Edit {
    Keep,
    Remove,
    Replace(String),
}

/// The result of matching a field's name against a list of paths.
enum PathMatch<'a> {
    /// A path ends at the field.
    Full,
    /// The field is a prefix of some paths. Holds their remainders.
    Prefix(Vec<&'a str>),
    None,
}

fn match_name<'a>(name: &str, paths: &[&'a str], is_case_sensitive: bool) -> PathMatch<'a> {
    let is_equal = |left: &str, right: &str| {
        if is_case_sensitive {
            return left == right;
        }
        left.eq_ignore_ascii_case(right) || (!left.is_ascii() && left.to_lowercase() == right.to_lowercase())
    };
    let is_descendant = |text: &'_ str, prefix: &str| {
        text.as_bytes().get(prefix.len()) == Some(&b'.') && is_equal(&text[..prefix.len()], prefix)
    };
    if paths.iter().any(|path| is_equal(path, name) || is_descendant(name, path)) {
        return PathMatch::Full;
    }
    let inner_paths: Vec<&str> =
        paths.iter().filter(|path| is_descendant(path, name)).map(|path| &path[name.len() + 1..]).collect();
    if inner_paths.is_empty() { PathMatch::None } else { PathMatch::Prefix(inner_paths) }
}

/// Calls `edit` for each value that a path names.
pub struct PathEditor<'a> {
    pub edit: &'a mut dyn FnMut(Value<'_>) -> Edit,
    /// Whether the values that no path names are removed.
    pub removes_unmatched: bool,
}

impl PathEditor<'_> {
    /// Edits the values of `record` at `paths`. Returns the names of the top-level fields whose values were replaced.
    pub fn edit_record(&mut self, record: &mut Record, paths: &[&str]) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        let mut removed_names = Vec::new();
        for member in record.fields.iter() {
            let mut packed = Vec::new();
            let name_match = match_name(member.name, paths, record.table.has_fixed_columns);
            match self.edit_member(member, name_match, &mut packed)? {
                None => removed_names.push(member.name.to_owned()),
                Some(_) if packed.is_empty() => {}
                Some(data_type) => {
                    // Attached rows keep the collations of their fields.
                    let text = member
                        .text_properties
                        .filter(|_| matches!(data_type, DataType::Object | DataType::Nested));
                    changes.push((member.name.to_owned(), packed, text));
                }
            }
        }
        if !removed_names.is_empty() {
            record.fields.retain(|name| removed_names.iter().all(|other| other != name));
        }
        for (name, packed, text) in &changes {
            record.fields.set(name, Value::unpack(packed));
            if let Some(text) = text {
                record.fields.set_text_properties(name, text);
            }
        }
        Ok(changes.into_iter().map(|(name, ..)| name).collect())
    }

    /// Packs the member's new value into `out`, unless it is unchanged. Returns its data type, or `None` if
    /// the member is to be removed.
    fn edit_member(
        &mut self,
        member: Member<'_>,
        name_match: PathMatch<'_>,
        out: &mut Vec<u8>,
    ) -> Result<Option<DataType>> {
        let inner_paths = match name_match {
            PathMatch::None => return Ok((!self.removes_unmatched).then_some(member.data_type)),
            PathMatch::Prefix(inner_paths) => inner_paths,
            PathMatch::Full => {
                return Ok(match (self.edit)(member.value()) {
                    Edit::Keep => Some(member.data_type),
                    Edit::Remove => None,
                    Edit::Replace(text) => {
                        Value::Text(&text).pack(out);
                        Some(DataType::ANY_TEXT)
                    }
                });
            }
        };
        match member.value() {
            Value::Object(object) => self.edit_object(object, &inner_paths, out)?,
            Value::Array(objects) => {
                let mut edited = Vec::new();
                for element in unpack_values(objects) {
                    match element {
                        Value::Object(object) => self.edit_object(object, &inner_paths, &mut edited)?,
                        null => null.pack(&mut edited),
                    }
                }
                if edited != objects {
                    Value::Array(&edited).pack(out);
                }
            }
            // Some sources send a JSON column as text.
            value @ (Value::Json(text) | Value::Text(text))
                if let Ok(document) = serde_json::from_str::<&RawValue>(text) =>
            {
                let mut edited = Vec::new();
                self.edit_json(document, &inner_paths, 0, &mut edited)?;
                let edited = String::from_utf8(edited)?;
                if edited != text {
                    match value {
                        Value::Json(_) => Value::Json(&edited).pack(out),
                        _ => Value::Text(&edited).pack(out),
                    }
                }
            }
            Value::Text(text) if text.starts_with(['{', '[']) && !self.removes_unmatched => {
                bail!("cannot find a path in `{}`, which is not valid JSON", member.name)
            }
            Value::Null => {}
            _ => return Ok((!self.removes_unmatched).then_some(member.data_type)),
        }
        Ok(Some(member.data_type))
    }

    fn edit_object(&mut self, object: &[u8], paths: &[&str], out: &mut Vec<u8>) -> Result<()> {
        let mut edited = Vec::new();
        for member in unpack_members(object) {
            let mut packed = Vec::new();
            let name_match = match_name(member.name, paths, false);
            if let Some(data_type) = self.edit_member(member, name_match, &mut packed)? {
                let value = unpack_values(&packed).next().unwrap_or(member.value());
                pack_member(member.name, data_type, value, &mut edited);
            }
        }
        Value::Object(&edited).pack(out);
        Ok(())
    }

    fn edit_json(&mut self, json: &RawValue, paths: &[&str], depth: usize, out: &mut Vec<u8>) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, "JSON is nested over {MAX_DEPTH} levels deep");
        let text = json.get();
        if text.starts_with('[') {
            return self.edit_json_array(text, paths, depth, out);
        }
        if text.starts_with('{') {
            return self.edit_json_object(text, paths, depth, out);
        }
        // A string may itself hold JSON.
        if (text.starts_with("\"{") || text.starts_with("\"["))
            && let Ok(inner) = serde_json::from_str::<Box<RawValue>>(&serde_json::from_str::<String>(text)?)
        {
            let mut edited = Vec::new();
            self.edit_json(&inner, paths, depth + 1, &mut edited)?;
            write_string(&String::from_utf8(edited)?, out);
            return Ok(());
        }
        out.extend_from_slice(if self.removes_unmatched { b"null" } else { text.as_bytes() });
        Ok(())
    }

    fn edit_json_array(&mut self, text: &str, paths: &[&str], depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let mut items = Vec::new();
        for element in serde_json::from_str::<Vec<&RawValue>>(text)? {
            let mut item = Vec::new();
            self.edit_json(element, paths, depth + 1, &mut item)?;
            items.push(item);
        }
        write_list(b"[]", items, out, |item, out| out.extend(item));
        Ok(())
    }

    fn edit_json_object(
        &mut self,
        text: &str,
        paths: &[&str],
        depth: usize,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let mut items = Vec::new();
        for (name, inner) in serde_json::from_str::<IndexMap<String, &RawValue>>(text)? {
            let mut item = Vec::new();
            write_string(&name, &mut item);
            item.push(b':');
            let edit = match match_name(&name, paths, false) {
                PathMatch::Full => (self.edit)(json::read_value(inner, &mut String::new())?),
                PathMatch::None if self.removes_unmatched => Edit::Remove,
                PathMatch::None => Edit::Keep,
                PathMatch::Prefix(inner_paths) => {
                    self.edit_json(inner, &inner_paths, depth + 1, &mut item)?;
                    items.push(item);
                    continue;
                }
            };
            match edit {
                Edit::Keep => item.extend_from_slice(inner.get().as_bytes()),
                Edit::Replace(text) => json::write_value(Value::Text(&text), Dialect::Exact, &mut item),
                Edit::Remove => continue,
            }
            items.push(item);
        }
        write_list(b"{}", items, out, |item, out| out.extend(item));
        Ok(())
    }
}

/// Calls `visit` for each value that `path` names, in the order in which `PathEditor` edits them.
pub fn visit_path(record: &Record, path: &str, mut visit: impl FnMut(Value<'_>)) -> Result<()> {
    let mut edit = |value: Value<'_>| {
        visit(value);
        Edit::Keep
    };
    let mut editor = PathEditor { edit: &mut edit, removes_unmatched: false };
    for member in record.fields.iter() {
        let name_match = match_name(member.name, &[path], record.table.has_fixed_columns);
        editor.edit_member(member, name_match, &mut Vec::new())?;
    }
    Ok(())
}

/// Whether `record` has the top-level field of `path`, in the same letter case, and each field of attached rows on the
/// path. JSON members differ from row to row, so they are not checked.
pub fn has_path_root(record: &Record, path: &str) -> bool {
    record.fields.contains(path)
        || path.match_indices('.').any(|(index, _)| {
            record
                .fields
                .get_member(&path[..index])
                .is_some_and(|member| may_contain_path(member, &path[index + 1..]))
        })
}

fn may_contain_path(parent: Member<'_>, path: &str) -> bool {
    let Some(object) = parent.iter_objects().next() else { return !parent.data_type.is_number() };
    unpack_members(object).any(|member| match match_name(member.name, &[path], false) {
        PathMatch::Full => true,
        PathMatch::Prefix(inner_paths) => may_contain_path(member, inner_paths[0]),
        PathMatch::None => false,
    })
}

/// The type of the text column that `path` names in attached rows.
pub fn find_attached_column(record: &Record, path: &str) -> Option<&'static Column> {
    fn find_nested_column(
        name: &str,
        text: Option<&'static TextProperties>,
        path: &str,
    ) -> Option<&'static Column> {
        let PathMatch::Prefix(inner_paths) = match_name(name, &[path], false) else { return None };
        text?.attached_columns.iter().find_map(|column| {
            if matches_whole_field(&column.name, inner_paths[0]) {
                Some(column)
            } else {
                find_nested_column(&column.name, column.text_properties, inner_paths[0])
            }
        })
    }
    record.fields.iter().find_map(|member| find_nested_column(member.name, member.text_properties, path))
}

/// Whether `path` names the whole top-level field `name`.
pub fn matches_whole_field(name: &str, path: &str) -> bool {
    matches!(match_name(name, &[path], false), PathMatch::Full)
}
