//! Durable key-value state, scoped to one plugin on one route. Each source change updates the state exactly once.

use crate::adapter::state;
use crate::{FromValue, Result, Value, anyhow};

/// Returns the value of `key`, or `None` if it has none. Fails if the value is not convertible to `T`.
pub fn get<T: FromValue>(key: &str) -> Result<Option<T>> {
    let Some(value) = state::get(key) else { return Ok(None) };
    T::from_value(value).map(Some).map_err(|value| {
        let expected_type = std::any::type_name::<T>();
        anyhow!("the state value is {}, which cannot be converted to {expected_type}", value.type_name())
    })
}

pub fn set(key: &str, value: impl Into<Value>) {
    state::set(key, &value.into());
}

/// Like [`set`], but the value expires after `seconds`.
pub fn set_expiring(key: &str, value: impl Into<Value>, seconds: u32) {
    state::set_expiring(key, &value.into(), seconds);
}

pub fn remove(key: &str) {
    state::remove(key);
}
