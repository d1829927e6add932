//! Classifies the impact of DDL on a table's rows, from the statement and the old and new definitions.

use super::definition::Definition;
use super::statement::DdlEffect;

pub enum DdlOutcome {
    Unchanged,
    /// The definition has changed, but no value has.
    SameValues,
    Created,
    /// Rows may have changed, but the definition has not.
    RowsChanged,
    /// The columns have changed. `unchanged_columns` is empty unless every row is preserved.
    ColumnsChanged {
        unchanged_columns: Vec<String>,
    },
}

/// Classifies the change from `old` to `new`. `effect` is `None` for a table that is loaded for the first
/// time. If `needs_collations`, a change in how values compare counts as a change of the values.
pub fn assess_ddl(
    effect: Option<DdlEffect>,
    old: Option<&Definition>,
    new: &Definition,
    needs_collations: bool,
) -> DdlOutcome {
    let all_columns_changed = DdlOutcome::ColumnsChanged { unchanged_columns: Vec::new() };
    let (effect, old) = match (effect, old) {
        (None, _) => return DdlOutcome::SameValues,
        (Some(DdlEffect::CreatesTable), _) => return DdlOutcome::Created,
        (Some(_), None) => return all_columns_changed,
        (Some(effect), Some(old)) => (effect, old),
    };
    if effect >= DdlEffect::ChangesColumns && new.has_ambiguous_labels() {
        return all_columns_changed;
    }
    // The binlog does not show `old_alter_table`, under which any ALTER copies the rows.
    let may_recompute = match effect {
        DdlEffect::CopiesRows | DdlEffect::ChangesColumns => new.has_generated_columns(),
        _ => new.has_session_dependent_columns(),
    };
    match effect {
        DdlEffect::ChangesRows if old == new => return DdlOutcome::RowsChanged,
        DdlEffect::ChangesRows => return all_columns_changed,
        _ if old == new && may_recompute => return DdlOutcome::RowsChanged,
        _ if old == new => return DdlOutcome::Unchanged,
        _ if !new.has_same_key(old) || (needs_collations && !new.has_same_comparison_rules(old)) => {
            return all_columns_changed;
        }
        _ => {}
    }
    let unchanged_columns = new.find_unchanged_columns(old);
    let keeps_all_columns =
        unchanged_columns.len() == new.columns.len() && new.columns.len() == old.columns.len();
    if keeps_all_columns || (!may_recompute && new.has_same_columns(old)) {
        DdlOutcome::SameValues
    } else {
        DdlOutcome::ColumnsChanged { unchanged_columns }
    }
}
