//! Sorted maps in which keys with a common prefix share one store entry. Reading or writing all children of one parent
//! then takes one access, instead of one per child.
//!
//! A key starts with its *slot*: a length byte, and that many bytes. The rest of the key is its *member*.
//! A slot's last members are in its *head*, which is stored under the slot alone. Earlier members are in
//! *pages*, each stored under the slot and an upper bound of its members. The head starts with the bound
//! of the last page.

use anyhow::Result;

use super::backend::StoredBytes;
use super::codec::encode_into;
use super::keys::Keyspace;
use super::transaction::Transaction;

const MAX_PAGE_BYTES: usize = 3000;

/// A key, with its new value or `None` to remove it.
pub type GroupChange<'a> = (&'a [u8], Option<&'a [u8]>);

pub fn get_slot(key: &[u8]) -> &[u8] {
    &key[..=usize::from(key[0])]
}

/// Removes one length-prefixed field from the start of `bytes`.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let field;
    (field, *bytes) = postcard::take_from_bytes(bytes).ok()?;
    Some(field)
}

fn append_field(field: &[u8], output: &mut Vec<u8>) {
    encode_into(&serde_bytes::Bytes::new(field), output);
}

fn append_entry((member, value): (&[u8], &[u8]), output: &mut Vec<u8>) {
    append_field(member, output);
    append_field(value, output);
}

/// Each member of `page`, with its value.
fn iter_entries(mut page: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || Some((take_field(&mut page)?, take_field(&mut page)?)))
}

/// Splits `head` into the bound of the last page and the head's own entries.
fn split_head(head: Option<&StoredBytes>) -> (&[u8], &[u8]) {
    let mut entries = head.map_or(&[][..], |head| head);
    (take_field(&mut entries).unwrap_or_default(), entries)
}

/// Builds a page's key. The final byte makes the key sort after every member that the page can hold.
fn make_page_key(slot: &[u8], bound: &[u8]) -> Vec<u8> {
    [slot, bound, &[0]].concat()
}

