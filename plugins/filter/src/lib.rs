//! Keeps the rows that match `where`, and ignores changes whose cause is not in `causes`.

use rowmill_common::Conditions;
use rowmill_sdk::{Cause, Record, Result, Transform, Verdict, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Filter {
    #[serde(default, rename = "where")]
    conditions: Conditions,
    causes: Option<Vec<CauseSetting>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum CauseSetting {
    Snapshot,
    Insert,
    Update,
    Delete,
}

fn is_cause_selected(causes: &[CauseSetting], cause: Cause) -> bool {
    causes.contains(&match cause {
        Cause::Snapshot => CauseSetting::Snapshot,
        Cause::Insert => CauseSetting::Insert,
        Cause::Update => CauseSetting::Update,
        Cause::Delete => CauseSetting::Delete,
        // A rerun re-evaluates a change that this filter has already accepted.
        Cause::Rerun => return true,
    })
}

impl Transform for Filter {
    fn prepare(&mut self) -> Result<()> {
        ensure!(
            self.conditions.get_fields().count() > 0 || self.causes.is_some(),
            "set `where`, `causes` or both"
        );
        Ok(())
    }

    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        if self.causes.as_ref().is_some_and(|causes| !is_cause_selected(causes, record.cause())) {
            return Ok(Verdict::Ignore);
        }
        Ok(Verdict::keep_if(self.conditions.evaluate(record)?))
    }
}

rowmill_sdk::export!(Filter);
