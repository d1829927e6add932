//! Encodes records as addresses and bodies, and widens the catalog's schemas to fit the records.

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::buffer::clear_buffer;
use crate::catalog::{Target, TargetCatalog, Writer, WriterSchema, has_same_columns};
use crate::ids::{SinkKey, TargetId};
use crate::outbox::{Address, Part};
use crate::output_index::{MAX_KEY_BYTES, UNKNOWN_HASH, Write};
use crate::record::Record;
use crate::sink::Encoder;
use crate::storage::encode_into;
use crate::subscription::Subscription;

/// Disperses consecutive seeds. For a short input, a small change of the XXH3 seed can cancel a change of the input.
const SEED_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

pub(super) enum EncodeError {
    /// The sink has not yet reported the key of a new target.
    KeyPending,
    Rejected(Error),
}

impl From<Error> for EncodeError {
    fn from(error: Error) -> Self {
        Self::Rejected(error)
    }
}

struct CachedTarget {
    /// The target's schema is at least as wide as each schema in `writers`.
    target: Arc<Target>,
    /// The catalog's edit count when `target` was read.
    edit_count: u64,
    /// Copies of the catalog's writer schemas. A schema is written back when a record widens it.
    writers: HashMap<Writer, WriterSchema>,
}

pub(super) struct RecordEncoder {
    encoder: Arc<dyn Encoder>,
    catalog: Arc<TargetCatalog>,
    sink: SinkKey,
    /// Keyed by the unnormalized target name from the route or a transform.
    targets: HashMap<String, CachedTarget>,
    registered_scripts: HashSet<u64>,
    /// The last target that caused `EncodeError::KeyPending`.
    pending_target: Option<String>,
    key: Vec<u8>,
    routing: Vec<u8>,
    body: Vec<u8>,
}

impl RecordEncoder {
    pub fn new(encoder: &Arc<dyn Encoder>, catalog: &Arc<TargetCatalog>, sink: &SinkKey) -> Self {
        Self {
            encoder: Arc::clone(encoder),
            catalog: Arc::clone(catalog),
            sink: sink.clone(),
            targets: HashMap::default(),
            registered_scripts: HashSet::default(),
            pending_target: None,
            key: Vec::new(),
            routing: Vec::new(),
            body: Vec::new(),
        }
    }

    pub fn invalidate_cache(&mut self) {
        self.targets.clear();
    }

    pub fn is_key_pending(&self) -> bool {
        self.pending_target.as_ref().is_some_and(|name| self.encoder.is_key_pending(name))
    }

    pub fn prefetch_target(&self, given_name: &str) {
        if let Ok(name) = self.encoder.normalize_target_name(given_name)
            && self.catalog.find(&self.sink, &name).is_none()
        {
            self.encoder.prefetch_key(&name);
        }
    }

    /// Appends one encoded `Write` for each record.
    pub fn encode_records(
        &mut self,
        subscription: &Subscription,
        default_target: &str,
        records: &[Record],
        output: &mut Vec<u8>,
    ) -> Result<(), EncodeError> {
        for record in records {
            let name = if record.target.is_empty() { default_target } else { &record.target };
            let writer = Writer { subscription: subscription.id, is_scripted: Some(record.script.is_some()) };
            if !self.fits_cached_schema(name, writer, record) {
                self.register_record(name, writer, record)?;
            }
            let target = &self.targets[name].target;
            self.key.clear();
            self.routing.clear();
            self.body.clear();
            self.encoder.write_address(target, record, &mut self.key, &mut self.routing)?;
            self.encoder.write_body(target, record, &mut self.body)?;

            let mut part = None;
            if let Some(script) = &record.script {
                if self.registered_scripts.insert(script.id) {
                    self.catalog.add_script(script);
                }
                part = Some(Part { name: &script.part, script: script.id, undo: &script.undo });
            }
            let key_bytes = self.key.len() + part.map_or(0, |part| part.name.len());
            if key_bytes > MAX_KEY_BYTES {
                return Err(anyhow!(
                    "the key and the part's name take {key_bytes} bytes, and the limit is {MAX_KEY_BYTES}"
                )
                .into());
            }
            let routing = (!self.routing.is_empty()).then_some(self.routing.as_slice());
            let hash_seed = (target.generation ^ subscription.hash_seed << 32).wrapping_mul(SEED_MULTIPLIER);
            let write = Write {
                address: Address { target: target.id, key: &self.key, routing, part },
                body: (!record.is_delete).then_some(&self.body),
                hash: xxh3_64_with_seed(&self.body, hash_seed).max(UNKNOWN_HASH + 1),
                is_key_unambiguous: !record.requires_unique_key
                    && self.encoder.is_key_unambiguous(target, record, &self.key),
                has_derived_key: record.has_derived_key() || record.table.is_keyless(),
                is_shared_target: target.writers.len() > 1 || !target.alias_ids.is_empty(),
            };
            encode_into(&write, output);
            clear_buffer(&mut self.body);
        }
        Ok(())
    }

