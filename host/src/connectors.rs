//! Registers the types of sources and sinks. Error messages and the JSON Schema list them in this order.

use crate::sink::{self, SinkType};
use crate::source::{self, SourceType};

pub const SOURCE_TYPES: &[SourceType] = &[
    source::mysql::SOURCE_TYPE,
    source::jsonl::SOURCE_TYPE,
    source::kafka::SOURCE_TYPE,
    source::generate::SOURCE_TYPE,
];

pub const SINK_TYPES: &[SinkType] =
    &[sink::elasticsearch::SINK_TYPE, sink::mysql::SINK_TYPE, sink::jsonl::SINK_TYPE, sink::kafka::SINK_TYPE];
