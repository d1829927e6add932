//! Classifies the errors of fjall and of the file system.

use std::io::ErrorKind;

use anyhow::Error;
use rowmill_core::error::StorageError;

/// Adds the matching `StorageError` as context. Only the error for corrupt data recommends a restore.
pub fn classify_error(error: impl Into<Error>) -> Error {
    let error = error.into();
    let io_error_kind =
        error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
    let class = match io_error_kind {
        Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => StorageError::PermissionDenied,
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge) => {
            StorageError::DiskFull
        }
        Some(ErrorKind::UnexpectedEof | ErrorKind::InvalidData | ErrorKind::NotFound) => {
            StorageError::Corrupt
        }
        Some(_) => StorageError::Io,
        None => error.downcast_ref().map_or(StorageError::Io, classify_fjall_error),
    };
    error.context(class)
}

/// Classifies an error of fjall that no I/O error has caused.
fn classify_fjall_error(error: &fjall::Error) -> StorageError {
    match error {
        // fjall reports a failed write only in this way.
        fjall::Error::Poisoned => StorageError::DiskFull,
        fjall::Error::Storage(_)
        | fjall::Error::JournalRecovery(_)
        | fjall::Error::InvalidVersion(_)
        | fjall::Error::Decompress(_)
        | fjall::Error::InvalidTrailer
        | fjall::Error::InvalidTag(_)
        | fjall::Error::Unrecoverable => StorageError::Corrupt,
        _ => StorageError::Io,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_damaged_data_advises_a_restore() {
        const TOO_MANY_OPEN_FILES: i32 = 24;
        let cases = [
            (std::io::Error::from_raw_os_error(TOO_MANY_OPEN_FILES), StorageError::Io),
            (ErrorKind::OutOfMemory.into(), StorageError::Io),
            (ErrorKind::StorageFull.into(), StorageError::DiskFull),
            (ErrorKind::PermissionDenied.into(), StorageError::PermissionDenied),
            (ErrorKind::UnexpectedEof.into(), StorageError::Corrupt),
        ];
        for (cause, expected) in cases {
            assert_eq!(classify_error(fjall::Error::Io(cause)).to_string(), expected.to_string());
        }
    }

    #[test]
    fn an_unclassified_error_does_not_advise_a_restore() {
        let cases: [(Error, StorageError); 5] = [
            (anyhow::anyhow!("an unknown error"), StorageError::Io),
            (fjall::Error::KeyspaceDeleted.into(), StorageError::Io),
            (fjall::Error::Locked.into(), StorageError::Io),
            (fjall::Error::Poisoned.into(), StorageError::DiskFull),
            (fjall::Error::InvalidTrailer.into(), StorageError::Corrupt),
        ];
        for (cause, expected) in cases {
            assert_eq!(classify_error(cause).to_string(), expected.to_string());
        }
    }
}
