//! The `state` interface.

use anyhow::{Context, Result};
use rowmill_core::record::Value;
use rowmill_core::state::StateContext;

use super::bindings::{state, value_from_guest, value_to_guest, wit};
use super::guest::Guest;

impl Guest {
    /// Returns the state context, if the call has one. A chain runs without state, on any thread, until a
    /// plugin requests state. That call's result is discarded, and the call is repeated with state.
    fn request_state(&mut self) -> Option<&mut StateContext> {
        self.has_requested_state |= self.state.is_none();
        self.state.as_deref_mut()
    }

    /// Sets `key` to `value`, or removes `key` if `value` is `None`.
    fn write_state(&mut self, key: &str, value: Option<wit::Value>, ttl_seconds: Option<u32>) -> Result<()> {
        let pack_value = |mut value: wit::Value| {
            let mut packed = Vec::new();
            value_from_guest(&mut value).context("invalid state value")?.pack(&mut packed);
            anyhow::Ok(packed)
        };
        let Some(state) = self.request_state() else { return Ok(()) };
        state.set(key, value.map(pack_value).transpose()?, ttl_seconds)
    }
}

impl state::Host for Guest {
    fn get(&mut self, key: String) -> Result<Option<wit::Value>> {
        let Some(state) = self.request_state() else { return Ok(None) };
        let value = state
            .get(&key)
            .and_then(|packed| packed.map(|packed| value_to_guest(Value::unpack(packed))).transpose());
        self.capture_storage_error(value)
    }

    fn set(&mut self, key: String, value: wit::Value) -> Result<()> {
        self.write_state(&key, Some(value), None)
    }

    fn set_expiring(&mut self, key: String, value: wit::Value, seconds: u32) -> Result<()> {
        self.write_state(&key, Some(value), Some(seconds))
    }

    fn set_many(&mut self, values: Vec<(String, wit::Value)>, seconds: Option<u32>) -> Result<()> {
        for (key, value) in values {
            self.write_state(&key, Some(value), seconds)?;
        }
        Ok(())
    }

    fn remove(&mut self, key: String) -> Result<()> {
        self.write_state(&key, None, None)
    }
}
