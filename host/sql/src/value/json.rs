//! JSON values.

use std::cmp::Ordering;
use std::sync::Arc;

use anyhow::ensure;
use compact_str::CompactString;
use rowmill_core::record::{DateTime, Time};

use super::{Datum, Decimal};
use crate::error::EvaluationResult;

/// MySQL's limit on the nesting of arrays and objects.
pub(super) const MAX_DEPTH: usize = 100;
/// MySQL's default `max_allowed_packet`.
const MAX_BYTES: usize = 64 << 20;
/// The size of a value's entry in MySQL's binary format.
const ENTRY_BYTES: usize = 5;

/// A JSON value. As in MySQL, a scalar keeps its SQL type. Clones share their arrays and objects.
#[derive(Clone, Debug)]
pub enum Json {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    Decimal(Decimal),
    Text(CompactString),
    Date(DateTime),
    Time(Time),
    DateTime(DateTime),
    Timestamp(DateTime),
    Array(Arc<Vec<Json>>),
    /// The members, sorted by `compare_keys`, without duplicate keys.
    Object(Arc<Vec<(CompactString, Json)>>),
}

impl Json {
    /// Creates an object. Of the members with the same key, the last one is kept.
    pub fn from_members(mut members: Vec<(CompactString, Self)>) -> Self {
        Self::sort_members(&mut members);
        Self::Object(Arc::new(members))
    }

    pub fn from_elements(elements: Vec<Self>) -> Self {
        Self::Array(Arc::new(elements))
    }

    /// The order of an object's keys: by length in bytes, and then by the bytes.
    #[inline]
    pub fn compare_keys(left: &str, right: &str) -> Ordering {
        left.len().cmp(&right.len()).then_with(|| left.cmp(right))
    }

    /// Sorts `members` by key, and keeps only the last of those with the same key.
    pub fn sort_members<K: AsRef<str>, V>(members: &mut Vec<(K, V)>) {
        members.sort_by(|(left, _), (right, _)| Self::compare_keys(left.as_ref(), right.as_ref()));
        members.dedup_by(|later, earlier| {
            let is_duplicate = later.0.as_ref() == earlier.0.as_ref();
            if is_duplicate {
                std::mem::swap(later, earlier);
            }
            is_duplicate
        });
    }

    /// Returns the index of `key` in sorted `members`, or as `Err` the index at which it belongs.
    pub fn search_members<K: AsRef<str>, V>(members: &[(K, V)], key: &str) -> Result<usize, usize> {
        members.binary_search_by(|(other, _)| Self::compare_keys(other.as_ref(), key))
    }

    pub fn get_member(&self, key: &str) -> Option<&Self> {
        let Self::Object(members) = self else { return None };
        Some(&members[Self::search_members(members, key).ok()?].1)
    }

    /// Returns the elements of an array. Any other value counts as an array with that one element.
    pub fn as_elements(&self) -> &[Self] {
        match self {
            Self::Array(elements) => elements,
            other => std::slice::from_ref(other),
        }
    }

    /// Iterates over the elements of an array, or the member values of an object.
    pub fn iter_children(&self) -> impl Iterator<Item = &Self> {
        let (elements, members) = match self {
            Self::Array(elements) => (elements.as_slice(), [].as_slice()),
            Self::Object(members) => ([].as_slice(), members.as_slice()),
            _ => ([].as_slice(), [].as_slice()),
        };
        elements.iter().chain(members.iter().map(|(_, value)| value))
    }

    #[inline]
    pub fn is_container(&self) -> bool {
        matches!(self, Self::Array(_) | Self::Object(_))
    }

    /// Returns the value that a numeric context converts: a number, or the text of a string.
    pub fn to_number(&self) -> Datum {
        match self {
            Self::Bool(flag) => Datum::Int((*flag).into()),
            Self::Int(number) => Datum::Int(*number),
            Self::Uint(number) => Datum::Uint(*number),
            Self::Double(number) => Datum::Double(*number),
            Self::Decimal(number) => Datum::Decimal(number.clone()),
            Self::Text(text) => Datum::Text(text.clone()),
            _ => Datum::Int(0),
        }
    }

    /// Fails if the value exceeds MySQL's limits on depth and size. A function that nests or combines its
    /// arguments calls this on its result, which bounds the recursion and the time of all other methods.
    pub fn check_limits(&self) -> EvaluationResult<()> {
        self.add_size(0, &mut 0)
    }

    fn add_size(&self, parent_count: usize, byte_count: &mut usize) -> EvaluationResult<()> {
        ensure!(
            parent_count < MAX_DEPTH || !self.is_container(),
            "a JSON value is nested more than {MAX_DEPTH} levels deep"
        );
        for child in self.iter_children() {
            *byte_count += ENTRY_BYTES;
            match child {
                Self::Text(text) => *byte_count += text.len(),
                Self::Array(_) | Self::Object(_) => child.add_size(parent_count + 1, byte_count)?,
                _ => {}
            }
        }
        ensure!(*byte_count <= MAX_BYTES, "a JSON value is larger than {} MiB", MAX_BYTES >> 20);
        Ok(())
    }
}
