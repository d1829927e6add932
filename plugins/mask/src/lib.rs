//! Hashes or redacts fields.

use std::collections::BTreeSet;

use hmac::{Hmac, Mac};
use rowmill_sdk::{Field, Record, Result, Transform, Verdict, ensure, privacy};
use serde::Deserialize;
use sha2::{Digest, Sha256};

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default)]
struct Mask {
    hash: Vec<Field>,
    secret: Option<String>,
    redact: Vec<Field>,
    /// The number of trailing characters of a redacted value that remain visible.
    keep_last: usize,
    /// The paths in `hash` that equal an earlier path, ignoring case.
    #[serde(skip)]
    duplicate_paths: Vec<Field>,
}

impl Mask {
    fn hash_text(&self, text: &str) -> Result<String> {
        Ok(hex::encode(match self.secret.as_deref() {
            None | Some("") => Sha256::digest(text),
            Some(secret) => {
                Hmac::<Sha256>::new_from_slice(secret.as_bytes())?.chain_update(text).finalize().into_bytes()
            }
        }))
    }

    /// Redacts `text` except for its last `keep_last` characters, or completely if those are over half of it.
    fn redact_text(&self, text: &str) -> String {
        let length = text.chars().count();
        let visible_count = if length >= self.keep_last.saturating_mul(2) { self.keep_last } else { 0 };
        "***".chars().chain(text.chars().skip(length - visible_count)).collect()
    }
}

impl Transform for Mask {
    fn prepare(&mut self) -> Result<()> {
        ensure!(!self.hash.is_empty() || !self.redact.is_empty(), "set `hash`, `redact` or both");
        ensure!(
            self.hash.is_empty() || self.secret.is_some(),
            "`hash` needs a `secret` to prevent dictionary attacks; for plain SHA-256, set `secret` to an empty string"
        );
        // Paths that differ only in case can name one value, which must be hashed once.
        let mut seen_paths = BTreeSet::new();
        self.duplicate_paths =
            self.hash.iter().copied().filter(|path| !seen_paths.insert(path.name().to_lowercase())).collect();
        let visible_characters = u32::try_from(self.keep_last)?;
        for &path in &self.redact {
            privacy::declare_masked(path, visible_characters);
        }
        for &path in &self.hash {
            privacy::declare_masked(path, 0);
        }
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        record.require_paths(&self.hash)?;
        record.require_paths(&self.redact)?;
        for &path in &self.hash {
            let is_already_hashed = self.duplicate_paths.contains(&path)
                && (path.name().contains('.') || !record.has_fixed_columns());
            if !is_already_hashed {
                record.replace_path_texts(path, |text| self.hash_text(text))?;
            }
        }
        for &path in self.redact.iter().filter(|path| !self.hash.contains(path)) {
            // Redacting a key field would give all rows the key `***`.
            ensure!(
                !record.is_in_key(path),
                "`{path}` is part of the key; hash it, or first derive the key from other columns"
            );
            record.replace_path_texts(path, |text| Ok(self.redact_text(text)))?;
        }
        Ok(Verdict::Keep)
    }
}

rowmill_sdk::export!(Mask);
