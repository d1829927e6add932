//! Text in MySQL's character sets.

use std::sync::Arc;

use foldhash::HashMap;

#[derive(Clone)]
pub enum Charset {
    Utf8,
    Utf16 { is_big_endian: bool },
    Utf32,
    Legacy(Arc<CodePage>),
}

/// A character set's mapping to Unicode, fetched from the server. Encoding libraries follow the WHATWG
/// tables, which differ from MySQL's and omit some character sets.
pub struct CodePage {
    single_byte: [Option<char>; 256],
    /// Keyed by the bytes as a big-endian integer. The first byte is never zero.
    multi_byte: HashMap<u32, char>,
    /// GB 18030 maps the supplementary planes by a formula instead of a table.
    is_gb18030: bool,
}

impl CodePage {
    pub fn new(name: &str, mappings: impl Iterator<Item = (Vec<u8>, char)>) -> Self {
        let mut code_page =
            Self { single_byte: [None; 256], multi_byte: HashMap::default(), is_gb18030: name == "gb18030" };
        for (bytes, character) in mappings {
            match bytes[..] {
                [byte] => code_page.single_byte[usize::from(byte)] = Some(character),
                _ => {
                    code_page.multi_byte.insert(to_big_endian_code(&bytes), character);
                }
            }
        }
        code_page
    }

    /// Returns the first character and its length in bytes.
    fn decode_character(&self, bytes: &[u8]) -> Option<(char, usize)> {
        if let Some(character) = self.single_byte[usize::from(*bytes.first()?)] {
            return Some((character, 1));
        }
        let mapped = (2..=4)
            .find_map(|width| Some((*self.multi_byte.get(&to_big_endian_code(bytes.get(..width)?))?, width)));
        mapped.or_else(|| match *bytes {
            [a @ 0x90..=0xE3, b @ 0x30..=0x39, c @ 0x81..=0xFE, d @ 0x30..=0x39, ..] if self.is_gb18030 => {
                let [a, b, c, d] = [a - 0x90, b - 0x30, c - 0x81, d - 0x30].map(u32::from);
                Some((char::from_u32(0x10000 + ((a * 10 + b) * 126 + c) * 10 + d)?, 4))
            }
            _ => None,
        })
    }
}

fn to_big_endian_code(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u32::from(byte))
}

impl Charset {
    /// Returns the character set `name`, or `None` if it needs a `CodePage`.
    pub fn from_unicode_name(name: &str) -> Option<Self> {
        match name {
            "utf8" | "utf8mb3" | "utf8mb4" => Some(Self::Utf8),
            "ucs2" | "utf16" => Some(Self::Utf16 { is_big_endian: true }),
            "utf16le" => Some(Self::Utf16 { is_big_endian: false }),
            "utf32" => Some(Self::Utf32),
            _ => None,
        }
    }

    /// Decodes `bytes`, or returns `None` if they are invalid. Text that must be converted is written to `buffer`.
    #[inline]
    pub fn decode<'a>(&self, mut bytes: &'a [u8], buffer: &'a mut String) -> Option<&'a str> {
        buffer.clear();
        match self {
            Self::Utf8 => return std::str::from_utf8(bytes).ok(),
            Self::Utf16 { is_big_endian } => {
                let (units, []) = bytes.as_chunks() else { return None };
                let decode_unit = if *is_big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
                for character in char::decode_utf16(units.iter().copied().map(decode_unit)) {
                    buffer.push(character.ok()?);
                }
            }
            Self::Utf32 => {
                let (units, []) = bytes.as_chunks() else { return None };
                for &unit in units {
                    buffer.push(char::from_u32(u32::from_be_bytes(unit))?);
                }
            }
            Self::Legacy(code_page) => {
                while !bytes.is_empty() {
                    let (character, width) = code_page.decode_character(bytes)?;
                    buffer.push(character);
                    bytes = &bytes[width..];
                }
            }
        }
        Some(buffer)
    }
}
