//! The `where` setting of `filter` and `join`.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use rowmill_sdk::{Error, Field, Record, Result, Value, bail, ensure};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::{ValueList, to_constant};

/// Maps each field to a value, a list of values, or a map of `operator: operand`.
#[derive(Deserialize, Default)]
pub struct Conditions(BTreeMap<Field, Condition>);

impl Conditions {
    pub fn get_fields(&self) -> impl Iterator<Item = Field> {
        self.0.keys().copied()
    }

    /// Whether `record` meets all conditions. Does not short-circuit, so a misspelled field is always reported.
    pub fn evaluate(&self, record: &Record) -> Result<bool> {
        let mut is_match = true;
        for (&field, Condition(predicates)) in &self.0 {
            for predicate in predicates {
                is_match &= predicate.evaluate(record, field)?;
            }
        }
        Ok(is_match)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Json")]
struct Condition(Vec<Predicate>);

enum Predicate {
    In(ValueList),
    NotIn(ValueList),
    Order(fn(Ordering) -> bool, Value),
}

impl TryFrom<Json> for Condition {
    type Error = Error;

    fn try_from(json: Json) -> Result<Self> {
        Ok(Self(match json {
            Json::Object(predicates) => predicates
                .into_iter()
                .map(|(operator, operand)| Predicate::parse(&operator, operand))
                .collect::<Result<_>>()?,
            Json::Array(_) => vec![Predicate::parse("in", json)?],
            _ => vec![Predicate::parse("eq", json)?],
        }))
    }
}

impl Predicate {
    fn parse(operator: &str, operand: Json) -> Result<Self> {
        let ordering_check = match operator {
            "eq" => return Ok(Self::In(vec![operand].try_into()?)),
            "ne" => return Ok(Self::NotIn(vec![operand].try_into()?)),
            "in" => return Ok(Self::In(serde_json::from_value(operand)?)),
            "not_in" => return Ok(Self::NotIn(serde_json::from_value(operand)?)),
            "lt" => Ordering::is_lt,
            "le" => Ordering::is_le,
            "gt" => Ordering::is_gt,
            "ge" => Ordering::is_ge,
            _ => bail!("unknown operator `{operator}`; expected one of: eq, ne, in, not_in, lt, le, gt, ge"),
        };
        ensure!(!operand.is_null(), "`{operator}` needs a value");
        Ok(Self::Order(ordering_check, to_constant(&operand)?))
    }

    fn evaluate(&self, record: &Record, field: Field) -> Result<bool> {
        Ok(match self {
            Self::In(values) => values.contains(record, field)? == Some(true),
            Self::NotIn(values) => values.contains(record, field)? == Some(false),
            Self::Order(ordering_check, constant) => {
                record.compare(field, constant)?.is_some_and(ordering_check)
            }
        })
    }
}
