//! A buffer of events that are not yet serialized. Copying a record is much cheaper than serializing it to
//! JSON, which another thread does.

use std::sync::Arc;

use rowmill_core::record::Record;

use super::envelope::Envelope;

const FLUSH_THRESHOLD_BYTES: usize = 256 << 10;
/// Records are pooled to reuse their allocations, up to this total capacity.
const MAX_POOL_BYTES: usize = 4 * FLUSH_THRESHOLD_BYTES;

#[derive(Default)]
pub struct EventBuffer {
    events: Vec<Event>,
    envelopes: Vec<Arc<Envelope>>,
    /// The entries from index `record_count` on are free for reuse.
    records: Vec<Record>,
    record_count: usize,
    byte_count: usize,
}

struct Event {
    operation_code: u8,
    envelope_index: usize,
    /// The indexes in `records` of the before and after images.
    image_indexes: [Option<usize>; 2],
}

impl EventBuffer {
    #[inline]
    pub fn push(&mut self, envelope: &Arc<Envelope>, operation_code: u8, images: [Option<&Record>; 2]) {
        if self.envelopes.last().is_none_or(|last| !Arc::ptr_eq(last, envelope)) {
            self.envelopes.push(Arc::clone(envelope));
        }
        let image_indexes = images.map(|image| image.map(|record| self.store_record(record)));
        self.events.push(Event { operation_code, envelope_index: self.envelopes.len() - 1, image_indexes });
        self.byte_count += size_of::<Event>();
    }

    /// Copies `record` into the pool and returns its index.
    fn store_record(&mut self, record: &Record) -> usize {
        if self.record_count == self.records.len() {
            self.records.push(Record::default());
        }
        self.records[self.record_count].copy_from(record);
        self.byte_count += size_of::<Record>() + record.fields.get_byte_count();
        self.record_count += 1;
        self.record_count - 1
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn get_byte_count(&self) -> usize {
        self.byte_count
    }

    pub fn is_full(&self) -> bool {
        self.byte_count >= FLUSH_THRESHOLD_BYTES
    }

    /// Appends one line per event to `lines`, and empties the buffer.
    pub fn drain_into(&mut self, lines: &mut Vec<u8>) {
        for Event { operation_code, envelope_index, image_indexes } in self.events.drain(..) {
            let images = image_indexes.map(|image| image.map(|index| &self.records[index]));
            self.envelopes[envelope_index].write_line(operation_code, images, lines);
        }
        self.envelopes.clear();
        self.record_count = 0;
        self.byte_count = 0;
    }

    /// Frees the pooled records if their capacity exceeds `MAX_POOL_BYTES`. The buffer must be empty.
    pub fn trim_record_pool(&mut self) {
        let pool_bytes: usize = self.records.iter().map(|record| record.fields.get_capacity()).sum();
        if pool_bytes > MAX_POOL_BYTES {
            self.records.clear();
        }
    }
}
