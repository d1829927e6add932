//! `simulate FIRST_SEED RUN_COUNT`. `./dev simulate` calls it. A single run prints its trace, and the engine's log.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use rayon::prelude::*;
use rowmill_core::simulator::run_random_schedule;

fn read_argument(index: usize) -> Result<u64> {
    Ok(std::env::args().nth(index).context("usage: simulate FIRST_SEED RUN_COUNT")?.parse()?)
}

fn main() -> Result<ExitCode> {
    let first_seed = read_argument(1)?;
    let run_count = read_argument(2)?;
    if run_count == 1 {
        tracing_subscriber::fmt().without_time().with_target(false).with_writer(std::io::stderr).init();
    }
    let started_at = Instant::now();
    let failure = (first_seed..first_seed + run_count).into_par_iter().find_map_first(|seed| {
        let outcome = run_random_schedule(seed);
        if run_count == 1 {
            println!("{}", outcome.trace.join("\n"));
        }
        Some((seed, outcome.result.err()?))
    });
    if let Some((seed, error)) = failure {
        println!("seed {seed} failed: {error:#}\nreplay it with: ./dev simulate --seed {seed} --runs 1");
        return Ok(ExitCode::FAILURE);
    }
    let seconds = started_at.elapsed().as_secs_f64();
    println!("{run_count} runs passed in {seconds:.1} s, {:.0} per second", run_count as f64 / seconds);
    Ok(ExitCode::SUCCESS)
}
