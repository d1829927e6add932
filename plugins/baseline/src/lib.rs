//! Stores the first reading of each key, and emits it with the increase up to the latest reading.

use std::collections::BTreeMap;

use bigdecimal::{BigDecimal, ToPrimitive};
use rowmill_sdk::{Cause, Context, Field, Record, Result, Transform, Value, Verdict, ensure, state};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Baseline {
    by: Vec<Field>,
    values: Vec<Field>,
    /// The columns that order readings. Defaults to the table's key, or to arrival order if it has none.
    order_by: Option<Vec<Field>>,
    #[serde(default = "get_default_suffix")]
    suffix: String,
    /// Maps a name in `values` to its field name in another job's Redis hashes, where the two differ.
    #[serde(default)]
    adopt: BTreeMap<String, String>,
}

fn get_default_suffix() -> String {
    "_increase".to_owned()
}

/// The earliest and latest readings of a key. During a snapshot, readings can arrive out of order.
#[derive(Serialize, Deserialize)]
struct ReadingRange {
    first: Reading,
    last: Reading,
}

#[derive(Clone, Serialize, Deserialize)]
struct Reading {
    order: Vec<String>,
    /// The values by field name, so that a reload may add fields to the `values` setting.
    values: BTreeMap<String, String>,
}

impl Reading {
    fn is_before(&self, other: &Self) -> bool {
        let get_sort_key = |reading: &Self| -> Vec<Result<BigDecimal, String>> {
            reading.order.iter().map(|part| part.parse().map_err(|_| part.clone())).collect()
        };
        get_sort_key(self) < get_sort_key(other)
    }

    fn parse_value(&self, name: &str) -> Result<BigDecimal> {
        let text = self.values.get(name).map_or("0", String::as_str);
        let number: BigDecimal = text.parse().ok().with_context(|| format!("`{name}` is not a number"))?;
        ensure!(number.fractional_digit_count().abs() <= 400, "`{name}` is out of range");
        Ok(number)
    }
}

fn to_value(number: &BigDecimal) -> Value {
    let integer = number.to_i64().filter(|_| number.fractional_digit_count() <= 0);
    integer.map_or_else(|| Value::Decimal(number.to_plain_string()), Value::Signed)
}

impl Baseline {
    /// Loads the state of `key`: this plugin's range as text, or another job's hash of the first reading as JSON.
    fn load_range(&self, key: &str) -> Result<Option<ReadingRange>> {
        let hash: BTreeMap<String, String> = match state::get::<Value>(key)? {
            Some(Value::Text(range)) => return Ok(Some(serde_json::from_str(&range)?)),
            Some(Value::Json(hash)) => serde_json::from_str(&hash)?,
            _ => return Ok(None),
        };
        let mut values = BTreeMap::new();
        for field in &self.values {
            let name = field.name();
            let hash_field = self.adopt.get(&name).unwrap_or(&name);
            if let Some(value) = hash.get(hash_field) {
                values.insert(name, value.clone());
            }
        }
        ensure!(
            !values.is_empty(),
            "the hash to adopt has none of `values`; in `adopt`, map them to some of: {}",
            hash.into_keys().collect::<Vec<String>>().join(", ")
        );
        // An empty `order` sorts before every other reading.
        let first = Reading { order: Vec::new(), values };
        Ok(Some(ReadingRange { last: first.clone(), first }))
    }
}

impl Transform for Baseline {
    fn prepare(&mut self) -> Result<()> {
        ensure!(
            !self.by.is_empty() && !self.values.is_empty(),
            "`by` and `values` each require at least one column"
        );
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        // Updates and deletes are ignored, so that old readings can be purged from the source.
        if matches!(record.cause(), Cause::Update | Cause::Delete) {
            return Ok(Verdict::Ignore);
        }
        let order_by = self.order_by.clone().unwrap_or_else(|| record.source_key());
        record.require(&order_by)?;
        if record.has_fixed_columns() {
            record.require(&self.values)?;
        }
        let reading = Reading {
            order: order_by.iter().map(|field| record.text(field).unwrap_or_default()).collect(),
            values: self
                .values
                .iter()
                .filter_map(|field| Some((field.name(), record.text(field)?)))
                .collect(),
        };
        record.key_by(&self.by)?;
        let key = record.key().context("the column in `by` is null")?;
        let range = match self.load_range(&key)? {
            None => ReadingRange { first: reading.clone(), last: reading },
            Some(ReadingRange { first, last }) if reading.is_before(&first) => {
                ReadingRange { first: reading, last }
            }
            Some(range) if reading.is_before(&range.last) => range,
            Some(ReadingRange { first, .. }) => ReadingRange { first, last: reading },
        };
        state::set(&key, serde_json::to_string(&range)?);

        record.retain(&self.by);
        for field in &self.values {
            let name = field.name();
            let first = range.first.parse_value(&name)?;
            let last = range.last.parse_value(&name)?;
            record.set(field, to_value(&first));
            record.set(name + &self.suffix, to_value(&(last - first)));
        }
        Ok(Verdict::Keep)
    }
}

rowmill_sdk::export!(Baseline);
