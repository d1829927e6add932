//! Converts MySQL's binary JSON to the text that SELECT returns, without whitespace.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use rowmill_core::record::json::write_string;
use rowmill_core::record::{Value, write_text};

use super::column_format::types;
use super::{ByteReader, decimal, temporal};

/// The maximum nesting depth to decode. MySQL's own limit is 100.
const MAX_DEPTH: u32 = 128;

pub fn pack_json(stored: &[u8], omits_double_fraction: bool, output: &mut Vec<u8>) -> Result<()> {
    // Existing rows get an empty value when a NOT NULL column is added.
    let Some((&tag, value)) = stored.split_first() else {
        Value::Json("null").pack(output);
        return Ok(());
    };
    // One byte expands to at most six. Without a limit, corrupt offsets could repeat a value indefinitely.
    let mut writer = JsonWriter {
        text: Vec::with_capacity(stored.len()),
        max_length: 8 * stored.len() + 128,
        omits_double_fraction,
    };
    writer.write_value(tag, ByteReader(value), 0)?;
    match std::str::from_utf8(&writer.text) {
        Ok(text) => Value::Json(text).pack(output),
        Err(_) => bail!("a JSON value is not UTF-8"),
    }
    Ok(())
}

struct JsonWriter {
    text: Vec<u8>,
    max_length: usize,
    omits_double_fraction: bool,
}

/// Reads a length encoded as a base-128 varint, and then that many bytes.
fn read_varint_prefixed<'a>(bytes: &mut ByteReader<'a>) -> Result<&'a [u8]> {
    let mut length = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = bytes.read_byte()?;
        length |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return bytes.take(length);
        }
    }
    bail!("a length in a JSON value is longer than five bytes")
}

impl JsonWriter {
    fn write_value(&mut self, tag: u8, mut bytes: ByteReader<'_>, depth: u32) -> Result<()> {
        ensure!(
            depth < MAX_DEPTH && self.text.len() < self.max_length,
            "a JSON value exceeds the depth or size limit; its offsets may be cyclic"
        );
        let output = &mut self.text;
        match tag {
            0..=3 => {
                let is_object = tag < 2;
                let offset_width = if tag & 1 == 0 { 2 } else { 4 };
                self.write_container(is_object, offset_width, bytes, depth)?;
            }
            4 => {
                let literal = ["null", "true", "false"].get(usize::from(bytes.read_byte()?));
                output.extend(literal.context("unknown JSON literal")?.bytes());
            }
            5 => write_text(Value::Int(i16::from_le_bytes(bytes.read_array()?).into()), output),
            7 => write_text(Value::Int(i32::from_le_bytes(bytes.read_array()?).into()), output),
            9 => write_text(Value::Int(i64::from_le_bytes(bytes.read_array()?)), output),
            6 => write_text(Value::Uint(bytes.read_uint_le(2)?), output),
            8 => write_text(Value::Uint(bytes.read_uint_le(4)?), output),
            10 => write_text(Value::Uint(bytes.read_uint_le(8)?), output),
            11 => write_double(f64::from_le_bytes(bytes.read_array()?), self.omits_double_fraction, output)?,
            12 => write_string(&String::from_utf8_lossy(read_varint_prefixed(&mut bytes)?), output),
            15 => write_opaque(bytes.read_byte()?, ByteReader(read_varint_prefixed(&mut bytes)?), output)?,
            _ => bail!("unknown JSON type tag {tag}"),
        }
        Ok(())
    }

    /// Writes an object or array. It is stored as an element count, a size, key entries (objects only) and
    /// value entries. Offsets are `width` bytes wide.
    fn write_container(
        &mut self,
        is_object: bool,
        width: usize,
        container: ByteReader<'_>,
        depth: u32,
    ) -> Result<()> {
        let get_reader_at = |offset: u64| {
            let bytes =
                container.0.get(usize::try_from(offset)?..).context("an offset is outside its JSON value")?;
            anyhow::Ok(ByteReader(bytes))
        };
        let mut entries = container;
        let count = usize::try_from(entries.read_uint_le(width)?)?;
        entries.take(width)?;
        let mut keys = ByteReader(entries.take(if is_object { count * (width + 2) } else { 0 })?);

        self.text.push(if is_object { b'{' } else { b'[' });
        for index in 0..count {
            if index > 0 {
                self.text.push(b',');
            }
            if is_object {
                let mut key_reader = get_reader_at(keys.read_uint_le(width)?)?;
                let key_length = usize::try_from(keys.read_uint_le(2)?)?;
                let key = key_reader.take(key_length)?;
                write_string(&String::from_utf8_lossy(key), &mut self.text);
                self.text.push(b':');
            }
            let tag = entries.read_byte()?;
            let mut entry = ByteReader(entries.take(width)?);
            let is_inline = matches!((tag, width), (4..=6, _) | (7 | 8, 4));
            let value = if is_inline { entry } else { get_reader_at(entry.read_uint_le(width)?)? };
            self.write_value(tag, value, depth + 1)?;
        }
        self.text.push(if is_object { b'}' } else { b']' });
        Ok(())
    }
}

/// Writes the shortest representation, with an exponent where MySQL uses one.
fn write_double(number: f64, omits_fraction: bool, output: &mut Vec<u8>) -> Result<()> {
    ensure!(number.is_finite(), "a number inside JSON is not finite");
    let magnitude = number.abs();
    let is_in_fixed_range = magnitude == 0.0 || (1e-15..1e15).contains(&magnitude);
    let is_integer = number.fract() == 0.0;
    if is_in_fixed_range && is_integer && !omits_fraction {
        write!(output, "{number}.0")?;
    } else if is_in_fixed_range || (!is_integer && magnitude > 1.0) {
        write!(output, "{number}")?;
    } else {
        write!(output, "{number:e}")?;
    }
    Ok(())
}

/// Writes an opaque value, which has a MySQL column type instead of a JSON type.
fn write_opaque(column_type: u8, mut bytes: ByteReader<'_>, output: &mut Vec<u8>) -> Result<()> {
    if column_type == types::DECIMAL {
        let [precision, scale] = bytes.read_array()?;
        let mut digits = String::new();
        decimal::decode(&mut bytes, precision, scale, &mut digits)?;
        output.extend(digits.bytes());
        return Ok(());
    }
    output.push(b'"');
    if let types::DATE | types::OLD_TIME | types::OLD_DATETIME | types::OLD_TIMESTAMP = column_type {
        let packed = i64::from_le_bytes(bytes.read_array()?);
        let integer_part = packed.unsigned_abs() >> 24;
        let micros = u32::try_from(packed.unsigned_abs() & 0xFF_FFFF)?;
        match column_type {
            types::DATE => temporal::unpack_datetime(integer_part, 0, 0)?.write_date(output),
            types::OLD_TIME => temporal::unpack_time(packed < 0, integer_part, micros, 6)?.write(output),
            _ => temporal::unpack_datetime(integer_part, micros, 6)?.write(b' ', output),
        }
    } else {
        write!(output, "base64:type{column_type}:")?;
        // MySQL wraps base64 at 76 characters, which is 57 bytes.
        for (index, line) in bytes.0.chunks(57).enumerate() {
            if index > 0 {
                output.extend_from_slice(br"\n");
            }
            write_text(Value::Bytes(line), output);
        }
    }
    output.push(b'"');
    Ok(())
}
