//! Equality and ordering of text under a collation, from the weights that the server reports.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The characters that have weights of their own: three planes, and the tags and variation selectors.
pub const WEIGHTED_RANGES: [std::ops::Range<u32>; 2] = [0..0x3_0000, 0xE_0000..0xE_1000];

/// Separates the levels of a sort key.
const LEVEL_SEPARATOR: [u8; 2] = [0, 0];

#[derive(Default, Serialize, Deserialize)]
pub struct Collation {
    pub name: String,
    /// Whether the server's sort keys differ from the keys that `weights` produces.
    pub is_unsupported: bool,
    /// Whether the collation is PAD SPACE, in which comparisons ignore trailing spaces.
    is_pad_space: bool,
    /// The number of levels after the primary level: one for accents and one for case.
    extra_level_count: usize,
    /// The end offset in `weights` of each character's weight. If empty, a character's weight is its UTF-8
    /// encoding.
    weight_end_offsets: Vec<u32>,
    #[serde(with = "serde_bytes")]
    weights: Vec<u8>,
    /// The weight of the characters outside `WEIGHTED_RANGES`, if they are all equal.
    default_weight: Option<Vec<u8>>,
    /// Sequences such as the Czech `ch` that have weights of their own, by first character, longest first.
    contractions: BTreeMap<char, Vec<(String, Vec<u8>)>>,
    /// Each character's bytes, if the character set is not one of Unicode's.
    pub encodings: BTreeMap<char, Vec<u8>>,
}

impl Collation {
    /// A binary collation, in which no two characters are equal.
    pub fn new_binary(name: &str, is_pad_space: bool) -> Self {
        Self { name: name.to_owned(), is_pad_space, ..Self::default() }
    }

