//! Requests from commands to a pipeline. They are stored in the state directory until they are applied.

use serde::{Deserialize, Serialize};

use crate::catalog::Rebuild;
use crate::ids::SinkKey;
use crate::route::RoutePrivacy;

/// A request to a pipeline. The order of the variants is part of the state format.
#[derive(Serialize, Deserialize)]
pub enum ControlRequest {
    Resync {
        /// `table` or `database.table`. `None` for every table.
        table: Option<String>,
        /// Whether to confirm the held work instead of starting a refresh.
        confirm: bool,
    },
    RetryParked,
    DiscardMalformed,
    Repair(Repair),
    /// Refreshes the routes with these names, and their lookup tables.
    Refresh(Vec<String>),
    /// Starts a rebuild or, with `Rebuild::is_verified`, ends it.
    Rebuild {
        sink: SinkKey,
        target: String,
        rebuild: Rebuild,
    },
    /// Accepts the privacy changes of the pipeline file's `routes[index]` for each index in `confirmed`.
    ConfirmExposure {
        routes: Vec<RoutePrivacy>,
        confirmed: Vec<usize>,
    },
}

/// Documents of one target that `verify` has found to differ. A `ControlRequest::Refresh` follows.
#[derive(Serialize, Deserialize)]
pub struct Repair {
    pub sink: SinkKey,
    pub target: String,
    /// Encoded addresses, each with whether to retract it if no row produces exactly that address.
    pub documents: Vec<(Vec<u8>, bool)>,
}
