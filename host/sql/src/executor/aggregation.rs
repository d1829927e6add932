//! Groups rows in memory, with the results that a derived table gives.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use anyhow::Result;
use rowmill_core::derived::AccumulatorKind;

use super::{Consumer, Executor};
use crate::expression::ColumnId;
use crate::plan::Operator;
use crate::relation::{AccumulatorCall, SortKey};
use crate::value::{Datum, Decimal};

/// A value that is not null, with the range of its sort key in the aggregate's key buffer.
type Entry = (std::ops::Range<usize>, Datum);

struct Group {
    labels: Vec<Datum>,
    /// The entries of each accumulator.
    entries: Vec<Vec<Entry>>,
}

/// Orders values whose sort keys are equal.
fn compare_packed(left: &Datum, right: &Datum) -> Ordering {
    let (mut packed_left, mut packed_right) = (Vec::new(), Vec::new());
    left.pack(&mut packed_left);
    right.pack(&mut packed_right);
    packed_left.cmp(&packed_right)
}

fn compute_result(call: &AccumulatorCall, mut entries: Vec<Entry>, sort_keys: &[u8]) -> Result<Datum> {
    let get_key = |entry: &Entry| &sort_keys[entry.0.clone()];
    let compare = |left: &Entry, right: &Entry| {
        get_key(left).cmp(get_key(right)).then_with(|| compare_packed(&left.1, &right.1))
    };
    if call.accumulator.is_distinct {
        entries.sort_by(|left, right| get_key(left).cmp(get_key(right)));
        entries.dedup_by(|left, right| get_key(left) == get_key(right));
    }
    let selected = match call.accumulator.kind {
        AccumulatorKind::Count => return Ok(Datum::Int(i64::try_from(entries.len())?)),
        AccumulatorKind::Sum => {
            let sum = entries
                .iter()
                .map(|(_, value)| value.to_decimal())
                .reduce(|sum, value| Decimal::add_exact(&sum, &value));
            return Ok(sum.map_or(Datum::Null, Datum::Decimal));
        }
        AccumulatorKind::List => {
            entries.sort_by(compare);
            let values = entries.into_iter().map(|(_, value)| value).collect();
            return call.finisher.as_ref().map_or(Ok(Datum::Null), |(_, finish)| finish(values));
        }
        AccumulatorKind::Constant | AccumulatorKind::Min => entries.into_iter().min_by(compare),
        AccumulatorKind::Max => entries.into_iter().max_by(compare),
    };
    Ok(selected.map_or(Datum::Null, |(_, value)| value))
}

impl<'a> Executor<'a> {
    /// Appends the current row's key, whose byte order is the order of `keys`.
    pub(super) fn write_sort_key(&mut self, keys: &[SortKey], out: &mut Vec<u8>) -> Result<()> {
        for key in keys {
            let start = out.len();
            key.encoder.write_key(&key.expression.evaluate(self)?, out);
            if key.is_descending {
                for byte in &mut out[start..] {
                    *byte = !*byte;
                }
            }
        }
        Ok(())
    }

    pub(super) fn aggregate(
        &mut self,
        input: &'a [Operator],
        keys: &[(ColumnId, SortKey)],
        calls: &[AccumulatorCall],
        consume: Consumer<'a, '_>,
    ) -> super::Flow {
        let make_group = |labels| Group { labels, entries: vec![Vec::new(); calls.len()] };
        let mut groups = BTreeMap::<Vec<u8>, Group>::new();
        let mut only_group = keys.is_empty().then(|| make_group(Vec::new()));
        let mut sort_keys = Vec::new();
        self.run_to_end(input, |executor| {
            let group = match &mut only_group {
                Some(group) => group,
                None => {
                    let (group_key, labels) = executor.evaluate_group_key(keys)?;
                    let group = groups.entry(group_key).or_insert_with(|| make_group(labels.clone()));
                    for (kept, label) in group.labels.iter_mut().zip(labels) {
                        if compare_packed(&label, kept).is_lt() {
                            *kept = label;
                        }
                    }
                    group
                }
            };
            for (call, entries) in calls.iter().zip(&mut group.entries) {
                let value = call.value.evaluate(executor)?;
                if !value.is_null() {
                    let start = sort_keys.len();
                    executor.write_sort_key(&call.sort_keys, &mut sort_keys)?;
                    entries.push((start..sort_keys.len(), value));
                }
            }
            Ok(())
        })?;
        self.repeat(only_group.into_iter().chain(groups.into_values()), |executor, group| {
            for ((column, _), label) in keys.iter().zip(group.labels) {
                executor.set_column(*column, label);
            }
            for (call, entries) in calls.iter().zip(group.entries) {
                executor.set_column(call.column, compute_result(call, entries, &sort_keys)?);
            }
            consume(executor)
        })
    }

    fn evaluate_group_key(&mut self, keys: &[(ColumnId, SortKey)]) -> Result<(Vec<u8>, Vec<Datum>)> {
        let mut group_key = Vec::new();
        let mut labels = Vec::new();
        for (_, key) in keys {
            let label = key.expression.evaluate(self)?;
            key.encoder.write_key(&label, &mut group_key);
            labels.push(label);
        }
        Ok((group_key, labels))
    }
}