    /// Builds a collation from `base` and the character weights. `get_weight` is called for each code point of
    /// `WEIGHTED_RANGES`, and returns `None` for a character that the character set lacks. With `has_levels`, each
    /// weight has levels that are separated by `LEVEL_SEPARATOR`.
    pub fn from_weights<'a>(
        base: Self,
        has_levels: bool,
        default_weight: Option<Vec<u8>>,
        get_weight: impl Fn(u32) -> Option<&'a [u8]>,
    ) -> Self {
        let mut collation = Self { default_weight, ..base };
        for code_point in WEIGHTED_RANGES.into_iter().flatten() {
            collation
                .weights
                .extend_from_slice(get_weight(code_point).unwrap_or(&make_unique_weight(code_point)));
            collation.weight_end_offsets.push(super::value::to_u32(collation.weights.len()));
        }
        if has_levels {
            collation.extra_level_count =
                split_levels(get_weight('a'.into()).unwrap_or_default()).count() - 1;
        }
        collation
    }

    pub fn add_contraction(&mut self, sequence: &str, weights: &[u8]) {
        let Some(first) = sequence.chars().next() else { return };
        let sequences = self.contractions.entry(first).or_default();
        sequences.push((sequence.to_owned(), weights.to_vec()));
        sequences.sort_by_key(|(sequence, _)| std::cmp::Reverse(sequence.len()));
    }

    pub fn get_charset(&self) -> &str {
        self.name.split('_').next().unwrap_or_default()
    }

    /// Appends `text` in the character set's encoding, for a comparison with a binary string.
    pub fn write_encoded(&self, text: &str, out: &mut Vec<u8>) {
        match self.get_charset() {
            "ucs2" | "utf16" => out.extend(text.encode_utf16().flat_map(u16::to_be_bytes)),
            "utf16le" => out.extend(text.encode_utf16().flat_map(u16::to_le_bytes)),
            "utf32" => out.extend(text.chars().flat_map(|character| u32::from(character).to_be_bytes())),
            _ => {
                for character in text.chars() {
                    match self.encodings.get(&character) {
                        Some(bytes) => out.extend_from_slice(bytes),
                        None => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                    }
                }
            }
        }
    }

    #[inline]
    fn write_level(&self, weights: &[u8], level: usize, out: &mut Vec<u8>) {
        match self.extra_level_count {
            0 => out.extend_from_slice(weights),
            _ => out.extend_from_slice(split_levels(weights).nth(level).unwrap_or_default()),
        }
    }

    #[inline]
    fn write_character(&self, character: char, level: usize, out: &mut Vec<u8>) {
        let code_point = u32::from(character);
        let index = if WEIGHTED_RANGES[0].contains(&code_point) {
            code_point as usize
        } else if WEIGHTED_RANGES[1].contains(&code_point) {
            (code_point - WEIGHTED_RANGES[1].start + WEIGHTED_RANGES[0].end) as usize
        } else {
            let unique_weight = make_unique_weight(code_point);
            self.write_level(self.default_weight.as_deref().unwrap_or(&unique_weight), level, out);
            return;
        };
        let start = index.checked_sub(1).map_or(0, |previous| self.weight_end_offsets[previous]);
        self.write_level(&self.weights[start as usize..self.weight_end_offsets[index] as usize], level, out);
    }

    /// Appends the weights of `text` on one level.
    fn write_weights(&self, mut text: &str, level: usize, out: &mut Vec<u8>) {
        if self.weight_end_offsets.is_empty() {
            return out.extend_from_slice(text.as_bytes());
        }
        while let Some(character) = text.chars().next() {
            let mut candidates = self.contractions.get(&character).into_iter().flatten();
            match candidates.find(|(sequence, _)| text.starts_with(sequence)) {
                Some((sequence, weights)) => {
                    self.write_level(weights, level, out);
                    text = &text[sequence.len()..];
                }
                None => {
                    self.write_character(character, level, out);
                    text = &text[character.len_utf8()..];
                }
            }
        }
    }

    /// Computes the result of the server's `WEIGHT_STRING` function for `text`.
    pub fn get_weight_string(&self, text: &str) -> Vec<u8> {
        let mut weights = Vec::new();
        for level in 0..=self.extra_level_count {
            if level > 0 {
                weights.extend_from_slice(&LEVEL_SEPARATOR);
            }
            self.write_weights(text, level, &mut weights);
        }
        weights
    }

    /// Appends a sort key, whose byte order and equality are those of `text` under the collation.
    pub fn write_key(&self, text: &str, out: &mut Vec<u8>) {
        for level in 0..=self.extra_level_count {
            if level > 0 {
                out.extend_from_slice(&LEVEL_SEPARATOR);
            }
            let start = out.len();
            self.write_weights(text, level, out);
            if self.is_pad_space {
                self.encode_padding(level, start, out);
            }
        }
    }

    /// PAD SPACE compares as if infinitely many spaces followed, so `a\t` sorts before `a`. Rewrites
    /// `out[start..]` so that its bytes compare in that way: trailing spaces become one space and
    /// `END_MARKER`. Each other space is followed by a marker that tells whether the next non-space weight is
    /// lower or higher than that of a space.
    fn encode_padding(&self, level: usize, start: usize, out: &mut Vec<u8>) {
        const LOWER_MARKER: u8 = 0;
        const END_MARKER: u8 = 1;
        const HIGHER_MARKER: u8 = 2;

        let mut space_weight = Vec::new();
        self.write_weights(" ", level, &mut space_weight);
        if space_weight.is_empty() {
            return;
        }
        let weights = out.split_off(start);
        let mut space_count = 0;
        for weight in weights.chunks(space_weight.len()) {
            let marker = match weight.cmp(&space_weight) {
                Ordering::Equal => {
                    space_count += 1;
                    continue;
                }
                Ordering::Less => LOWER_MARKER,
                Ordering::Greater => HIGHER_MARKER,
            };
            for _ in 0..std::mem::take(&mut space_count) {
                out.extend_from_slice(&space_weight);
                out.push(marker);
            }
            out.extend_from_slice(weight);
        }
        out.extend_from_slice(&space_weight);
        out.push(END_MARKER);
    }
}

/// Builds a weight that differs from every real weight, and contains no `LEVEL_SEPARATOR`.
fn make_unique_weight(code_point: u32) -> [u8; 6] {
    let [_, high, middle, low] = code_point.to_be_bytes();
    [0xFF, high, 0xFF, middle, 0xFF, low]
}

fn split_levels(weights: &[u8]) -> impl Iterator<Item = &[u8]> {
    weights.as_chunks::<2>().0.split(|weight| *weight == LEVEL_SEPARATOR).map(<[[u8; 2]]>::as_flattened)
}
