//! Bounds-checked reading from a byte slice.

use anyhow::{Context, Result, bail, ensure};

const TRUNCATED_MESSAGE: &str = "the event is truncated";
/// MySQL's maximum packet size.
const MAX_INFLATED_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct ByteReader<'a>(pub &'a [u8]);

impl<'a> ByteReader<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).context(TRUNCATED_MESSAGE)
    }

    #[inline]
    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().context(TRUNCATED_MESSAGE)?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub fn read_byte(&mut self) -> Result<u8> {
        self.read_array().map(|[byte]| byte)
    }

    /// Reads a little-endian unsigned integer of `width` bytes, at most eight.
    #[inline]
    pub fn read_uint_le(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    #[inline]
    pub fn read_uint_be(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Reads a little-endian length of `width` bytes, and then that many bytes.
    #[inline]
    pub fn read_length_prefixed(&mut self, width: usize) -> Result<&'a [u8]> {
        let length = self.read_uint_le(width)?;
        self.take(usize::try_from(length)?)
    }

    pub fn read_length_encoded_integer(&mut self) -> Result<usize> {
        Ok(usize::try_from(match self.read_byte()? {
            value @ ..=250 => value.into(),
            252 => self.read_uint_le(2)?,
            253 => self.read_uint_le(3)?,
            254 => self.read_uint_le(8)?,
            other => bail!("invalid first byte {other} in a length-encoded integer"),
        })?)
    }
}

/// Decompresses the compressed part of a MariaDB event.
pub fn inflate(compressed: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = ByteReader(compressed);
    let width = bytes.read_byte()? & 7;
    let length = bytes.read_uint_be(width.into())?;
    ensure!(
        length <= MAX_INFLATED_BYTES,
        "a compressed event declares a size of {length} bytes; the limit is 1 GiB"
    );
    let inflated = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(bytes.0, usize::try_from(length)?);
    inflated.ok().context("cannot decompress a compressed event")
}
