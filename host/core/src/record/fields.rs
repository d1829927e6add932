//! A record's named values.

use anyhow::{Error, Result, anyhow, bail};

use super::table::get_named_members;
use super::value::{decode_utf8, split_value, to_u32};
use super::{Column, DataType, Table, TextProperties, Value};

#[derive(Clone, Copy)]
struct Slot {
    /// The start and end offsets of the name in `Fields::names`.
    name: (u32, u32),
    data_type: DataType,
    /// The offset of the value in `Fields::packed`.
    offset: u32,
    /// Identifies the field across renames and assignments. It is the initial value of `name.0`.
    id: u32,
    text: Option<&'static TextProperties>,
}

/// One value of a record's key.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct KeyPart {
    /// The offset of the value in `Fields::packed`.
    pub offset: u32,
    /// The `Slot::id` of the field that the value was taken from.
    pub field_id: Option<u32>,
}

/// A record's fields. `names` and `packed` are append-only, so their offsets stay valid until the next `load`.
#[derive(Clone, Default)]
pub struct Fields {
    slots: Vec<Slot>,
    names: String,
    packed: Vec<u8>,
    /// The nesting depth of the attached rows.
    depth: u8,
}

/// One field of a record or of a packed object.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub name: &'a str,
    pub data_type: DataType,
    /// The field's properties. `None` inside a packed object.
    pub text_properties: Option<&'static TextProperties>,
    /// A buffer that starts with the packed value. It is unpacked lazily, as most callers read few of the
    /// values.
    packed: &'a [u8],
}

impl<'a> Member<'a> {
    #[inline]
    pub fn value(&self) -> Value<'a> {
        Value::unpack(self.packed)
    }

    #[inline]
    pub fn pack_value(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(split_value(self.packed).0);
    }

    /// The packed members of the value if it is an object, or of each object if it is an array.
    #[inline]
    pub fn iter_objects(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        Value::iter_objects(self.packed)
    }
}

/// Appends the part of a packed member that precedes its value.
#[inline]
pub fn pack_member_header(name: &str, data_type: DataType, out: &mut Vec<u8>) {
    postcard::to_io(&(name, data_type), out).expect("writing to a Vec cannot fail");
}

pub fn pack_member(name: &str, data_type: DataType, value: Value<'_>, out: &mut Vec<u8>) {
    pack_member_header(name, data_type, out);
    value.pack(out);
}

pub fn unpack_members(mut object: &[u8]) -> impl Iterator<Item = Member<'_>> {
    std::iter::from_fn(move || {
        let ((name, data_type), packed) = postcard::take_from_bytes(object).ok()?;
        object = split_value(packed).1;
        Some(Member { name: decode_utf8(name), data_type, text_properties: None, packed })
    })
}

impl Fields {
    const MAX_DEPTH: u8 = 32;

    pub(super) fn from_columns(columns: &[Column]) -> Self {
        let mut fields = Self::default();
        for column in columns {
            fields.add_slot(&column.name, column.data_type, column.text_properties, 0);
        }
        fields
    }

    pub fn load(&mut self, table: &Table, image: &[u8]) {
        self.depth = 0;
        self.packed.clear();
        self.packed.extend_from_slice(image);
        match get_named_members(image) {
            Some(members) => self.load_named_slots(table, image, members),
            None => self.load_positional_slots(table, image),
        }
    }

    #[inline]
    fn load_named_slots(&mut self, table: &Table, image: &[u8], members: &[u8]) {
        self.slots.clear();
        self.names.clear();
        for (index, member) in unpack_members(members).enumerate() {
            let text = table
                .find_column(member.name, index)
                .filter(|column| column.data_type == member.data_type)
                .and_then(|column| column.text_properties);
            let offset = to_u32(image.len() - member.packed.len());
            self.add_slot(member.name, member.data_type, text, offset);
        }
    }

