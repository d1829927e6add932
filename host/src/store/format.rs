//! The format version of the state directory. It is stored in a separate file, which is readable without fjall.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::errors::classify_error;

/// The current format version. Increase it, with a tested migration, whenever the meaning of stored data changes.
const CURRENT_FORMAT: u32 = 3;
const FILE_NAME: &str = "FORMAT";

fn write_current_format(directory: &Path) -> Result<()> {
    super::write_atomically(&directory.join(FILE_NAME), format!("{CURRENT_FORMAT}\n").as_bytes())
        .map_err(classify_error)
}

/// Returns the format of `directory`. A new directory gets the current format.
pub fn read_or_create(directory: &Path) -> Result<u32> {
    let path = directory.join(FILE_NAME);
    if !path.exists() {
        write_current_format(directory)?;
    }
    let text = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    match String::from_utf8_lossy(&text).trim().parse() {
        Ok(format @ 1..=CURRENT_FORMAT) => Ok(format),
        Ok(0) | Err(_) => bail!("{} is damaged; restore the state directory from a backup", path.display()),
        Ok(format) => bail!(
            "{} has format {format}, and this rowmill reads up to format {CURRENT_FORMAT}; upgrade rowmill",
            directory.display()
        ),
    }
}

/// Writes `CURRENT_FORMAT`. Call with the store open, before migrating, so that older versions refuse the directory.
pub fn mark_current(directory: &Path, stored_format: u32) -> Result<()> {
    if stored_format < CURRENT_FORMAT { write_current_format(directory) } else { Ok(()) }
}
