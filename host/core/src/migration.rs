//! Converts a store of format 1 or 2 to format 3. Formats 1 and 2 differ only by one keyspace. A new store runs the
//! same steps, with nothing to convert.

use anyhow::Result;
use serde::Deserialize;

use crate::catalog::{Rebuild, Target, Writer, WriterSchema};
use crate::ids::{SinkKey, TargetId};
use crate::lookup::DependencyIndex;
use crate::output_index::{self, OutputEntry};
use crate::record::schema::{ColumnType, FieldType, MappedField, TargetSchema};
use crate::record::{DataType, Member, Value, pack_member, unpack_members, unpack_values};
use crate::row_id::{RowId, read_row_page};
use crate::sample::Sample;
use crate::storage::{Keyspace, MetaKey, MetaPrefix, StoredBytes, Transaction, decode};
use crate::subscription::{Consumer, Subscription, SubscriptionRegistry};

const ROWS_PER_COMMIT: usize = 5000;
/// The fields that format 3 appends to a `Subscription`. Each is `None`, `false`, 0 or empty, which encode as 0.
const NEW_SUBSCRIPTION_FIELDS: [u8; 8] = [0; 8];

#[derive(Deserialize)]
struct TargetV2 {
    id: TargetId,
    sink: SinkKey,
    name: String,
    fields: Vec<FieldV2>,
    key: Vec<String>,
    identity: Option<String>,
    generation: u64,
    writers: Vec<Writer>,
    is_superseded: bool,
    rebuild: Option<Rebuild>,
}

#[derive(Deserialize)]
struct FieldV2 {
    name: String,
    data_type: DataType,
    fields: Vec<FieldV2>,
}

/// Converts the store, and commits the conversion atomically with its marker, so that it runs exactly once. `writer_id`
/// must be random.
pub fn migrate_store(transaction: &mut Transaction, writer_id: u64) -> Result<()> {
    if transaction.load::<()>(MetaKey::MigratedToFormat3)?.is_some() {
        return Ok(());
    }
    transaction.save(MetaKey::MigratedToFormat3, &());
    transaction.save(MetaKey::WriterId, &writer_id);
    let subscriptions: Vec<(StoredBytes, StoredBytes)> = transaction
        .scan(Keyspace::Meta, MetaPrefix::Subscriptions.get_encoding().as_bytes())
        .collect::<Result<_>>()?;
    for (_, stored) in subscriptions {
        let mut subscription: Subscription = decode(&[&stored[..], &NEW_SUBSCRIPTION_FIELDS].concat())?;
        if subscription.consumer == Consumer::ForeignKeyIndex {
            // Format 2 kept this flag in the fingerprint's lowest bit.
            subscription.keeps_images = subscription.fingerprint & 1 == 1;
            subscription.fingerprint &= !1;
        }
        subscription.deactivated_at = subscription.is_inactive.then_some(transaction.get_time());
        transaction.save(MetaKey::Subscription(subscription.id), &subscription);
        transaction.save(MetaKey::RowKeyMigrationPending, &());
    }
    // The stored collation weights lack contractions, so they must be read from the server again.
    transaction.delete_all(MetaPrefix::Collations)?;
    for old_target in transaction.load_all::<TargetV2>(MetaPrefix::Targets)? {
        let target = convert_target(old_target);
        for writer in &target.writers {
            let schema =
                WriterSchema { schema: target.schema.clone(), is_migrated: true, ..WriterSchema::default() };
            schema.save(transaction, writer.subscription, target.id);
        }
        transaction.save(MetaKey::Target(target.id), &target);
        Sample::default().replenish(target.id, transaction)?;
    }
    transaction.seal().commit()
}

fn convert_target(old: TargetV2) -> Target {
    let TargetV2 { id, sink, name, fields, key, identity, generation, writers, is_superseded, rebuild } = old;
    let is_table = !key.is_empty();
    let mut schema = TargetSchema::default();
    if is_table {
        schema.columns = fields
            .into_iter()
            .map(|field| ColumnType { name: field.name, data_type: field.data_type, ..ColumnType::default() })
            .collect();
    } else {
        schema.mapping = convert_mapping(&fields);
    }
    Target {
        id,
        sink,
        name,
        schema,
        key,
        identity,
        generation,
        first_generation: generation,
        writers,
        is_superseded,
        rebuild,
        is_unmarked: !is_table,
        ..Target::default()
    }
}

/// Converts the fields of format 2, which stored a dotted name as one field, to a nested mapping.
fn convert_mapping(fields: &[FieldV2]) -> Vec<MappedField> {
    let mut schema = TargetSchema::default();
    for field in fields {
        let mut names = field.name.rsplit('.').map(str::to_owned);
        let leaf = MappedField {
            name: names.next().unwrap_or_default(),
            field_type: FieldType::from_data_type(field.data_type),
            fields: convert_mapping(&field.fields),
        };
        let root = names.fold(leaf, |child, name| MappedField {
            name,
            field_type: FieldType::Object,
            fields: vec![child],
        });
        schema.widen(&TargetSchema { mapping: vec![root], columns: Vec::new() });
    }
    schema.mapping
}

