//! WASI's monotonic clock, with a maximum wait, because a call's time limit cannot interrupt a sleep.

use std::time::Duration;

use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime_wasi::clocks::WasiClocksView;
use wasmtime_wasi::p2::DynPollable;
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock::{self, Host};

use super::guest::Guest;

const MAX_WAIT: Duration = Duration::from_millis(100);

/// Replaces the default WASI monotonic clock in `linker`.
pub fn add_to_linker(linker: &mut Linker<Guest>) -> wasmtime::Result<()> {
    monotonic_clock::add_to_linker::<Guest, HasSelf<Guest>>(linker.allow_shadowing(true), |guest| guest)
}

impl Host for Guest {
    fn now(&mut self) -> wasmtime::Result<u64> {
        Host::now(&mut self.clocks())
    }

    fn resolution(&mut self) -> wasmtime::Result<u64> {
        Host::resolution(&mut self.clocks())
    }

    fn subscribe_instant(&mut self, deadline: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let nanoseconds = deadline.saturating_sub(self.now()?);
        self.subscribe_duration(nanoseconds)
    }

    fn subscribe_duration(&mut self, nanoseconds: u64) -> wasmtime::Result<Resource<DynPollable>> {
        wasmtime::ensure!(
            Duration::from_nanos(nanoseconds) <= MAX_WAIT,
            "the plugin requested a sleep of {:?}, over the limit of {MAX_WAIT:?}",
            Duration::from_nanos(nanoseconds)
        );
        self.clocks().subscribe_duration(nanoseconds)
    }
}
