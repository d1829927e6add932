//! Identifiers. Each has its own type, so that one cannot be passed for another.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

macro_rules! define_id {
    ($(#[$documentation:meta])* $name:ident($number:ty)) => {
        $(#[$documentation])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $number);

        impl<T> Index<$name> for Vec<T> {
            type Output = T;

            #[inline]
            fn index(&self, id: $name) -> &T {
                &self[id.0 as usize]
            }
        }

        impl<T> IndexMut<$name> for Vec<T> {
            #[inline]
            fn index_mut(&mut self, id: $name) -> &mut T {
                &mut self[id.0 as usize]
            }
        }
    };
}

define_id! {
    /// Identifies a subscription. Ids are stored, and never reused.
    SubscriptionId(u32)
}
define_id! {
    /// Identifies a target. Ids are stored, and never reused.
    TargetId(u32)
}
define_id! {
    /// Identifies a derived table. Ids are stored, and never reused.
    DerivedTableId(u32)
}
define_id! {
    /// A route's index in the pipeline file. A reload can change it.
    RouteIndex(usize)
}
define_id! {
    /// A sink's index in the pipeline file.
    SinkIndex(usize)
}
define_id! {
    /// An index into the `LookupTableSpec`s of the running routes.
    SpecIndex(usize)
}

/// Numbers the commits of one process, from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommitId(pub u64);

/// Identifies a sink in the state directory, by its name and its type.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SinkKey(String);

impl SinkKey {
    /// Builds the key. Its encoding is part of the state format.
    pub fn new(name: &str, type_name: &str) -> Self {
        Self(format!("{name} ({type_name})"))
    }

    /// Builds the key that a feeder has in place of a sink's key. No sink's key is a number.
    pub(crate) fn for_derived_table(id: DerivedTableId) -> Self {
        Self(id.0.to_string())
    }

    pub(crate) fn to_derived_table(&self) -> Option<DerivedTableId> {
        self.0.parse().ok().map(DerivedTableId)
    }

    pub fn get_encoding(&self) -> &str {
        &self.0
    }
}

/// Identifies the lookup tables that one table has for one set of key columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LookupTableKey(String);

/// The database that a lookup reads.
pub enum LookupScope<'a> {
    DefaultDatabase,
    NamedDatabase,
    /// The row's own database, which matches this pattern.
    OwnDatabase(&'a str),
}

impl LookupTableKey {
    /// Builds the key. Its encoding is part of the state format.
    pub fn new(key_columns: &[String], scope: &LookupScope<'_>, coercion_names: &[&str]) -> Self {
        let mut encoding = format!("by {}", key_columns.join(", "));
        match scope {
            LookupScope::DefaultDatabase => {}
            LookupScope::NamedDatabase => encoding += " under its full name",
            LookupScope::OwnDatabase(pattern) => encoding += &format!(" in each of {pattern}"),
        }
        if !coercion_names.is_empty() {
            encoding += &format!(" as {}", coercion_names.join(", "));
        }
        Self(encoding)
    }

    pub fn get_encoding(&self) -> &str {
        &self.0
    }

    pub(crate) fn from_encoding(encoding: String) -> Self {
        Self(encoding)
    }
}

/// Identifies a route or a lookup to a message source, which records the consumers that it has served.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsumerKey(String);

impl ConsumerKey {
    /// Builds the key of a route. Its encoding is part of the state format.
    pub fn for_route(name: &str) -> Self {
        Self(format!("the route `{name}`"))
    }

    /// Builds the key of a lookup. `columns` is `None` for all columns. The encoding is part of the state format.
    pub fn for_lookup(table: &str, columns: Option<&[String]>, key: &LookupTableKey) -> Self {
        let columns = columns.map_or("all".to_owned(), |columns| columns.join(", "));
        Self(format!("the lookup of {columns} in {table} {}", key.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_keep_their_encodings() {
        let columns = ["a".to_owned(), "b".to_owned()];
        let plain = LookupTableKey::new(&columns, &LookupScope::DefaultDatabase, &[]);
        let qualified = LookupTableKey::new(&columns, &LookupScope::NamedDatabase, &[]);
        let coerced =
            LookupTableKey::new(&columns, &LookupScope::OwnDatabase("shop_*"), &["double", "declared"]);
        assert_eq!(SinkKey::new("search", "elasticsearch").0, "search (elasticsearch)");
        assert_eq!(plain.0, "by a, b");
        assert_eq!(qualified.0, "by a, b under its full name");
        assert_eq!(coerced.0, "by a, b in each of shop_* as double, declared");
        assert_eq!(ConsumerKey::for_route("t -> out").0, "the route `t -> out`");
        assert_eq!(ConsumerKey::for_lookup("u", None, &plain).0, "the lookup of all in u by a, b");
        assert_eq!(ConsumerKey::for_lookup("u", Some(&columns), &plain).0, "the lookup of a, b in u by a, b");
    }
}