/// Runs the last migration step, which depends on the source. For a message source, format 2 stored the keys `1`, `1.0`
/// and `"1"` as three rows, and did not distinguish inferred JSON from a declared JSON column. The step can be repeated
/// after an interruption at any point.
pub fn migrate_row_keys(transaction: &mut Transaction, has_untyped_rows: bool) -> Result<()> {
    if transaction.load::<()>(MetaKey::RowKeyMigrationPending)?.is_none() {
        return Ok(());
    }
    let subscriptions = SubscriptionRegistry::open(transaction)?;
    let mut dependencies = DependencyIndex::open(transaction)?;
    for subscription in
        subscriptions.iter_all().filter(|subscription| has_untyped_rows && !subscription.key_names.is_empty())
    {
        for keyspace in [
            Keyspace::Outputs,
            Keyspace::ParkedRows,
            Keyspace::RereadQueue,
            Keyspace::ReplayRecords,
            Keyspace::LastImages,
            Keyspace::DependentRows,
        ] {
            migrate_keyspace(transaction, &mut dependencies, subscription, keyspace)?;
        }
    }
    transaction.delete(MetaKey::RowKeyMigrationPending);
    transaction.seal().commit()
}

fn migrate_keyspace(
    transaction: &mut Transaction,
    dependencies: &mut DependencyIndex,
    subscription: &Subscription,
    keyspace: Keyspace,
) -> Result<()> {
    let mut last_row: Option<RowId> = None;
    loop {
        let mut rows = read_row_page(
            transaction,
            keyspace,
            subscription.id,
            last_row.as_ref().map(RowId::get_row_key),
            ROWS_PER_COMMIT,
        )?;
        for (old_id, value) in &rows {
            let new_id = old_id.to_canonical();
            match keyspace {
                Keyspace::Outputs => migrate_entry(transaction, subscription, old_id, &new_id, value)?,
                _ if new_id == *old_id => {}
                Keyspace::DependentRows => dependencies.rename_row(transaction, old_id, &new_id)?,
                _ => {
                    transaction.remove(keyspace, old_id.as_bytes());
                    transaction.put(keyspace, new_id.as_bytes(), value);
                }
            }
        }
        let Some((row, _)) = rows.pop() else { return Ok(()) };
        last_row = Some(row);
        dependencies.save(transaction)?;
        transaction.seal().commit()?;
    }
}

/// Returns `image` with its JSON marked as inferred, or `None` if it has no JSON or its message declared types.
fn mark_json_as_inferred(image: &[u8]) -> Option<Vec<u8>> {
    let Some(Value::Object(object)) = unpack_values(image).next() else { return None };
    let (json_members, others): (Vec<Member<'_>>, Vec<Member<'_>>) =
        unpack_members(object).partition(|member| member.data_type == DataType::Json);
    if json_members.is_empty()
        || others.iter().any(|member| member.data_type != DataType::from_value(member.value()))
    {
        return None;
    }
    let mut marked_object = Vec::new();
    for member in unpack_members(object) {
        pack_member(member.name, DataType::from_value(member.value()), member.value(), &mut marked_object);
    }
    let mut marked_image = Vec::new();
    Value::Object(&marked_object).pack(&mut marked_image);
    Some(marked_image)
}

/// Moves an output entry to `new_id`. If both ids have entries, the row keeps all outputs until its next change.
fn migrate_entry(
    transaction: &mut Transaction,
    subscription: &Subscription,
    old_id: &RowId,
    new_id: &RowId,
    value: &[u8],
) -> Result<()> {
    let stored: OutputEntry<'_> = decode(value)?;
    let marked_image = stored.image.and_then(mark_json_as_inferred);
    let mut entry = OutputEntry { image: marked_image.as_deref().or(stored.image), ..stored };
    if old_id == new_id {
        if marked_image.is_some() {
            output_index::put_entry(transaction, new_id, &entry);
        }
        return Ok(());
    }
    if !subscription.is_lookup_table() {
        for output in &entry.outputs {
            output_index::remove_producer(transaction, &output.address, old_id);
            output_index::add_producer(transaction, &output.address, new_id);
        }
    }
    let existing = output_index::get_entry(transaction, new_id)?;
    for output in existing.decode()?.into_iter().flat_map(|existing| existing.outputs) {
        if entry.outputs.iter().all(|own| own.address != output.address) {
            entry.outputs.push(output);
        }
    }
    output_index::remove_entry(transaction, old_id);
    output_index::put_entry(transaction, new_id, &entry);
    Ok(())
}
