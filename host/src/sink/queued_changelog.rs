//! Puts the events of a changelog sink into the outbox. Each operation is a block of serialized events.

use std::time::Duration;

use anyhow::Result;
use rowmill_core::buffer::clear_buffer;
use rowmill_core::ids::{SinkKey, SubscriptionId, TargetId};
use rowmill_core::outbox::{Address, Operation, OperationBuffer};
use rowmill_core::record::Record;
use rowmill_core::sink::{ChangelogWriter, EventHeader, EventKind, SyncTask};
use rowmill_core::sink_handle::SinkOutput;

use super::envelope::{Envelope, get_operation_code};
use super::{OpenSink, Sink, SinkContext};
use crate::config::Batch;
use crate::delivery::DeliveryBuilder;

/// The size of the events in one operation.
const BLOCK_BYTES: usize = 256 << 10;

/// The methods of `Envelope` for one kind of sink.
pub struct EventFormat {
    write_event: WriteEvent,
    write_identity: fn(&Envelope, &Record, &mut Vec<u8>),
}

/// Appends one event, given as its operation code and its before and after images, to a block.
type WriteEvent = fn(&Envelope, u8, [Option<&Record>; 2], &mut Vec<u8>);

impl EventFormat {
    pub const LINES: Self =
        Self { write_event: Envelope::write_line, write_identity: Envelope::write_line_identity };
    pub const MESSAGES: Self =
        Self { write_event: Envelope::write_message, write_identity: Envelope::write_message_identity };
}

/// Opens a changelog whose blocks `sink` receives in order, all under one target.
pub fn open_queued_changelog(
    context: &SinkContext<'_>,
    key: &SinkKey,
    format: EventFormat,
    sink: impl Sink,
) -> Result<OpenSink> {
    let writer = BlockWriter {
        pipeline_name: context.pipeline_name.to_owned(),
        target: context.catalog.add(key, "", Vec::new())?.id,
        format,
        envelope: Envelope::default(),
        block: Vec::new(),
    };
    let batch = Batch { max_in_flight: 1, interval: Duration::ZERO, ..Batch::default() };
    Ok(OpenSink {
        output: SinkOutput::QueuedChangelog(Box::new(writer)),
        delivery: Some(DeliveryBuilder::new(sink, batch)),
    })
}

struct BlockWriter {
    pipeline_name: String,
    target: TargetId,
    format: EventFormat,
    envelope: Envelope,
    block: Vec<u8>,
}

impl ChangelogWriter for BlockWriter {
    fn set_header(&mut self, header: &EventHeader<'_>) {
        self.envelope = Envelope::new(&self.pipeline_name, header);
    }

    fn write_event(
        &mut self,
        kind: EventKind,
        before: Option<&Record>,
        after: Option<&Record>,
        operations: &mut OperationBuffer,
    ) {
        (self.format.write_event)(&self.envelope, get_operation_code(kind), [before, after], &mut self.block);
        if self.block.len() > BLOCK_BYTES {
            self.flush(operations);
        }
    }

    fn write_identity(&self, record: &Record, output: &mut Vec<u8>) {
        (self.format.write_identity)(&self.envelope, record, output);
    }

    fn has_buffered_events(&self) -> bool {
        !self.block.is_empty()
    }

    fn flush(&mut self, operations: &mut OperationBuffer) {
        if self.has_buffered_events() {
            operations.push(&Operation::without_row(
                SubscriptionId(0),
                Address::for_document(self.target, &[]),
                Some(&self.block),
            ));
            clear_buffer(&mut self.block);
        }
    }

    fn take_sync_task(&mut self) -> Option<SyncTask> {
        None
    }
}
