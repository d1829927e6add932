//! The keys that the consumers of a query's changelog hold. Sole owner of `Keyspace::EmittedKeys`.
//!
//! The keys belong to the route, not to a subscription, because each version of a query has another derived table. A
//! scan writes every current key again, so the keys that it has not written are no longer in the result.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::ids::SubscriptionId;
use crate::record::{Cause, Record, TableName, Value, pack_member};
use crate::sink::ChangelogWriter;
use crate::storage::{Keyspace, StoredBytes, Transaction, decode, encode};
use crate::subscription::Subscription;

/// What a delete event needs to repeat the address of an earlier event. The order of the fields is part of the state
/// format.
#[derive(Serialize, Deserialize)]
pub struct EmittedKey {
    /// The subscription that has last written the key, and its epoch at that time.
    pub subscription: SubscriptionId,
    pub epoch: u32,
    pub table: TableName,
    target: String,
    key: StoredKey,
}

#[derive(Serialize, Deserialize)]
enum StoredKey {
    /// The key's fields, as a packed object.
    Fields(#[serde(with = "serde_bytes")] Vec<u8>),
    /// A key that no field holds.
    Text(String),
}

impl StoredKey {
    /// Returns `None` if the record has no key.
    fn new(record: &Record) -> Option<Self> {
        let mut bytes = Vec::new();
        let Some(names) = record.get_key_fields() else {
            return record.write_key(&mut bytes).then(|| Self::Text(String::from_utf8_lossy(&bytes).into()));
        };
        Value::pack_object(&mut bytes, |members| {
            for member in names.iter().filter_map(|name| record.fields.get_member(name)) {
                pack_member(member.name, member.data_type, member.value(), members);
            }
        });
        Some(Self::Fields(bytes))
    }
}

impl EmittedKey {
    /// Builds a record that has the key, and no other field.
    pub fn make_record(&self) -> Result<Record> {
        let mut record = Record::default();
        match &self.key {
            StoredKey::Text(text) => record.set_key(text),
            StoredKey::Fields(object) => {
                record.load(&Arc::default(), Cause::Delete, object);
                let names: Vec<String> = record.fields.names().map(str::to_owned).collect();
                record.set_key_from_fields(names.iter().map(String::as_str))?;
            }
        }
        record.target.clone_from(&self.target);
        Ok(record)
    }
}

/// The keys of the route of one subscription.
pub struct EmittedKeys<'a> {
    subscription: &'a Subscription,
    prefix: [u8; 8],
}

impl<'a> EmittedKeys<'a> {
    pub fn new(subscription: &'a Subscription) -> Self {
        Self { subscription, prefix: xxh3_64(&encode(&subscription.consumer)).to_be_bytes() }
    }

    fn make_store_key(&self, writer: &dyn ChangelogWriter, record: &Record) -> Vec<u8> {
        let mut identity = Vec::new();
        writer.write_identity(record, &mut identity);
        [self.prefix.as_slice(), &xxh3_128(&identity).to_be_bytes()].concat()
    }

    /// Records that `writer` has written `record` as a row of `table`.
    pub fn insert(
        &self,
        transaction: &mut Transaction,
        writer: &dyn ChangelogWriter,
        table: &TableName,
        record: &Record,
    ) {
        let Some(key) = StoredKey::new(record) else { return };
        let entry = EmittedKey {
            subscription: self.subscription.id,
            epoch: self.subscription.epoch,
            table: table.clone(),
            target: record.target.clone(),
            key,
        };
        transaction.put(Keyspace::EmittedKeys, &self.make_store_key(writer, record), &encode(&entry));
    }

    /// Records that `writer` has written the delete of `record`.
    pub fn remove(&self, transaction: &mut Transaction, writer: &dyn ChangelogWriter, record: &Record) {
        self.remove_entry(transaction, &self.make_store_key(writer, record));
    }

    pub fn remove_entry(&self, transaction: &mut Transaction, store_key: &[u8]) {
        transaction.remove(Keyspace::EmittedKeys, store_key);
    }

    /// Removes up to `limit` keys, and returns their count.
    pub fn remove_page(&self, transaction: &mut Transaction, limit: usize) -> Result<usize> {
        transaction.remove_first(Keyspace::EmittedKeys, &self.prefix, limit)
    }

    /// Reads up to `limit` keys with store keys greater than `after`, each with its store key.
    pub fn read_page(
        &self,
        transaction: &Transaction,
        after: Option<&[u8]>,
        limit: usize,
    ) -> Result<Vec<(StoredBytes, EmittedKey)>> {
        let entries = transaction.scan_after(Keyspace::EmittedKeys, &self.prefix, after).take(limit);
        entries.map(|entry| entry.and_then(|(store_key, value)| Ok((store_key, decode(&value)?)))).collect()
    }
}
