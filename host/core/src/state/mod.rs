//! Plugins' keyed state. Sole owner of `Keyspace::PluginState`, `StateExpiry` and `ReplayRecords`.

mod context;
mod keyed;
mod remote;
mod replay;

pub use context::{StateContext, StateReads};
pub use keyed::{ExpiryCursor, StateScope, clear_all_state};
pub(crate) use remote::FetchOutcome;
pub use remote::{RemoteState, RemoteStateStore, RemoteWrite, SharedRemoteState};
pub use replay::{Invocation, ReplayRecord, StateMode, mark_change_pending};
