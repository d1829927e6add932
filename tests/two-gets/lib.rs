//! Benchmark plugin: reads two fields and sets the key.

use rowmill_sdk::{Field, Record, Result, Transform, Verdict};
use serde::Deserialize;

#[derive(Deserialize)]
struct TwoGets {
    flag: Field,
    key: Field,
}

impl Transform for TwoGets {
    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        record.set_key(&record.get::<String>(self.key)?);
        Ok(Verdict::keep_if(record.get::<i64>(self.flag)? == 0))
    }
}

rowmill_sdk::export!(TwoGets);
