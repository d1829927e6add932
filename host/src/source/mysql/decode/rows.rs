//! Table maps and row events.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use rowmill_core::record::{Cause, ImageBuffer, TableName, Value, unpack_values};
use rowmill_core::source::{MissingColumns, RowChanges};

use super::column_format::ColumnFormat;
use super::{ByteReader, Codec, inflate};

/// Maps a table id to a table name and the storage formats of its columns.
pub struct TableMap<'a> {
    pub table_id: u64,
    database: &'a [u8],
    name: &'a [u8],
    columns: ByteReader<'a>,
}

impl<'a> TableMap<'a> {
    pub fn parse(data: &'a [u8]) -> Result<Self> {
        let mut bytes = ByteReader(data);
        let table_id = bytes.read_uint_le(6)?;
        let _flags = bytes.take(2)?;
        let database = bytes.read_length_prefixed(1)?;
        let _terminator = bytes.read_byte()?;
        let name = bytes.read_length_prefixed(1)?;
        let _terminator = bytes.read_byte()?;
        Ok(Self { table_id, database, name, columns: bytes })
    }

    pub fn get_table_name(&self) -> TableName {
        TableName::new(String::from_utf8_lossy(self.database), String::from_utf8_lossy(self.name))
    }

    pub fn parse_layout(&self) -> Result<RowLayout> {
        let mut bytes = self.columns;
        let column_count = bytes.read_length_encoded_integer()?;
        let types = bytes.take(column_count)?;
        let metadata_length = bytes.read_length_encoded_integer()?;
        let mut metadata = ByteReader(bytes.take(metadata_length)?);
        types
            .iter()
            .map(|&column_type| ColumnFormat::new(column_type, &mut metadata))
            .collect::<Result<_>>()
            .map(RowLayout)
    }
}

pub struct RowLayout(Vec<ColumnFormat>);

impl RowLayout {
    /// Whether `codecs` can decode rows of this layout. The layout may have extra trailing columns.
    pub fn is_compatible_with(&self, codecs: &[Codec]) -> bool {
        self.0.len() >= codecs.len()
            && self.0.iter().zip(codecs).all(|(format, codec)| format.is_compatible_with(codec.column.kind))
    }

    pub fn get_column_count(&self) -> usize {
        self.0.len()
    }
}

/// The properties of a row event type.
#[derive(Clone, Copy)]
pub struct RowsEvent {
    cause: Cause,
    has_extra_data: bool,
    is_compressed: bool,
    /// Whether after images may contain JSON diffs instead of whole JSON values.
    has_partial_json: bool,
}

/// The columns that are present in an image.
struct PresentColumns<'a> {
    bitmap: &'a [u8],
    count: usize,
}

#[inline]
fn is_bit_set(bitmap: &[u8], index: usize) -> bool {
    bitmap[index / 8] >> (index % 8) & 1 == 1
}

impl<'a> PresentColumns<'a> {
    fn parse(bytes: &mut ByteReader<'a>, column_count: usize) -> Result<Self> {
        let bitmap = bytes.take(column_count.div_ceil(8))?;
        Ok(Self { bitmap, count: (0..column_count).filter(|&column| is_bit_set(bitmap, column)).count() })
    }

    fn find_missing(&self, column_count: usize) -> Vec<usize> {
        (0..column_count).filter(|&column| !is_bit_set(self.bitmap, column)).collect()
    }
}

impl RowsEvent {
    pub fn from_event_type(event_type: u8) -> Option<Self> {
        let (insert_event_type, has_extra_data, is_compressed) = match event_type {
            23..=25 => (23, false, false),
            30..=32 => (30, true, false),
            39 => (38, true, false),
            166..=168 => (166, false, true),
            169..=171 => (169, true, true),
            _ => return None,
        };
        let cause =
            [Cause::Insert, Cause::Update, Cause::Delete][usize::from(event_type - insert_event_type)];
        Some(Self { cause, has_extra_data, is_compressed, has_partial_json: event_type == 39 })
    }

    pub fn parse_table_id(data: &[u8]) -> Result<u64> {
        ByteReader(data).read_uint_le(6)
    }