    #[inline]
    fn load_positional_slots(&mut self, table: &Table, image: &[u8]) {
        self.slots.clone_from(&table.field_template.slots);
        self.names.clone_from(&table.field_template.names);
        let mut rest = image;
        for slot in &mut self.slots {
            slot.offset = to_u32(image.len() - rest.len());
            rest = split_value(rest).1;
        }
    }

    pub(super) fn copy_from(&mut self, other: &Self) {
        self.slots.clone_from(&other.slots);
        self.names.clone_from(&other.names);
        self.packed.clone_from(&other.packed);
        self.depth = other.depth;
    }

    fn add_slot(
        &mut self,
        name: &str,
        data_type: DataType,
        text: Option<&'static TextProperties>,
        offset: u32,
    ) {
        let name = self.append_name(name);
        self.slots.push(Slot { name, data_type, offset, id: name.0, text });
    }

    fn append_name(&mut self, name: &str) -> (u32, u32) {
        let start = to_u32(self.names.len());
        self.names.push_str(name);
        (start, to_u32(self.names.len()))
    }

    #[inline]
    fn get_slot_name(&self, slot: &Slot) -> &str {
        &self.names[slot.name.0 as usize..slot.name.1 as usize]
    }

    #[inline]
    fn find_index(&self, name: &str) -> Option<usize> {
        let names = self.names.as_bytes();
        let name = name.as_bytes();
        self.slots.iter().position(|&Slot { name: (start, end), .. }| {
            (end - start) as usize == name.len() && names[start as usize..end as usize] == *name
        })
    }

    fn find_offset(&self, name: &str) -> Option<u32> {
        self.find_index(name).map(|index| self.slots[index].offset)
    }

