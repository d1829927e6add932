//! MySQL and MariaDB GTID sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Gtid {
    /// MySQL's `uuid` or `uuid:tag`, or MariaDB's `domain-server`.
    pub source_id: Arc<str>,
    pub sequence_number: u64,
}

impl Gtid {
    /// Whether this is a MariaDB GTID, whose `source_id` is shorter than a UUID. MariaDB's sequence numbers
    /// increase monotonically within a domain, so each implies all earlier ones.
    fn is_cumulative(&self) -> bool {
        self.source_id.len() < UUID_LENGTH
    }
}

impl std::fmt::Display for Gtid {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.is_cumulative() { '-' } else { ':' };
        write!(formatter, "{}{separator}{}", self.source_id, self.sequence_number)
    }
}

const UUID_LENGTH: usize = 36;

pub fn format_uuid(bytes: [u8; 16]) -> String {
    uuid::Uuid::from_bytes(bytes).to_string()
}

/// Sorted, disjoint, inclusive ranges of transaction numbers for each source id.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GtidSet(BTreeMap<Arc<str>, Vec<(u64, u64)>>);

impl GtidSet {
    /// Parses MySQL's `uuid:1-5:9:tag:1-3,…` or MariaDB's `0-1-5,…`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for item in text.to_lowercase().split([',', '[', ']']).map(str::trim).filter(|item| !item.is_empty())
        {
            set.parse_item(item).with_context(|| format!("`{item}` is not part of a GTID set"))?;
        }
        Ok(set)
    }

    fn parse_item(&mut self, item: &str) -> Result<()> {
        let Some((uuid, rest)) = item.split_once(':') else {
            let (source_id, number) =
                item.rsplit_once('-').context("expected `uuid:number` or `domain-server-number`")?;
            ensure!(source_id.matches('-').count() == 1, "expected `uuid:number` or `domain-server-number`");
            self.insert(&Gtid { source_id: source_id.into(), sequence_number: number.parse()? });
            return Ok(());
        };
        ensure!(uuid.len() == UUID_LENGTH, "`{uuid}` is not a UUID");
        let mut source_id: Arc<str> = uuid.into();
        for part in rest.split(':').map(str::trim) {
            if part.starts_with(|character: char| character.is_ascii_digit()) {
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                self.insert_range(&source_id, first.parse()?, last.parse()?);
            } else {
                source_id = format!("{uuid}:{part}").into();
            }
        }
        Ok(())
    }

    pub fn insert_range(&mut self, source_id: &Arc<str>, mut first: u64, mut last: u64) {
        let ranges = self.0.entry(Arc::clone(source_id)).or_default();
        let start = ranges.partition_point(|range| range.1.saturating_add(1) < first);
        let end = ranges.partition_point(|range| range.0 <= last.saturating_add(1)).max(start);
        if start < end {
            first = first.min(ranges[start].0);
            last = last.max(ranges[end - 1].1);
        }
        ranges.splice(start..end, [(first, last)]);
    }

    pub fn insert(&mut self, gtid: &Gtid) {
        let first = if gtid.is_cumulative() { 1 } else { gtid.sequence_number };
        self.insert_range(&gtid.source_id, first, gtid.sequence_number);
    }

    pub fn extend(&mut self, other: &Self) {
        for (source_id, ranges) in &other.0 {
            for &(first, last) in ranges {
                self.insert_range(source_id, first, last);
            }
        }
    }

    fn contains_range(&self, source_id: &str, first: u64, last: u64) -> bool {
        let ranges = self.0.get(source_id).map_or(&[][..], Vec::as_slice);
        let index = ranges.partition_point(|range| range.1 < last);
        ranges.get(index).is_some_and(|range| range.0 <= first)
    }

    pub fn contains(&self, gtid: &Gtid) -> bool {
        self.contains_range(&gtid.source_id, gtid.sequence_number, gtid.sequence_number)
    }

    pub fn is_superset(&self, other: &Self) -> bool {
        other.0.iter().all(|(source_id, ranges)| {
            ranges.iter().all(|&(first, last)| self.contains_range(source_id, first, last))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::prelude::*;

    use super::*;

    const UUID: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    #[test]
    fn parses_gaps_tags_and_mariadb_lists() {
        let contains_gtid = |set: &GtidSet, source_id: &str, number| {
            set.contains(&Gtid { source_id: source_id.into(), sequence_number: number })
        };
        let set = GtidSet::parse(&format!("{}:1-3:7:Blue:2-4,\n[0-1-9]", UUID.to_uppercase())).unwrap();
        assert!(
            contains_gtid(&set, UUID, 3) && !contains_gtid(&set, UUID, 4) && contains_gtid(&set, UUID, 7)
        );
        assert!(
            contains_gtid(&set, &format!("{UUID}:blue"), 4)
                && !contains_gtid(&set, &format!("{UUID}:blue"), 1)
        );
        assert!(
            contains_gtid(&set, "0-1", 2)
                && !contains_gtid(&set, "0-1", 10)
                && !contains_gtid(&set, "0-2", 2)
        );
        assert!(GtidSet::parse("nonsense:1").is_err());
    }

    #[test]
    fn matches_btree_set_model() {
        let mut rng = StdRng::seed_from_u64(3);
        let source_id = Arc::from(UUID);
        for _ in 0..500 {
            let mut set = GtidSet::default();
            let mut model = BTreeSet::new();
            for _ in 0..12 {
                let first = rng.random_range(1..50);
                let last = first + rng.random_range(0..5);
                assert_eq!(
                    set.contains_range(UUID, first, last),
                    (first..=last).all(|number| model.contains(&number))
                );
                set.insert_range(&source_id, first, last);
                model.extend(first..=last);
            }
        }
    }
}
