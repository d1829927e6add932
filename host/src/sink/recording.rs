//! For `verify`: a sink that records the operations that the real sink would receive.

use std::time::Duration;

use rowmill_core::catalog::Target;
use rowmill_core::outbox::Operation;
use rowmill_core::sink::TargetInspection;

use super::{OperationFailure, Sink, SinkError, Urgency};
use crate::config::Batch;
use crate::delivery::DeliveryBuilder;
use crate::lease::FencingToken;
use crate::store::expected::ExpectedDocuments;

#[derive(Clone)]
pub struct RecordingSink {
    pub expected: ExpectedDocuments,
    pub round: u32,
}

impl RecordingSink {
    pub fn make_delivery(&self) -> DeliveryBuilder {
        DeliveryBuilder::new(
            self.clone(),
            Batch { max_rows: 2000, max_bytes: 2 << 20, interval: Duration::ZERO, max_in_flight: 1 },
        )
    }
}

impl Sink for RecordingSink {
    type Plan = ();

    async fn check_connection(&self) -> Result<(), SinkError> {
        Ok(())
    }

    async fn prepare(&self, _: &Target, _: Urgency) -> Result<(TargetInspection, ()), SinkError> {
        Ok((TargetInspection::default(), ()))
    }

    async fn apply(
        &self,
        (): &(),
        operations: &[Operation<'_>],
        _: &FencingToken,
    ) -> Result<Vec<OperationFailure>, SinkError> {
        tokio::task::block_in_place(|| self.expected.apply_operations(operations, self.round))
            .map(|()| Vec::new())
            .map_err(SinkError::Fatal)
    }
}