/// Returns `page` with `changes` applied. `changes` must be keyed by member, sorted and distinct.
fn merge_changes(page: &[u8], changes: &[GroupChange<'_>]) -> Vec<u8> {
    let mut merged = Vec::with_capacity(page.len() + 64 * changes.len());
    let mut old_entries = iter_entries(page).peekable();
    for &(member, value) in changes {
        while let Some(entry) = old_entries.next_if(|(old_member, _)| *old_member < member) {
            append_entry(entry, &mut merged);
        }
        old_entries.next_if(|(old_member, _)| *old_member == member);
        if let Some(value) = value {
            append_entry((member, value), &mut merged);
        }
    }
    for entry in old_entries {
        append_entry(entry, &mut merged);
    }
    merged
}

impl Transaction {
    /// Applies and clears `changes`. Of several changes to one key, the last applies.
    pub fn change_groups(&mut self, keyspace: Keyspace, changes: &mut Vec<GroupChange<'_>>) -> Result<()> {
        changes.sort_by_key(|(key, _)| *key);
        changes.dedup_by(|later, earlier| {
            let is_same_key = later.0 == earlier.0;
            if is_same_key {
                *earlier = *later;
            }
            is_same_key
        });
        for group in changes.chunk_by_mut(|left, right| get_slot(left.0) == get_slot(right.0)) {
            let slot = get_slot(group[0].0);
            for (key, _) in &mut *group {
                *key = &key[slot.len()..];
            }
            self.change_slot(keyspace, slot, group)?;
        }
        changes.clear();
        Ok(())
    }

    fn change_slot(&mut self, keyspace: Keyspace, slot: &[u8], changes: &[GroupChange<'_>]) -> Result<()> {
        let old_head = self.get(keyspace, slot)?;
        let (last_bound, head_entries) = split_head(old_head.as_ref());
        let (page_changes, head_changes) =
            changes.split_at(changes.partition_point(|(member, _)| *member <= last_bound));
        let has_emptied_page = self.change_pages(keyspace, slot, last_bound, page_changes)?;
        if head_changes.is_empty() && !has_emptied_page {
            return Ok(());
        }
        let merged = merge_changes(head_entries, head_changes);
        let (new_bound, remainder) = self.store_overflow(keyspace, slot, &merged);
        let has_pages = |transaction: &Self| {
            !last_bound.is_empty() && transaction.scan_after(keyspace, slot, Some(slot)).next().is_some()
        };
        if !remainder.is_empty() || has_pages(self) {
            let mut head = Vec::with_capacity(remainder.len() + 64);
            append_field(new_bound.unwrap_or(last_bound), &mut head);
            head.extend_from_slice(remainder);
            self.put(keyspace, slot, &head);
        } else if old_head.is_some() {
            self.remove(keyspace, slot);
        }
        Ok(())
    }

    /// Applies `changes` to the slot's pages. Returns whether a page became empty.
    fn change_pages(
        &mut self,
        keyspace: Keyspace,
        slot: &[u8],
        last_bound: &[u8],
        mut changes: &[GroupChange<'_>],
    ) -> Result<bool> {
        let mut has_emptied_page = false;
        while let Some((first_member, _)) = changes.first() {
            let stored =
                self.scan_after(keyspace, slot, Some(&[slot, first_member].concat())).next().transpose()?;
            let (bound, page) = match &stored {
                Some((key, page)) => (&key[slot.len()..key.len() - 1], &page[..]),
                None => (last_bound, &[][..]),
            };
            let own_changes;
            (own_changes, changes) =
                changes.split_at(changes.partition_point(|(member, _)| *member <= bound));
            let merged = merge_changes(page, own_changes);
            match self.store_overflow(keyspace, slot, &merged) {
                (_, []) => self.remove(keyspace, &make_page_key(slot, bound)),
                (_, remainder) => self.put(keyspace, &make_page_key(slot, bound), remainder),
            }
            has_emptied_page |= merged.is_empty();
        }
        Ok(has_emptied_page)
    }

    /// Stores half-full pages from the start of `entries` until the remainder fits one page. Returns the
    /// bound of the last page that it has stored, and the remainder.
    fn store_overflow<'a>(
        &mut self,
        keyspace: Keyspace,
        slot: &[u8],
        mut entries: &'a [u8],
    ) -> (Option<&'a [u8]>, &'a [u8]) {
        let mut last_bound = None;
        while entries.len() > MAX_PAGE_BYTES {
            let mut remainder = entries;
            let mut bound = &[][..];
            while entries.len() - remainder.len() < MAX_PAGE_BYTES / 2 {
                bound = take_field(&mut remainder).unwrap_or_default();
                take_field(&mut remainder);
            }
            if remainder.is_empty() {
                break;
            }
            self.put(keyspace, &make_page_key(slot, bound), &entries[..entries.len() - remainder.len()]);
            last_bound = Some(bound);
            entries = remainder;
        }
        (last_bound, entries)
    }

    /// Visits the keys that start with `prefix`, in order, until `visit` returns false. `visit` receives each key's
    /// suffix, if that is greater than `after`, and the value. `prefix` must include a whole slot, and `head` is the
    /// value that is stored under that slot.
    pub fn visit_group(
        &self,
        keyspace: Keyspace,
        head: Option<&StoredBytes>,
        prefix: &[u8],
        after: Option<&[u8]>,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let slot = get_slot(prefix);
        let member_prefix = &prefix[slot.len()..];
        let (last_bound, head_entries) = split_head(head);
        let mut visit_page = |page: &[u8]| {
            for (member, value) in iter_entries(page).skip_while(|(member, _)| *member < member_prefix) {
                let Some(suffix) = member.strip_prefix(member_prefix) else { return Ok(false) };
                if Some(suffix) > after && !visit(suffix, value)? {
                    return Ok(false);
                }
            }
            anyhow::Ok(true)
        };
        if !last_bound.is_empty() && member_prefix <= last_bound {
            for item in self.scan_after(keyspace, slot, Some(&[prefix, after.unwrap_or_default()].concat())) {
                let (_, page) = item?;
                if !visit_page(&page)? {
                    return Ok(());
                }
            }
        }
        visit_page(head_entries).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::storage::MemoryBackend;
    use crate::time::Timestamp;

    const FILLER: [u8; 4000] = [7; 4000];

    fn generate_key() -> impl Strategy<Value = [u8; 4]> {
        [1..2_u8, 0..2_u8, 0..3_u8, 0..90_u8]
    }

    fn generate_changes() -> impl Strategy<Value = Vec<([u8; 4], Option<usize>)>> {
        let value_length = prop_oneof![99 => 0..200_usize, 1 => Just(FILLER.len())];
        prop::collection::vec((generate_key(), prop::option::weighted(0.7, value_length)), 1..80)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::make_proptest_config() })]

        #[test]
        fn groups_equal_a_map_and_leave_no_key_behind(rounds in prop::collection::vec((generate_changes(), generate_key(), any::<bool>()), 1..30)) {
            let mut transaction = Transaction::new(Arc::new(MemoryBackend::default()), Timestamp::default());
            let mut model = BTreeMap::new();
            for (changes, probe, has_cursor) in &rounds {
                for (key, length) in changes {
                    match length {
                        Some(length) => model.insert(*key, *length),
                        None => model.remove(key),
                    };
                }
                let mut changes = changes.iter().map(|(key, length)| (&key[..], length.map(|length| &FILLER[..length]))).collect();
                transaction.change_groups(Keyspace::LookupRows, &mut changes).unwrap();

                let (prefix, after) = (&probe[..3], has_cursor.then_some(&probe[3..]));
                let head = transaction.get(Keyspace::LookupRows, get_slot(prefix)).unwrap();
                let mut visited = Vec::new();
                let visit = |suffix: &[u8], value: &[u8]| {
                    visited.push((suffix[0], value.len()));
                    Ok(true)
                };
                transaction.visit_group(Keyspace::LookupRows, head.as_ref(), prefix, after, visit).unwrap();
                let expected = model.iter().filter(|(key, _)| key.starts_with(prefix) && Some(&key[3..]) > after);
                prop_assert_eq!(visited, expected.map(|(key, length)| (key[3], *length)).collect::<Vec<_>>());
            }
            let mut removals = model.keys().map(|key| (&key[..], None)).collect();
            transaction.change_groups(Keyspace::LookupRows, &mut removals).unwrap();
            prop_assert_eq!(transaction.scan(Keyspace::LookupRows, &[]).count(), 0);
        }
    }
}
