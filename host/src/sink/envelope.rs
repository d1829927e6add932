//! Changes as events in Debezium's envelope: lines for a file, or messages for Kafka.

use std::io::Write;

use rowmill_core::record::json::{Dialect, write_object, write_string};
use rowmill_core::record::{Record, SourceInfo};
use rowmill_core::sink::{EventHeader, EventKind};
use rowmill_core::storage;
use serde_bytes::Bytes;

pub(super) const EVENT_START: &[u8] = br#"{"before":"#;

/// The topic, key and value of a Kafka message. A tombstone has no value.
pub(super) type Message<'a> = (&'a str, Option<&'a Bytes>, Option<&'a Bytes>);

/// The value of the field `op`.
pub(super) fn get_operation_code(kind: EventKind) -> u8 {
    match kind {
        EventKind::Read => b'r',
        EventKind::Create => b'c',
        EventKind::Update => b'u',
        EventKind::Delete => b'd',
        EventKind::Truncate => b't',
    }
}

/// The envelope fields shared by the events of one table in one transaction.
#[derive(Default)]
pub struct Envelope {
    /// The serialized `source` object, up to where the value of its `key` field starts.
    source: Vec<u8>,
    processed_at_millis: String,
    /// The topic for records that have no `target`.
    topic: String,
}

impl Envelope {
    pub fn new(pipeline: &str, header: &EventHeader<'_>) -> Self {
        let &EventHeader { table, default_topic: topic, source_info, is_snapshot } = header;
        let mut source = br#","source":{"connector":"rowmill""#.to_vec();
        let snapshot = if is_snapshot { "true" } else { "false" };
        let string_fields = [
            ("name", pipeline),
            ("snapshot", snapshot),
            ("db", &table.database),
            ("table", &table.name),
            ("file", &source_info.file),
        ];
        for (name, text) in
            string_fields.into_iter().chain(source_info.gtid.as_deref().map(|gtid| ("gtid", gtid)))
        {
            source.extend([b",\"", name.as_bytes(), b"\":"].into_iter().flatten());
            write_string(text, &mut source);
        }
        let SourceInfo { unix_millis, server_id, position, .. } = source_info;
        write!(source, r#","pos":{position},"server_id":{server_id},"ts_ms":{unix_millis},"key":"#)
            .expect("writing to a Vec cannot fail");
        Self {
            source,
            processed_at_millis: jiff::Timestamp::now().as_millisecond().to_string(),
            topic: topic.to_owned(),
        }
    }

    fn get_topic<'a>(&'a self, record: Option<&'a Record>) -> &'a str {
        record.map(|record| &record.target).filter(|target| !target.is_empty()).unwrap_or(&self.topic)
    }

    /// Appends the topic and the key of the messages of `record`.
    pub(super) fn write_message_identity(&self, record: &Record, output: &mut Vec<u8>) {
        storage::encode_into(&(self.get_topic(Some(record)), encode_message_key(record)), output);
    }

    /// Appends the route's target and the text of the key. A line does not show the record's own `target`.
    pub(super) fn write_line_identity(&self, record: &Record, output: &mut Vec<u8>) {
        storage::encode_into(&(&self.topic, format_key(record)), output);
    }

    pub(super) fn write_message(
        &self,
        operation_code: u8,
        [before, after]: [Option<&Record>; 2],
        output: &mut Vec<u8>,
    ) {
        let start = output.len();
        self.write_line(operation_code, [before, after], output);
        let line = output.split_off(start);
        let record = after.or(before);
        let topic = self.get_topic(record);
        let key = record.and_then(encode_message_key);
        let message: Message<'_> =
            (topic, key.as_deref().map(Bytes::new), Some(Bytes::new(line.trim_ascii_end())));
        storage::encode_into(&message, output);
        // The tombstone lets log compaction remove the key.
        if operation_code == b'd' && key.is_some() {
            storage::encode_into(&(topic, message.1, None::<&Bytes>), output);
        }
    }

    pub(super) fn write_line(
        &self,
        operation_code: u8,
        [before, after]: [Option<&Record>; 2],
        output: &mut Vec<u8>,
    ) {
        for (prefix, image) in [(EVENT_START, before), (br#","after":"#, after)] {
            output.extend_from_slice(prefix);
            match image {
                Some(record) => write_object(record.fields.iter(), Dialect::Exact, output),
                None => output.extend_from_slice(b"null"),
            }
        }
        output.extend_from_slice(&self.source);
        match after.or(before).and_then(format_key) {
            Some(key) => write_string(&key, output),
            None => output.extend_from_slice(b"null"),
        }
        output.extend_from_slice(br#"},"op":""#);
        output.push(operation_code);
        output.extend_from_slice(br#"","ts_ms":"#);
        output.extend_from_slice(self.processed_at_millis.as_bytes());
        output.extend_from_slice(b"}\n");
    }
}

fn format_key(record: &Record) -> Option<String> {
    let mut key = Vec::with_capacity(64);
    record.write_key(&mut key).then(|| String::from_utf8(key).expect("values are written as UTF-8"))
}

/// Encodes the record's key fields as a JSON object, or as `{"key": text}` if the key is not in its fields.
fn encode_message_key(record: &Record) -> Option<Vec<u8>> {
    let mut key = Vec::with_capacity(64);
    match record.get_key_fields() {
        Some(names) => write_object(
            names.iter().filter_map(|name| record.fields.get_member(name)),
            Dialect::Exact,
            &mut key,
        ),
        None => {
            key.extend_from_slice(br#"{"key":"#);
            write_string(&format_key(record)?, &mut key);
            key.push(b'}');
        }
    }
    Some(key)
}
