//! Keeps rows with an age of 18 or more, uses `name` as the key, and sets `senior`.

use rowmill_sdk::{Field, Record, Result, Transform, Verdict, ensure};
use serde::Deserialize;

/// The plugin's settings in the pipeline file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Adults {
    column: Field,
}

impl Transform for Adults {
    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        let age: i64 = record.get(self.column)?;
        ensure!(age >= 0, "the age is negative");
        record.set_key(&record.get::<String>("name")?);
        record.set("senior", age >= 65);
        Ok(Verdict::keep_if(age >= 18))
    }
}

rowmill_sdk::export!(Adults);

#[cfg(test)]
mod tests {
    use rowmill_sdk::{Cause, testing};

    use super::*;

    #[test]
    fn keeps_senior_and_sets_flag() -> Result<()> {
        let mut adults: Adults = testing::configure(r#"{ "column": "age" }"#)?;
        let mut record = testing::record(Cause::Insert, [("name", "a".into()), ("age", 70_i64.into())]);
        assert_eq!(adults.apply(&mut record)?, Verdict::Keep);
        assert_eq!(record.key().as_deref(), Some("a"));
        assert!(record.get::<bool>("senior")?);
        Ok(())
    }
}
