//! Caches the weights of built-in collations in the user's cache directory. Fetching one collation costs the source more
//! than a second of CPU time, which every `check`, `verify` and new state directory would otherwise repeat.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use rowmill_core::record::Collation;
use xxhash_rust::xxh3::xxh3_128;

use super::collation::fetch_collation;
use super::session::Session;
use crate::store;

/// It is not inside the cache of compiled plugins, because Wasmtime deletes unknown files there.
const DIRECTORY_NAME: &str = "rowmill-collations";

/// Holds one collation of one server version.
struct CacheFile {
    path: PathBuf,
    /// The modification time of the running binary. Another build may encode a collation differently.
    build_time: SystemTime,
}

impl CacheFile {
    fn locate(server_version: &str, collation_name: &str) -> Option<Self> {
        let hash = xxh3_128(format!("{server_version}\0{collation_name}").as_bytes());
        Some(Self {
            path: dirs::cache_dir()?.join(DIRECTORY_NAME).join(format!("{hash:032x}")),
            build_time: std::env::current_exe().ok()?.metadata().ok()?.modified().ok()?,
        })
    }

    /// Returns `None` if the file is missing, corrupt, or from another build.
    fn load(&self) -> Option<Collation> {
        let bytes = std::fs::read(&self.path).ok()?;
        let (build_time, checksum, encoded): (SystemTime, u128, &[u8]) = postcard::from_bytes(&bytes).ok()?;
        if build_time != self.build_time || checksum != xxh3_128(encoded) {
            return None;
        }
        postcard::from_bytes(encoded).ok()
    }

    fn save(&self, collation: &Collation) -> Result<()> {
        let encoded = postcard::to_stdvec(collation)?;
        let content = (self.build_time, xxh3_128(&encoded), serde_bytes::Bytes::new(&encoded));
        store::create_directory(self.path.parent().context("the cache file has no directory")?)?;
        Ok(store::write_atomically(&self.path, &postcard::to_stdvec(&content)?)?)
    }
}

/// Returns the collation `name` from the cache, or else from the server. An unusable cache only costs time.
pub async fn read_collation(session: &mut Session, charset: &str, name: &str) -> Result<Collation> {
    // Two servers of one version can define a collation differently if it is not compiled in.
    let version_query = format!(
        "SELECT CONCAT_WS(' ', @@version, @@version_comment) FROM DUAL WHERE NOT EXISTS (SELECT 1 FROM \
         information_schema.COLLATIONS WHERE HEX(COLLATION_NAME) = '{}' AND IS_COMPILED <> 'Yes')",
        hex::encode_upper(name)
    );
    let versions: Vec<String> = session.query(&version_query).await?;
    let Some(file) = versions.first().and_then(|version| CacheFile::locate(version, name)) else {
        return fetch_collation(session, charset, name).await;
    };
    let (file, cached) = tokio::task::spawn_blocking(move || {
        let cached = file.load();
        (file, cached)
    })
    .await?;
    if let Some(collation) = cached {
        return Ok(collation);
    }
    let collation = fetch_collation(session, charset, name).await?;
    let save_collation = move || {
        if let Err(error) = file.save(&collation) {
            tracing::debug!(%error, collation = collation.name, "the collation is not cached");
        }
        collation
    };
    Ok(tokio::task::spawn_blocking(save_collation).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_corrupt_file_or_one_of_another_build_is_ignored() {
        let directory = tempfile::tempdir().unwrap();
        let file =
            CacheFile { path: directory.path().join("cache/file"), build_time: SystemTime::UNIX_EPOCH };
        assert!(file.load().is_none());
        file.save(&Collation::new_binary("utf8mb4_bin", true)).unwrap();
        assert_eq!(file.load().unwrap().name, "utf8mb4_bin");

        let other_build = CacheFile { path: file.path.clone(), build_time: SystemTime::now() };
        assert!(other_build.load().is_none());

        let mut bytes = std::fs::read(&file.path).unwrap();
        let name_offset = memchr::memmem::find(&bytes, b"utf8mb4").unwrap();
        bytes[name_offset] = b'x';
        std::fs::write(&file.path, bytes).unwrap();
        assert!(file.load().is_none());
    }
}
