//! A program as a transform of a route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rowmill_core::error::StorageError;
use rowmill_core::lookup::LookupDeclaration;
use rowmill_core::record::Record;
use rowmill_core::transform::{
    MAX_RECORDS_PER_ROW, PrivacyStep, Transform, TransformContext, TransformError, Verdict,
};

use super::output::{OutputBuffers, check_distinct_keys};
use super::{Buffers, Executor, fields};
use crate::plan::{Output, Program};
use crate::value::Datum;

pub struct QueryTransform {
    program: Arc<Program>,
    privacy_steps: Arc<[PrivacyStep]>,
    buffers: Buffers,
    output_buffers: OutputBuffers,
    time_per_record: Duration,
}

impl QueryTransform {
    pub fn new(program: &Arc<Program>, privacy_steps: &Arc<[PrivacyStep]>) -> Self {
        Self {
            program: Arc::clone(program),
            privacy_steps: Arc::clone(privacy_steps),
            buffers: Buffers { registers: vec![Datum::Null; program.register_count], ..Buffers::default() },
            output_buffers: OutputBuffers::default(),
            time_per_record: Duration::ZERO,
        }
    }

    /// Replaces `record` by the first output, and appends the others to `emitted`.
    fn evaluate(
        &mut self,
        record: &mut Record,
        emitted: &mut Vec<Record>,
        context: &mut TransformContext,
    ) -> Result<Verdict> {
        let pipeline = &self.program.pipeline;
        let mut values = self.buffers.value_lists.pop().unwrap_or_default();
        fields::read_fields(&pipeline.root, &record.fields, &mut values)?;
        for (field, value) in pipeline.root.fields.iter().zip(values.drain(..)) {
            self.buffers.registers[field.column.0] = value;
        }
        self.buffers.value_lists.push(values);
        let mut executor = Executor {
            program: &self.program,
            buffers: &mut self.buffers,
            lookups: context.lookups.as_deref_mut(),
            active_recursions: Vec::new(),
            row_count: 0,
        };
        let cause = record.cause;
        let mut verdict = Verdict::Omit;
        executor.run_to_end(&pipeline.operators, |executor| {
            if verdict == Verdict::Omit {
                if executor.write_output(cause, &mut self.output_buffers, record)? {
                    verdict = Verdict::Keep;
                }
                return Ok(());
            }
            ensure!(
                emitted.len() + 1 < MAX_RECORDS_PER_ROW,
                "one row is joined to over {MAX_RECORDS_PER_ROW} result rows"
            );
            let mut further_record = Record::default();
            if executor.write_output(cause, &mut self.output_buffers, &mut further_record)? {
                emitted.push(further_record);
            }
            Ok(())
        })?;
        if !emitted.is_empty()
            && matches!(&self.program.output, Output::Result(layout) if !layout.key.is_proven_unique)
        {
            check_distinct_keys(emitted.iter().chain([&*record]))?;
        }
        Ok(verdict)
    }
}

impl Transform for QueryTransform {
    fn apply(
        &mut self,
        record: &mut Record,
        emitted: &mut Vec<Record>,
        context: &mut TransformContext,
    ) -> Result<Verdict, TransformError> {
        /// The number of records over which the time per record is averaged.
        const AVERAGE_WINDOW: u32 = 32;

        let start = Instant::now();
        let verdict = self.evaluate(record, emitted, context);
        let elapsed = start.elapsed();
        context.busy_time += elapsed;
        self.time_per_record = (self.time_per_record * (AVERAGE_WINDOW - 1) + elapsed) / AVERAGE_WINDOW;
        verdict.map_err(|error| {
            if error.is::<StorageError>() {
                TransformError::Storage(error)
            } else {
                TransformError::Rejected(error)
            }
        })
    }

    fn fork(&self) -> Box<dyn Transform> {
        Box::new(Self::new(&self.program, &self.privacy_steps))
    }

    fn get_lookups(&self) -> &[LookupDeclaration] {
        &self.program.lookup_declarations
    }

    fn get_privacy_steps(&self) -> &[PrivacyStep] {
        &self.privacy_steps
    }

    fn has_read_cause(&self) -> bool {
        false
    }

    fn get_time_per_record(&self) -> Duration {
        self.time_per_record
    }
}