    #[inline]
    fn fits_cached_schema(&mut self, given_name: &str, writer: Writer, record: &Record) -> bool {
        let Some(cached) = self.targets.get_mut(given_name) else { return false };
        let edit_count = self.catalog.get_edit_count();
        if cached.edit_count != edit_count {
            cached.edit_count = edit_count;
            cached.target = self.catalog.get_target(cached.target.id);
        }
        let Some(writer_schema) = cached.writers.get_mut(&writer).filter(|_| !cached.target.is_superseded)
        else {
            return false;
        };
        matches!(self.encoder.learn_schema(&mut writer_schema.schema, &cached.target.key, record), Ok(false))
    }

    /// Adds the target, the writer and the types of the record's fields to the catalog.
    fn register_record(
        &mut self,
        given_name: &str,
        writer: Writer,
        record: &Record,
    ) -> Result<(), EncodeError> {
        if let Some(cached) = self.targets.get_mut(given_name) {
            cached.writers.remove(&writer);
        }
        let mut target = self.find_or_add_target(given_name, record)?;
        let mut writer_schema = self.catalog.get_writer_schema(writer.subscription, target.id);
        if writer_schema.key.is_none()
            && let Some(own_key) = self.encoder.get_record_key_fields(record)
        {
            // A table that rowmill created adopts its records' new key, unless the user has changed the table's key.
            let had_records_key =
                writer_schema.previous_key.as_ref().is_some_and(|key| has_same_columns(key, &target.key));
            if had_records_key && !has_same_columns(&own_key, &target.key) && target.is_created != Some(false)
            {
                target = self.catalog.add_successor(target.id, own_key.clone())?;
            }
            writer_schema.key = Some(own_key);
        }
        self.encoder.learn_schema(&mut writer_schema.schema, &target.key, record)?;
        let mut schema = target.schema.clone();
        schema.widen(&writer_schema.schema);
        if schema != target.schema || !target.writers.contains(&writer) {
            target = self.catalog.try_edit(target.id, |target| {
                target.schema = schema;
                add_writer(target, writer)
            })?;
        }
        self.catalog.set_writer_schema(writer.subscription, target.id, writer_schema.clone());

        let mut writers = self.take_cached_writers(given_name, target.id);
        writers.insert(writer, writer_schema);
        self.targets.insert(
            given_name.to_owned(),
            CachedTarget { target, edit_count: self.catalog.get_edit_count(), writers },
        );
        Ok(())
    }

    fn take_cached_writers(&mut self, given_name: &str, id: TargetId) -> HashMap<Writer, WriterSchema> {
        self.targets
            .remove(given_name)
            .filter(|cached| cached.target.id == id)
            .map(|cached| cached.writers)
            .unwrap_or_default()
    }

    fn find_or_add_target(&mut self, given_name: &str, record: &Record) -> Result<Arc<Target>, EncodeError> {
        let name = self.encoder.normalize_target_name(given_name)?;
        if let Some(target) = self.catalog.find(&self.sink, &name) {
            return Ok(target);
        }
        self.pending_target = None;
        let Some(key) = self.encoder.choose_key(&name, record)? else {
            self.pending_target = Some(name);
            return Err(EncodeError::KeyPending);
        };
        Ok(self.catalog.add(&self.sink, &name, key)?)
    }
}

fn add_writer(target: &mut Target, writer: Writer) -> Result<()> {
    let has_other_shape = |other: &Writer| {
        other.subscription != writer.subscription
            && other.is_scripted.is_some()
            && other.is_scripted != writer.is_scripted
    };
    ensure!(
        !target.writers.iter().any(has_other_shape),
        "one route writes whole documents to {} and another writes parts, which the whole ones would overwrite; \
         end every route to it with `partial` or `nested`",
        target.name
    );
    if !target.writers.contains(&writer) {
        target
            .writers
            .retain(|other| other.subscription != writer.subscription || other.is_scripted.is_some());
        target.writers.push(writer);
    }
    Ok(())
}
