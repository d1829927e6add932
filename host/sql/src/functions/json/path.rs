//! JSON paths, and the values that they select.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use compact_str::CompactString;

use crate::value::Json;

/// The legs of a path, which follow its `$`.
#[derive(Clone)]
pub(super) struct JsonPath {
    pub legs: Vec<Leg>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Leg {
    /// `.key`
    Member(CompactString),
    /// `.*`
    AllMembers,
    /// `[2]` or `[last - 2]`
    Element(ArrayIndex),
    /// `[1 to last]`
    ElementRange(ArrayIndex, ArrayIndex),
    /// `[*]`
    AllElements,
    /// `**`
    Descendants,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ArrayIndex {
    FromStart(usize),
    FromLast(usize),
}

impl ArrayIndex {
    /// Returns the index in an array of `length` elements. An `Err` has the index of the nearer end of the array.
    pub fn resolve(self, length: usize) -> Result<usize, usize> {
        match self {
            Self::FromStart(index) if index < length => Ok(index),
            Self::FromStart(_) => Err(length),
            Self::FromLast(offset) if offset < length => Ok(length - 1 - offset),
            Self::FromLast(_) => Err(0),
        }
    }
}

fn resolve_range(first: ArrayIndex, last: ArrayIndex, length: usize) -> Range<usize> {
    let (Ok(start) | Err(start)) = first.resolve(length);
    let (Ok(end) | Err(end)) = last.resolve(length).map(|index| index + 1);
    start..end.max(start)
}

impl Leg {
    /// Appends the values that this leg selects in `value`.
    fn select_children<'a>(&self, value: &'a Json, matches: &mut Vec<&'a Json>) {
        match (self, value) {
            (Self::Member(_) | Self::Element(_), _) => matches.extend(self.select_child(value)),
            (Self::AllMembers, Json::Object(_)) | (Self::AllElements, Json::Array(_)) => {
                matches.extend(value.iter_children());
            }
            (Self::AllMembers | Self::AllElements, _) => {}
            (Self::ElementRange(first, last), _) => {
                let elements = value.as_elements();
                matches.extend(&elements[resolve_range(*first, *last, elements.len())]);
            }
            (Self::Descendants, _) => {
                matches.push(value);
                for child in value.iter_children() {
                    self.select_children(child, matches);
                }
            }
        }
    }

    /// Returns the value that a `Member` or an `Element` selects in `value`.
    fn select_child<'a>(&self, value: &'a Json) -> Option<&'a Json> {
        match self {
            Self::Member(key) => value.get_member(key),
            Self::Element(index) => {
                let elements = value.as_elements();
                Some(&elements[index.resolve(elements.len()).ok()?])
            }
            _ => None,
        }
    }

    fn select_child_mut<'a>(&self, value: &'a mut Json) -> Option<&'a mut Json> {
        match (self, value) {
            (Self::Member(key), Json::Object(members)) => {
                let index = Json::search_members(members, key).ok()?;
                Some(&mut Arc::make_mut(members)[index].1)
            }
            (Self::Element(index), Json::Array(elements)) => {
                let index = index.resolve(elements.len()).ok()?;
                Some(&mut Arc::make_mut(elements)[index])
            }
            (Self::Element(index), other) => index.resolve(1).is_ok().then_some(other),
            _ => None,
        }
    }
}

impl JsonPath {
    /// Whether the path has a wildcard or a range.
    pub fn can_match_many(&self) -> bool {
        !self.legs.iter().all(|leg| matches!(leg, Leg::Member(_) | Leg::Element(_)))
    }

    /// Returns the value at a path without wildcards and ranges.
    pub fn find_value<'a>(&self, document: &'a Json) -> Option<&'a Json> {
        self.legs.iter().try_fold(document, |value, leg| leg.select_child(value))
    }

    /// Returns the legs that lead to the value at this path, without each `[0]` that selects a value other than an
    /// array as itself. `None` if there is no such value.
    pub fn resolve_legs(&self, document: &Json) -> Option<Vec<Leg>> {
        let mut legs = Vec::new();
        let mut value = document;
        for leg in &self.legs {
            let child = leg.select_child(value)?;
            if !std::ptr::eq(child, value) {
                legs.push(leg.clone());
            }
            value = child;
        }
        Some(legs)
    }

    /// Like `find_value`, except that an array index selects nothing in a value other than an array.
    pub fn find_exact_value<'a>(&self, document: &'a Json) -> Option<&'a Json> {
        self.find_value(document).filter(|_| self.resolve_legs(document).as_ref() == Some(&self.legs))
    }

    /// Returns every value that the path selects.
    pub fn find_values(&self, document: &Json) -> Vec<Json> {
        // After `**`, a value can be reached twice. Its address identifies it only if no container is shared.
        let unshared_document = self.legs.contains(&Leg::Descendants).then(|| copy_recursively(document));
        let mut matches = vec![unshared_document.as_ref().unwrap_or(document)];
        for leg in &self.legs {
            for value in std::mem::take(&mut matches) {
                leg.select_children(value, &mut matches);
            }
            if unshared_document.is_some() {
                let mut addresses = HashSet::new();
                matches.retain(|&value| addresses.insert(std::ptr::from_ref(value)));
            }
        }
        matches.into_iter().cloned().collect()
    }
}

/// Returns the value at `legs`, which have no wildcards and ranges, for modification.
pub(super) fn find_value_mut<'a>(legs: &[Leg], document: &'a mut Json) -> Option<&'a mut Json> {
    legs.iter().try_fold(document, |value, leg| leg.select_child_mut(value))
}

fn copy_recursively(value: &Json) -> Json {
    match value {
        Json::Array(elements) => Json::from_elements(elements.iter().map(copy_recursively).collect()),
        Json::Object(members) => Json::Object(Arc::new(
            members.iter().map(|(key, value)| (key.clone(), copy_recursively(value))).collect(),
        )),
        scalar => scalar.clone(),
    }
}