    /// Decodes the rows in the event `data`. `layout` must be compatible with `codecs`.
    pub fn decode(self, data: &[u8], layout: &RowLayout, codecs: &[Codec]) -> Result<RowChanges> {
        let mut bytes = ByteReader(data);
        let _table_id_and_flags = bytes.take(8)?;
        if self.has_extra_data {
            let length = usize::try_from(bytes.read_uint_le(2)?)?;
            bytes.take(length.saturating_sub(2))?;
        }
        let column_count = bytes.read_length_encoded_integer()?;
        ensure!(
            column_count == layout.get_column_count(),
            "a row event has {column_count} columns, but its table map has {}",
            layout.get_column_count()
        );
        let first_columns = PresentColumns::parse(&mut bytes, column_count)?;
        let second_columns = if self.cause == Cause::Update {
            Some(PresentColumns::parse(&mut bytes, column_count)?)
        } else {
            None
        };
        let rows = if self.is_compressed { Cow::Owned(inflate(bytes.0)?) } else { Cow::Borrowed(bytes.0) };

        let mut decoder = ImageDecoder { bytes: ByteReader(&rows), layout, codecs, buffer: String::new() };
        let mut images = ImageBuffer::with_capacity(rows.len() + rows.len() / 2 + 64);
        while !decoder.bytes.0.is_empty() {
            let remaining_bytes = decoder.bytes.0.len();
            images.push_with(|output| decoder.decode_image(&first_columns, false, output))?;
            if let Some(second_columns) = &second_columns {
                images.push_with(|output| {
                    decoder.decode_image(second_columns, self.has_partial_json, output)
                })?;
            }
            ensure!(decoder.bytes.0.len() < remaining_bytes, "a row event has rows without columns");
        }

        let first_missing = first_columns.find_missing(codecs.len());
        let (missing_before, mut missing_after) = match &second_columns {
            Some(second_columns) => (first_missing, second_columns.find_missing(codecs.len())),
            None if self.cause == Cause::Delete => (first_missing, Vec::new()),
            None => (Vec::new(), first_missing),
        };
        if self.has_partial_json {
            missing_after.extend(
                (0..codecs.len()).filter(|&column| matches!(layout.0[column], ColumnFormat::Json { .. })),
            );
        }
        // A row with no logged columns takes no bytes, so the row count is unknown. One row is assumed.
        if images.is_empty() && first_columns.count == 0 && self.cause == Cause::Insert {
            images.push_with(|output| decoder.decode_image(&first_columns, false, output))?;
        }
        if second_columns.is_some() && !missing_after.is_empty() {
            images = fill_after_images(&images, &missing_after);
        }
        let missing_columns = (!missing_before.is_empty() || !missing_after.is_empty())
            .then_some(MissingColumns { before: missing_before, after: missing_after });
        Ok(RowChanges { cause: self.cause, images, missing_columns })
    }
}

/// Copies the values of `columns` from each before image into its after image.
fn fill_after_images(pairs: &ImageBuffer, columns: &[usize]) -> ImageBuffer {
    let mut filled = ImageBuffer::default();
    let mut images = pairs.iter();
    while let (Some(before), Some(after)) = (images.next(), images.next()) {
        let mut merged = Vec::new();
        for (column, (old, new)) in unpack_values(before).zip(unpack_values(after)).enumerate() {
            let value = if columns.contains(&column) { old } else { new };
            value.pack(&mut merged);
        }
        filled.push(before);
        filled.push(&merged);
    }
    filled
}

struct ImageDecoder<'a> {
    bytes: ByteReader<'a>,
    layout: &'a RowLayout,
    codecs: &'a [Codec],
    buffer: String,
}

impl ImageDecoder<'_> {
    #[inline]
    fn decode_image(
        &mut self,
        present: &PresentColumns<'_>,
        has_partial_json: bool,
        output: &mut Vec<u8>,
    ) -> Result<()> {
        let is_json = |format: &ColumnFormat| matches!(format, ColumnFormat::Json { .. });
        if has_partial_json && self.bytes.read_length_encoded_integer()? & 1 == 1 {
            let json_column_count = self.layout.0.iter().filter(|format| is_json(format)).count();
            let _partial_update_bitmap = self.bytes.take(json_column_count.div_ceil(8))?;
        }
        let null_bitmap = self.bytes.take(present.count.div_ceil(8))?;
        let mut present_index = 0;
        for (column, format) in self.layout.0.iter().enumerate() {
            let is_present = is_bit_set(present.bitmap, column);
            let has_value = is_present && !is_bit_set(null_bitmap, present_index);
            present_index += usize::from(is_present);
            match self.codecs.get(column) {
                Some(codec) if has_value && !(has_partial_json && is_json(format)) => {
                    let packed = format.pack_value(&mut self.bytes, codec, &mut self.buffer, output);
                    packed.with_context(|| format!("cannot read the column `{}`", codec.column.name))?;
                }
                codec => {
                    if has_value {
                        format.skip_value(&mut self.bytes)?;
                    }
                    if codec.is_some() {
                        Value::Null.pack(output);
                    }
                }
            }
        }
        Ok(())
    }
}
