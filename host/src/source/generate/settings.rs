//! The `generate` source's settings.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use rowmill_core::error::suggest_alternatives;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::config::{Diagnostics, Section, SettingsStruct, Spanned};
use crate::source::{SourceConnector, SourceType};

pub const SOURCE_TYPE: SourceType = SourceType {
    names: &["generate"],
    settings: &[SettingsStruct::of::<RawSettings>()],
    validate: validate_settings,
};

#[derive(Deserialize, JsonSchema)]
struct RawSettings {
    /// serial, int 1..9, decimal 0..9.99, text 12, uuid, bool or datetime, each optionally followed by
    /// `or null`; or a list of values.
    #[schemars(with = "serde_json::Map<String, Json>", extend("additionalProperties" = { "type": ["string", "array"] }))]
    columns: Option<IndexMap<String, Spanned<Json>>>,
    /// Total number of rows to generate.
    count: Option<u64>,
    /// Rows per second.
    rate: Option<NonZeroU32>,
    /// Random seed. The same seed generates the same rows.
    seed: Option<u64>,
}

#[derive(Clone)]
pub struct GenerateSource {
    pub columns: Vec<(String, ColumnGenerator)>,
    /// The total row count. `None` is unlimited.
    pub count: Option<u64>,
    /// Rows per second. `None` is unthrottled.
    pub rate: Option<NonZeroU32>,
    pub seed: u64,
}

#[derive(Clone)]
pub enum ColumnGenerator {
    Serial,
    /// A number in `range`, divided by 10 to the power of `scale`.
    Number {
        range: RangeInclusive<i64>,
        scale: usize,
    },
    Text {
        length: usize,
    },
    Uuid,
    Bool,
    DateTime,
    /// One of these JSON-encoded values.
    OneOf(Vec<String>),
    OrNull(Box<Self>),
}

impl ColumnGenerator {
    fn parse(setting: &Json) -> Result<Self> {
        const COLUMN_TYPES: [&str; 7] = ["serial", "int", "decimal", "text", "uuid", "bool", "datetime"];
        let text = match setting {
            Json::Array(values) if !values.is_empty() => {
                return Ok(Self::OneOf(values.iter().map(Json::to_string).collect()));
            }
            Json::String(text) => text.to_lowercase(),
            _ => bail!("a column is a type, such as `int 1..100`, or a list of its values"),
        };
        if let Some(rest) = text.strip_suffix(" or null") {
            return Ok(Self::OrNull(Box::new(Self::parse(&rest.into())?)));
        }
        let (kind, size) =
            text.split_once(' ').map_or((text.as_str(), None), |(kind, size)| (kind, Some(size.trim())));
        Ok(match (kind, size) {
            ("serial", None) => Self::Serial,
            ("uuid", None) => Self::Uuid,
            ("bool", None) => Self::Bool,
            ("datetime", None) => Self::DateTime,
            ("int", range) => Self::parse_number_range(range.unwrap_or("0..1000000"))?,
            ("decimal", range) => Self::parse_number_range(range.unwrap_or("0..1000.00"))?,
            ("text", length) => {
                let length = length.unwrap_or("12").parse().ok().filter(|length| *length <= 1 << 20);
                Self::Text {
                    length: length.context("`text` takes a length of up to 1048576, as in `text 20`")?,
                }
            }
            _ => bail!("there is no column type `{text}`{}", suggest_alternatives(kind, COLUMN_TYPES)),
        })
    }

    fn parse_number_range(range: &str) -> Result<Self> {
        const FORMAT_ERROR: &str = "a range is written like `1..100` or `0..99.99`, with at most 18 digits";
        let (low, high) = range.split_once("..").context(FORMAT_ERROR)?;
        let [low, high] = [low, high].map(|bound| bound.trim().split_once('.').unwrap_or((bound.trim(), "")));
        let scale = low.1.len().max(high.1.len());
        ensure!(scale <= 18, FORMAT_ERROR);
        let parse_unscaled = |(integer, fraction): (&str, &str)| {
            format!("{integer}{fraction:0<scale$}").parse().context(FORMAT_ERROR)
        };
        let range = parse_unscaled(low)?..=parse_unscaled(high)?;
        ensure!(!range.is_empty(), "the range ends before it starts");
        Ok(Self::Number { range, scale })
    }
}

fn validate_settings(
    section: &Section<'_>,
    diagnostics: &mut Diagnostics,
) -> Option<Arc<dyn SourceConnector>> {
    let settings: RawSettings = section.read(diagnostics)?;
    let raw_columns = diagnostics.require_setting(section.kind, "columns", &settings.columns)?;
    let columns = raw_columns.iter().filter_map(|(name, column)| {
        Some((name.clone(), diagnostics.ok_or_report(column, ColumnGenerator::parse(&column.value))?))
    });
    // Without `rate` and `count`, an unthrottled generator would quickly fill the disk.
    let rate = settings.rate.or(NonZeroU32::new(10).filter(|_| settings.count.is_none()));
    Some(Arc::new(GenerateSource {
        columns: columns.collect(),
        count: settings.count,
        rate,
        seed: settings.seed.unwrap_or(0),
    }))
}
