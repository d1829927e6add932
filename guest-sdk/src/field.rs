//! Field names, interned by the host.

use std::fmt;

use serde::{Deserialize, Deserializer};

use crate::adapter::host;

/// An interned field name. Access by `Field` is faster than by string. Deserializes from a string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Field(pub(crate) u32);

impl Field {
    pub fn named(name: &str) -> Self {
        Self(host::field_named(name))
    }

    pub fn name(self) -> String {
        host::name_of(self.0)
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name())
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::named(&String::deserialize(deserializer)?))
    }
}

/// A [`Field`], or its name as text.
pub trait ToField {
    fn to_field(&self) -> Field;
}

impl ToField for Field {
    fn to_field(&self) -> Field {
        *self
    }
}

impl ToField for str {
    fn to_field(&self) -> Field {
        Field::named(self)
    }
}

impl ToField for String {
    fn to_field(&self) -> Field {
        Field::named(self)
    }
}

impl<T: ToField + ?Sized> ToField for &T {
    fn to_field(&self) -> Field {
        (**self).to_field()
    }
}
