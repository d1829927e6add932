//! UPPER and LOWER, which map one character to one character by the tables of the text's collation.

use std::ops::RangeInclusive;

use super::{Function, FunctionCall};
use crate::error::{QueryError, QueryResult};
use crate::expression::{Expression, get_charset, make_text};
use crate::value::Datum;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::new(&["UPPER", "UCASE"], 1..=1, |call| bind_case_mapping(call, CaseTable::to_upper)),
    Function::new(&["LOWER", "LCASE"], 1..=1, |call| bind_case_mapping(call, CaseTable::to_lower)),
];

/// The code points whose case pairs are newer than a collation's version of Unicode, or outside its character set.
type UnmappedRanges = &'static [RangeInclusive<u32>];

const UNMAPPED_IN_UNICODE_9: UnmappedRanges = &[
    0x1C89..=0x1CBF,
    0x2C2F..=0x2C2F,
    0xA7B8..=0xA7FF,
    0x10570..=0x105BF,
    0x10D40..=0x10D8F,
    0x16E40..=0x16EDF,
];
#[rustfmt::skip]
const UNMAPPED_IN_UNICODE_5: UnmappedRanges = &[
    0x37F..=0x37F, 0x526..=0x52F, 0x10C7..=0x1CBF, 0x2C2F..=0x2C2F, 0x2CF2..=0x2CF2, 0xA660..=0xA660, 0xA698..=0xA69B,
    0xA78D..=0xABBF, 0x104B0..=0x10_FFFF,
];
#[rustfmt::skip]
const UNMAPPED_IN_UNICODE_3: UnmappedRanges = &[
    0x220..=0x220, 0x23A..=0x24F, 0x370..=0x37F, 0x3CF..=0x3CF, 0x3D8..=0x3D8, 0x3F4..=0x3FF, 0x48A..=0x48A,
    0x4C0..=0x4C0, 0x4C5..=0x4C5, 0x4C9..=0x4C9, 0x4CD..=0x4CD, 0x4F6..=0x4F6, 0x4FA..=0x52F, 0x10A0..=0x1CBF,
    0x1E9E..=0x1E9E, 0x1EFA..=0x1EFF, 0x2132..=0x2132, 0x2183..=0x2183, 0x2C00..=0xABBF, 0x10400..=0x10_FFFF,
];
const UNMAPPED_IN_LATIN1: UnmappedRanges = &[0x100..=0x10_FFFF];

#[derive(Clone, Copy)]
struct CaseTable {
    unmapped_ranges: UnmappedRanges,
    is_turkish: bool,
}

impl CaseTable {
    fn find(collation_name: &str) -> Option<Self> {
        let unmapped_ranges = match get_charset(collation_name) {
            "latin1" | "ascii" => UNMAPPED_IN_LATIN1,
            charset if !charset.starts_with("utf") => return None,
            _ if collation_name.contains("_0900_") => UNMAPPED_IN_UNICODE_9,
            _ if collation_name.contains("_uca1400_") => &[],
            _ if collation_name.contains("_520_") => UNMAPPED_IN_UNICODE_5,
            _ => UNMAPPED_IN_UNICODE_3,
        };
        Some(Self { unmapped_ranges, is_turkish: collation_name.contains("_turkish_") })
    }

    /// Returns `mapped` if the table has the pair, and otherwise `character`.
    fn choose(self, character: char, mapped: Option<char>) -> char {
        let is_in_table = |letter: char| {
            letter.is_ascii() || !self.unmapped_ranges.iter().any(|range| range.contains(&letter.into()))
        };
        mapped.filter(|mapped| is_in_table(character) && is_in_table(*mapped)).unwrap_or(character)
    }

    fn to_upper(self, character: char) -> char {
        let add_offset = |offset: u32| char::from_u32(u32::from(character) + offset);
        let mut upper = character.to_uppercase();
        let mapped = match character {
            'i' if self.is_turkish => Some('İ'),
            'ϲ' if self.unmapped_ranges == UNMAPPED_IN_UNICODE_3 => Some('Σ'),
            // The Greek letters with a subscript iota have a one-character upper case besides their full one.
            'ᾀ'..='ᾇ' | 'ᾐ'..='ᾗ' | 'ᾠ'..='ᾧ' => add_offset(8),
            'ᾳ' | 'ῃ' | 'ῳ' => add_offset(9),
            _ if upper.len() == 1 => upper.next(),
            _ => None,
        };
        self.choose(character, mapped)
    }

    fn to_lower(self, character: char) -> char {
        if character == 'I' && self.is_turkish {
            'ı'
        } else {
            self.choose(character, character.to_lowercase().next())
        }
    }
}

fn bind_case_mapping(
    mut call: FunctionCall<'_>,
    map: fn(CaseTable, char) -> char,
) -> QueryResult<Expression> {
    let text = make_text(call.take_argument(), call.session)?;
    let sql_type = text.sql_type.with_length(text.get_text_length());
    if sql_type.is_binary() {
        return Ok(text.with_type(sql_type));
    }
    let collation_name = sql_type.get_collation_name().unwrap_or(call.session.get_collation_name());
    let Some(table) = CaseTable::find(collation_name) else {
        return Err(QueryError::new(format!(
            "{} does not support the collation {collation_name}",
            call.name
        ))
        .with_fix("write CONVERT(... USING utf8mb4) around the text"));
    };
    Ok(text.map(call.name, sql_type, move |value| {
        Ok(Datum::Text(value.to_text().chars().map(|character| map(table, character)).collect()))
    }))
}
