//! The queue of chunk requests from the engine to the binlog stream.

use std::collections::VecDeque;
use std::sync::Mutex;

use rowmill_core::error::lock;
use rowmill_core::source::ChunkRequest;
use tokio::sync::Notify;

/// Holds at most one request for each table, so the queue is bounded and pushing never blocks.
#[derive(Default)]
pub struct ChunkRequestQueue {
    requests: Mutex<VecDeque<ChunkRequest>>,
    has_request: Notify,
}

impl ChunkRequestQueue {
    pub fn push(&self, request: ChunkRequest) {
        let mut requests = lock(&self.requests);
        requests.retain(|earlier| earlier.table.name != request.table.name);
        requests.push_back(request);
        self.has_request.notify_one();
    }

    /// Waits for the next request. Cancel-safe.
    pub async fn pop(&self) -> ChunkRequest {
        loop {
            if let Some(request) = lock(&self.requests).pop_front() {
                return request;
            }
            self.has_request.notified().await;
        }
    }
}
