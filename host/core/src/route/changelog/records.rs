//! Pairs the records of a before image with those of an after image, and stores records.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::record::{Cause, Record, Table};
use crate::storage::{decode_all, encode_into};

/// A record's target, its key, its form, and its fields.
type StoredRecord<'a> = (&'a str, Option<&'a str>, RecordForm, &'a [u8]);

/// The order of the variants is part of the state format.
#[derive(Serialize, Deserialize)]
enum RecordForm {
    Write,
    Delete,
    /// A transform has taken the key from these fields, which the key of a Kafka message names.
    WithKeyFields {
        names: Vec<String>,
        is_delete: bool,
    },
}

impl RecordForm {
    fn new(record: &Record) -> Self {
        match record.has_derived_key().then(|| record.get_key_fields()).flatten() {
            Some(names) => Self::WithKeyFields {
                names: names.into_iter().map(str::to_owned).collect(),
                is_delete: record.is_delete,
            },
            None if record.is_delete => Self::Delete,
            None => Self::Write,
        }
    }
}

pub fn has_same_fields(old: &Record, new: &Record) -> bool {
    let old_fields = old.fields.iter().map(|member| (member.name, member.value()));
    old_fields.eq(new.fields.iter().map(|member| (member.name, member.value())))
}

fn get_address(record: &Record) -> (&str, Vec<u8>) {
    let mut key = Vec::with_capacity(32);
    record.write_key(&mut key);
    (&record.target, key)
}

/// Visits each record of `before` whose address is not in `after`, then each record of `after` with its predecessor. A
/// key change therefore becomes a delete and an insert.
#[inline]
pub fn pair_records<'a>(
    before: &'a [Record],
    after: &'a [Record],
    mut visit: impl FnMut(Option<&'a Record>, Option<&'a Record>),
) {
    if before.is_empty() {
        for record in after {
            visit(None, Some(record));
        }
        return;
    }
    if let ([old], [new]) = (before, after)
        && !old.is_delete
        && (old.has_same_target_and_key(new) || get_address(old) == get_address(new))
    {
        return visit(Some(old), Some(new));
    }

    let mut indexes_by_address: HashMap<_, Vec<usize>> = HashMap::default();
    for (index, record) in before.iter().enumerate().rev() {
        indexes_by_address.entry(get_address(record)).or_default().push(index);
    }
    let mut unpaired: Vec<Option<&Record>> =
        before.iter().map(|record| Some(record).filter(|record| !record.is_delete)).collect();
    let mut take_predecessor =
        |record: &'a Record| unpaired[indexes_by_address.get_mut(&get_address(record))?.pop()?].take();
    let predecessors: Vec<Option<&Record>> = after.iter().map(&mut take_predecessor).collect();
    for record in unpaired.into_iter().flatten() {
        visit(Some(record), None);
    }
    for (predecessor, record) in predecessors.into_iter().zip(after) {
        visit(predecessor, Some(record));
    }
}

pub fn encode_records(records: &[Record]) -> Vec<u8> {
    let mut encoded = Vec::new();
    for record in records {
        let mut key = Vec::new();
        let key = record.write_key(&mut key).then(|| String::from_utf8_lossy(&key));
        let mut fields = Vec::new();
        record.fields.pack_as_object(&mut fields);
        encode_into(
            &(&record.target, key, RecordForm::new(record), serde_bytes::Bytes::new(&fields)),
            &mut encoded,
        );
    }
    encoded
}

/// Decodes `encoded` into `records`, and returns the record count.
pub fn decode_records(table: &Arc<Table>, encoded: &[u8], records: &mut Vec<Record>) -> Result<usize> {
    let stored: Vec<StoredRecord<'_>> = decode_all(encoded)?;
    records.resize_with(stored.len(), Record::default);
    for (record, (target, key, form, fields)) in records.iter_mut().zip(stored) {
        record.load(table, Cause::Rerun, fields);
        record.is_delete = match form {
            RecordForm::Write => false,
            RecordForm::Delete => true,
            RecordForm::WithKeyFields { names, is_delete } => {
                record.set_key_from_fields(names.iter().map(String::as_str))?;
                is_delete
            }
        };
        // Set an explicit key only if the record's fields do not produce the stored key.
        let mut key_of_fields = Vec::new();
        if let Some(key) = key
            && (!record.write_key(&mut key_of_fields) || key_of_fields != key.as_bytes())
        {
            record.set_key(key);
        }
        target.clone_into(&mut record.target);
    }
    Ok(records.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Value;

    #[test]
    fn a_stored_record_keeps_the_fields_of_its_derived_key() {
        let mut record = Record::default();
        record.fields.set("city", Value::Text("Oslo"));
        record.set_key_from_fields(["city"].into_iter()).unwrap();
        let mut decoded = Vec::new();
        decode_records(&Arc::default(), &encode_records(&[record]), &mut decoded).unwrap();
        assert_eq!(decoded[0].get_key_fields(), Some(vec!["city"]));
    }
}
