//! Transforms, and the chain of them that a route applies to each row.

mod chain;
mod hidden_fields;
mod interface;
mod lineage;
mod privacy;
mod query_privacy;
mod rejection;
mod worker;

pub use chain::{Job, TransformChain, TransformOutcome};
pub(crate) use hidden_fields::FULLY_VISIBLE;
pub use hidden_fields::HiddenFields;
pub use interface::{PrivacyStep, Stage, Transform, TransformContext, TransformError, Verdict};
pub(crate) use lineage::may_be_same_table;
pub use lineage::{QueryLineage, ResultField, SourceField};
pub use privacy::Privacy;
pub use query_privacy::QueryRedaction;
pub use rejection::{Rejection, RejectionOrigin};
pub use worker::MAX_RECORDS_PER_ROW;