    #[inline]
    pub(super) fn get_value_at(&self, offset: u32) -> Value<'_> {
        Value::unpack(&self.packed[offset as usize..])
    }

    pub(super) fn get_packed_value_at(&self, offset: u32) -> &[u8] {
        split_value(&self.packed[offset as usize..]).0
    }

    /// Returns the key part for the field at `index`, which equals the column index directly after a positional image
    /// is loaded.
    pub(super) fn get_column_key_part(&self, index: usize) -> KeyPart {
        KeyPart { offset: self.slots[index].offset, field_id: Some(self.slots[index].id) }
    }

    pub(super) fn get_key_part(&self, name: &str) -> Option<KeyPart> {
        self.find_index(name).map(|index| self.get_column_key_part(index))
    }

    pub(super) fn find_name_at(&self, offset: u32) -> Option<&str> {
        self.slots.iter().find(|slot| slot.offset == offset).map(|slot| self.get_slot_name(slot))
    }

    /// Appends `value` to `packed` without assigning it to a field, and returns its offset.
    pub(super) fn append_value(&mut self, value: Value<'_>) -> u32 {
        let offset = to_u32(self.packed.len());
        value.pack(&mut self.packed);
        offset
    }

    pub fn get_byte_count(&self) -> usize {
        self.packed.len() + self.names.len() + self.slots.len() * size_of::<Slot>()
    }

    /// The allocated size in bytes, which the largest row loaded so far determines.
    pub fn get_capacity(&self) -> usize {
        self.packed.capacity() + self.names.capacity() + self.slots.capacity() * size_of::<Slot>()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.find_index(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<Value<'_>> {
        self.find_offset(name).map(|offset| self.get_value_at(offset))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.slots.iter().map(|slot| self.get_slot_name(slot))
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Member<'_>> {
        self.slots.iter().map(|slot| self.get_slot_member(slot))
    }

    #[inline]
    fn get_slot_member(&self, slot: &Slot) -> Member<'_> {
        Member {
            name: self.get_slot_name(slot),
            data_type: slot.data_type,
            text_properties: slot.text,
            packed: &self.packed[slot.offset as usize..],
        }
    }

    /// The name of the first text field that holds bytes. A source sends bytes for text that is invalid in
    /// its character set.
    pub fn find_invalid_text(&self) -> Option<&str> {
        let is_invalid = |slot: &&Slot| {
            matches!(slot.data_type, DataType::Text { .. })
                && Value::is_bytes(&self.packed[slot.offset as usize..])
        };
        self.slots.iter().find(is_invalid).map(|slot| self.get_slot_name(slot))
    }

    pub fn make_missing_field_error(&self, name: &str) -> Error {
        anyhow!("the record has no field `{name}`; it has {}", self.names().collect::<Vec<&str>>().join(", "))
    }

    pub fn set(&mut self, name: &str, value: Value<'_>) {
        let offset = self.append_value(value);
        let Some(slot) = self.find_index(name).map(|index| &mut self.slots[index]) else {
            return self.add_slot(name, DataType::from_value(value), None, offset);
        };
        // New text in a text column keeps the column's collation, as in SQL's COALESCE.
        let keeps_collation = matches!(value, Value::Text(_) | Value::Null);
        slot.text = slot.text.filter(|text| keeps_collation && text.date_format.is_none());
        slot.data_type = slot.data_type.get_type_after_assignment(value);
        slot.offset = offset;
    }

    pub fn set_text_properties(&mut self, name: &str, text: &'static TextProperties) {
        if let Some(index) = self.find_index(name) {
            self.slots[index].text = Some(text);
        }
    }

    pub fn get_member(&self, name: &str) -> Option<Member<'_>> {
        Some(self.get_slot_member(&self.slots[self.find_index(name)?]))
    }

    /// Copies the field `from` of `source`, with its data type, to a new field `to`.
    pub fn copy_field_from(&mut self, source: &Self, from: &str, to: &str) -> Result<()> {
        let member = source.get_member(from).ok_or_else(|| source.make_missing_field_error(from))?;
        if self.contains(to) {
            bail!("the record has a field `{to}` already; select the other as `{from} as another_name`");
        }
        let offset = self.append_value(member.value());
        self.add_slot(to, member.data_type, member.text_properties, offset);
        self.depth = self.depth.max(source.depth);
        Ok(())
    }

    /// Keeps only the fields in `names`, in that order.
    pub fn select(&mut self, names: &[String]) {
        let mut kept_count = 0;
        for name in names {
            if let Some(index) = self.find_index(name).filter(|&index| index >= kept_count) {
                self.slots.swap(kept_count, index);
                kept_count += 1;
            }
        }
        self.slots.truncate(kept_count);
    }

    pub fn retain(&mut self, mut should_keep: impl FnMut(&str) -> bool) {
        let mut slots = std::mem::take(&mut self.slots);
        slots.retain(|slot| should_keep(self.get_slot_name(slot)));
        self.slots = slots;
    }

    /// Applies the `(from, to)` pairs simultaneously, so that two names can be swapped.
    pub fn rename<'a>(&mut self, names: impl Iterator<Item = (&'a str, &'a str)>) -> Result<()> {
        let renames: Vec<(usize, &str)> =
            names.filter_map(|(from, to)| Some((self.find_index(from)?, to))).collect();
        for &(index, _) in &renames {
            self.slots[index].name = (0, 0);
        }
        for (index, to) in renames {
            if self.contains(to) {
                bail!("two fields would be named `{to}`; drop or rename the other one");
            }
            self.slots[index].name = self.append_name(to);
        }
        Ok(())
    }

    /// Packs the fields as one object, and returns its nesting depth.
    pub fn pack_as_object(&self, out: &mut Vec<u8>) -> u8 {
        out.reserve(self.get_byte_count());
        Value::pack_object(out, |out| {
            for member in self.iter() {
                pack_member_header(member.name, member.data_type, out);
                member.pack_value(out);
            }
        });
        self.depth + 1
    }

    /// Sets a field to an object or array of the given depth.
    pub fn attach(&mut self, name: &str, value: Value<'_>, depth: u8) -> Result<()> {
        if depth > Self::MAX_DEPTH {
            bail!("rows are attached more than {} levels deep", Self::MAX_DEPTH);
        }
        self.depth = self.depth.max(depth);
        self.set(name, value);
        Ok(())
    }
}
