//! Aligns the snapshot of a table without a key with the binlog position of its first chunk.
//!
//! MySQL reports only bounds for the position of a snapshot. If the table changed between those bounds, the
//! duplicate count of a changed row is uncertain, and the snapshot is retried. After the last retry, the
//! minimum count is used, which is exact unless the row has other duplicates, and the chunk is marked as inexact.

use foldhash::HashMap;
use rowmill_core::record::{ImageBuffer, SourceInfo};
use rowmill_core::source::RowChanges;

use super::position::Position;

#[derive(Default)]
pub struct KeylessWindow {
    changes: Vec<RecordedChange>,
    /// The sums for each changed row, by row image.
    changed_rows: HashMap<Vec<u8>, SuffixSums>,
}

struct RecordedChange {
    commit_position: Position,
    image: Vec<u8>,
    difference: i64,
}

/// The least and the greatest net change to a row's count, over all suffixes of its changes in the window.
#[derive(Default)]
struct SuffixSums {
    min: i64,
    max: i64,
}

impl KeylessWindow {
    pub fn get_change_count(&self) -> usize {
        self.changes.len()
    }

    /// Records `changes`. `commit_position` is the end of their transaction.
    pub fn record_changes(&mut self, changes: &RowChanges, commit_position: &Position) {
        for change in changes.iter(&SourceInfo::default()) {
            for (image, difference) in [(change.before, -1), (change.after, 1)] {
                if let Some(image) = image {
                    self.changes.push(RecordedChange {
                        commit_position: commit_position.clone(),
                        image: image.to_vec(),
                        difference,
                    });
                }
            }
        }
    }

    /// Sums the recorded changes. The snapshot includes all changes up to `visible_position`, and none after
    /// `high_watermark`. Returns false if any change lies between those positions.
    pub fn align_with_snapshot(&mut self, visible_position: &Position, high_watermark: &Position) -> bool {
        let mut is_exact = true;
        for change in std::mem::take(&mut self.changes) {
            if change.commit_position > *visible_position {
                let may_be_included = change.commit_position <= *high_watermark;
                is_exact &= !may_be_included;
                self.record_difference(&change.image, change.difference, may_be_included);
            }
        }
        is_exact
    }

    fn record_difference(&mut self, image: &[u8], difference: i64, may_be_included: bool) {
        let sums = self.changed_rows.entry(image.to_vec()).or_default();
        sums.min += difference;
        if may_be_included {
            sums.min = sums.min.min(0);
        }
        sums.max = (sums.max + difference).max(0);
    }

    /// Appends to `rows` the row occurrences that the recorded changes alone prove to exist.
    pub fn emit_added_rows(&self, rows: &mut ImageBuffer) {
        for (image, sums) in &self.changed_rows {
            for _ in 0..sums.max {
                rows.push(image);
            }
        }
    }

    /// Counts one snapshot row. Returns false if it may have been deleted, or be covered by `emit_added_rows`.
    pub fn count_snapshot_row(&mut self, image: &[u8]) -> bool {
        let Some(sums) = self.changed_rows.get_mut(image).filter(|sums| sums.min < sums.max) else {
            return true;
        };
        sums.min += 1;
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the emitted row count for a snapshot taken after the first `prefix_length` of `differences`.
    fn count_emitted(
        initial_count: i64,
        differences: &[i64],
        ambiguous_count: usize,
        prefix_length: usize,
    ) -> i64 {
        let mut window = KeylessWindow::default();
        for (index, &difference) in differences.iter().enumerate() {
            window.record_difference(b"row", difference, index < ambiguous_count);
        }
        let mut added = ImageBuffer::default();
        window.emit_added_rows(&mut added);
        let snapshot_count = initial_count + differences[..prefix_length].iter().sum::<i64>();
        let counted = (0..snapshot_count).filter(|_| window.count_snapshot_row(b"row")).count();
        i64::try_from(added.len() + counted).unwrap()
    }

    #[test]
    fn the_count_is_exact_wherever_the_snapshot_falls_if_the_row_is_absent_at_some_point() {
        let cases: [(i64, &[i64]); 6] =
            [(0, &[1]), (1, &[-1]), (0, &[1, -1]), (1, &[-1, 1]), (0, &[1, 1, -1]), (2, &[-1, -1, 1])];
        for (initial_count, differences) in cases {
            for prefix_length in 0..=differences.len() {
                assert_eq!(
                    count_emitted(initial_count, differences, differences.len(), prefix_length),
                    initial_count + differences.iter().sum::<i64>()
                );
            }
        }
    }

    #[test]
    fn changes_after_the_snapshot_are_counted_exactly() {
        for differences in [&[1][..], &[-1], &[1, 1, -1], &[-1, -1, 1]] {
            assert_eq!(count_emitted(5, differences, 0, 0), 5 + differences.iter().sum::<i64>());
        }
    }

    #[test]
    fn further_copies_are_undercounted_by_at_most_the_changes() {
        assert_eq!([0, 1].map(|prefix_length| count_emitted(5, &[1], 1, prefix_length)), [5, 6]);
        assert_eq!([0, 1].map(|prefix_length| count_emitted(5, &[-1], 1, prefix_length)), [4, 3]);
    }
}
