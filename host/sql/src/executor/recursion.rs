//! Evaluates recursive CTEs.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use foldhash::HashSet;

use super::{CONTINUE, Consumer, Executor, Flow};
use crate::expression::{ColumnId, Expression};
use crate::plan::{Iteration, Recursion};
use crate::value::Datum;

/// The default of MySQL's `cte_max_recursion_depth`.
const MAX_RECURSION_DEPTH: usize = 1000;

/// A call of a recursion that has not returned.
pub struct ActiveRecursion<'a> {
    pub recursion: &'a Recursion,
    packed_argument: Vec<u8>,
    /// Whether the call has been reached again from inside itself, as in a cycle of parent references.
    is_in_cycle: bool,
    /// The rows that the call has found so far, which the nested call in a cycle returns.
    known_rows: Vec<Vec<Datum>>,
}

/// Runs `function` on a new stack segment if little of the current stack is left.
#[inline]
pub fn grow_stack<T>(function: impl FnOnce() -> T) -> T {
    const MIN_FREE_BYTES: usize = 512 << 10;
    const SEGMENT_BYTES: usize = 4 << 20;
    stacker::maybe_grow(MIN_FREE_BYTES, SEGMENT_BYTES, function)
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_RECURSION_DEPTH,
        "a recursive CTE is over {MAX_RECURSION_DEPTH} levels deep; the rows may form a cycle"
    );
    Ok(())
}

impl<'a> Executor<'a> {
    pub(super) fn iterate(&mut self, iteration: &'a Iteration, consume: Consumer<'a, '_>) -> Flow {
        let mut queue = VecDeque::from([(0, self.get_columns(&iteration.columns))]);
        let mut seen_keys = HashSet::default();
        while let Some((depth, row)) = queue.pop_front() {
            self.set_columns(&iteration.columns, row.iter().cloned());
            if !iteration.distinct_keys.is_empty() {
                let mut key = Vec::new();
                self.write_sort_key(&iteration.distinct_keys, &mut key)?;
                if !seen_keys.insert(key) {
                    continue;
                }
            }
            check_depth(depth + 1)?;
            if consume(self)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            self.set_columns(&iteration.reference_columns, row);
            self.run_to_end(&iteration.step, |executor| {
                queue.push_back((depth + 1, executor.get_columns(&iteration.columns)));
                executor.count_rows(1)
            })?;
        }
        CONTINUE
    }

    /// Assigns each row that `recursion` gives for `argument` to `columns`.
    pub(super) fn recurse(
        &mut self,
        recursion: &'a Recursion,
        argument: &Expression,
        columns: &[ColumnId],
        consume: Consumer<'a, '_>,
    ) -> Flow {
        let argument = argument.evaluate(self)?;
        if argument.is_null() {
            return CONTINUE;
        }
        let rows = self.call_recursion(recursion, argument)?;
        self.repeat(rows, |executor, row| {
            executor.set_columns(columns, row);
            consume(executor)
        })
    }

    fn call_recursion(&mut self, recursion: &'a Recursion, argument: Datum) -> Result<Vec<Vec<Datum>>> {
        let mut packed_argument = Vec::new();
        argument.pack(&mut packed_argument);
        let mut active_calls = self.active_recursions.iter_mut();
        if let Some(call) = active_calls
            .find(|call| std::ptr::eq(call.recursion, recursion) && call.packed_argument == packed_argument)
        {
            call.is_in_cycle = true;
            return Ok(call.known_rows.clone());
        }
        self.active_recursions.push(ActiveRecursion {
            recursion,
            packed_argument,
            is_in_cycle: false,
            known_rows: Vec::new(),
        });
        check_depth(self.active_recursions.len())?;
        let saved_values = self.get_columns(&recursion.assigned_columns);
        self.set_column(recursion.parameter, argument);
        let index = self.active_recursions.len() - 1;
        // A cycle is evaluated again until it yields no further rows.
        for round in 1.. {
            check_depth(round)?;
            let mut rows = Vec::new();
            self.run_to_end(&recursion.body, |executor| {
                rows.push(executor.get_columns(&recursion.columns));
                Ok(())
            })?;
            let call = &mut self.active_recursions[index];
            let is_complete = !call.is_in_cycle || rows.len() == call.known_rows.len();
            call.known_rows = rows;
            if is_complete {
                break;
            }
        }
        self.set_columns(&recursion.assigned_columns, saved_values);
        Ok(self.active_recursions.remove(index).known_rows)
    }
}
