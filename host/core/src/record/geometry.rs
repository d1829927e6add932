//! Converts MySQL's stored geometries to GeoJSON.

use serde_json::{Value as Json, json};

const MAX_DEPTH: u32 = 32;
const SRID_SIZE: usize = 4;
/// The geometry type names, in the order of their WKB type codes, which start at 1.
const TYPE_NAMES: [&str; 7] =
    ["Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection"];

/// Appends `stored` as GeoJSON. MySQL stores longitude first in every spatial reference system, as GeoJSON does. The
/// empty value that a NOT NULL column gets when it is added to a table is written as null.
pub(super) fn write_geojson(stored: &[u8], out: &mut Vec<u8>) {
    let geometry = stored.get(SRID_SIZE..).and_then(|remaining| WkbReader { remaining }.read_geometry(0));
    serde_json::to_writer(out, &geometry).expect("writing to a Vec cannot fail");
}

#[derive(Clone, Copy, PartialEq)]
enum ByteOrder {
    BigEndian,
    LittleEndian,
}

/// Parses well-known binary (WKB). Each method returns `None` for invalid input.
struct WkbReader<'a> {
    remaining: &'a [u8],
}

impl WkbReader<'_> {
    /// Reads the next `N` bytes, and returns them in little-endian order.
    fn read_bytes<const N: usize>(&mut self, byte_order: ByteOrder) -> Option<[u8; N]> {
        let (first, rest) = self.remaining.split_first_chunk::<N>()?;
        self.remaining = rest;
        let mut bytes = *first;
        if byte_order == ByteOrder::BigEndian {
            bytes.reverse();
        }
        Some(bytes)
    }

    fn read_byte_order(&mut self) -> Option<ByteOrder> {
        match self.read_bytes(ByteOrder::LittleEndian)? {
            [1] => Some(ByteOrder::LittleEndian),
            _ => Some(ByteOrder::BigEndian),
        }
    }

    fn read_list(
        &mut self,
        byte_order: ByteOrder,
        mut read_item: impl FnMut(&mut Self) -> Option<Json>,
    ) -> Option<Json> {
        let item_count = u32::from_le_bytes(self.read_bytes(byte_order)?);
        (0..item_count).map(|_| read_item(self)).collect()
    }

    /// Reads points that are nested in `list_depth` levels of lists.
    fn read_coordinates(&mut self, byte_order: ByteOrder, list_depth: usize) -> Option<Json> {
        if list_depth > 0 {
            return self.read_list(byte_order, |reader| reader.read_coordinates(byte_order, list_depth - 1));
        }
        let x = f64::from_le_bytes(self.read_bytes(byte_order)?);
        let y = f64::from_le_bytes(self.read_bytes(byte_order)?);
        Some(json!([x, y]))
    }

    fn read_geometry(&mut self, depth: u32) -> Option<Json> {
        if depth >= MAX_DEPTH {
            return None;
        }
        let byte_order = self.read_byte_order()?;
        let type_code = u32::from_le_bytes(self.read_bytes(byte_order)?) as usize;
        let type_name = *TYPE_NAMES.get(type_code.checked_sub(1)?)?;
        let (member_name, content) = match type_name {
            "Point" => ("coordinates", self.read_coordinates(byte_order, 0)?),
            "LineString" => ("coordinates", self.read_coordinates(byte_order, 1)?),
            "Polygon" => ("coordinates", self.read_coordinates(byte_order, 2)?),
            "GeometryCollection" => {
                ("geometries", self.read_list(byte_order, |reader| reader.read_geometry(depth + 1))?)
            }
            _ => {
                let read_part =
                    |reader: &mut Self| Some(reader.read_geometry(depth + 1)?.get_mut("coordinates")?.take());
                ("coordinates", self.read_list(byte_order, read_part)?)
            }
        };
        Some(json!({ "type": type_name, member_name: content }))
    }
}
