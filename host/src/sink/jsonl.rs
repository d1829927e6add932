//! The `jsonl` sink: one event per line, in Debezium's envelope.
//!
//! A regular file is written before the commit, without an outbox. The reader of a pipe or a terminal can block a write
//! indefinitely, so those events go through the outbox to `JsonlPipe`.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Error, Result, anyhow};
use rowmill_core::buffer::clear_buffer;
use rowmill_core::error::lock;
use rowmill_core::ids::SinkKey;
use rowmill_core::outbox::{OperationBuffer, Outbox, OutboxId};
use rowmill_core::record::Record;
use rowmill_core::sink::{ChangelogWriter, EventHeader, EventKind, SyncTask};
use rowmill_core::sink_handle::SinkOutput;
use rustix::fs::{Advice, fadvise};
use schemars::JsonSchema;
use serde::Deserialize;

use super::envelope::{EVENT_START, Envelope, get_operation_code};
use super::event_buffer::EventBuffer;
use super::jsonl_pipe::JsonlPipe;
use super::queued_changelog::{EventFormat, open_queued_changelog};
use crate::check::SinkCheck;
use crate::config::{Diagnostics, FileOrStdio, Section, SettingsStruct, SpannedString};
use crate::sink::{OpenSink, SinkConnector, SinkContext, SinkError, SinkType};

/// The capacity of the queues between the threads, so that one can continue while another waits for CPU or disk.
const QUEUE_CAPACITY: usize = 8;
/// `EventFile::write` blocks until a larger batch is written, which bounds the queues' memory.
const LARGE_BATCH_BYTES: usize = 512 << 10;
/// This many bytes at the end of the file stay in the page cache, for readers that tail the file.
const CACHED_TAIL_BYTES: u64 = 64 << 20;
/// The read size of the backward search for the last newline.
const SCAN_BLOCK_BYTES: usize = 64 << 10;

pub const SINK_TYPE: SinkType = SinkType {
    names: &["jsonl"],
    settings: &[SettingsStruct::of::<RawSettings>()],
    validate: validate_settings,
};

#[derive(Deserialize, JsonSchema)]
struct RawSettings {
    /// A file, or - for standard output.
    #[schemars(required)]
    path: Option<SpannedString>,
}

struct JsonlSink {
    path: FileOrStdio,
}

fn validate_settings(section: &Section<'_>, diagnostics: &mut Diagnostics) -> Option<Arc<dyn SinkConnector>> {
    let settings: RawSettings = section.read(diagnostics)?;
    let path = diagnostics.require_setting(section.kind, "path", &settings.path)?;
    Some(Arc::new(JsonlSink { path: diagnostics.parse_file_or_stdio(path)? }))
}

impl SinkConnector for JsonlSink {
    fn get_type_name(&self) -> &'static str {
        "jsonl"
    }

    fn is_changelog(&self) -> bool {
        true
    }

    fn open(&self, context: &SinkContext<'_>, key: &SinkKey) -> Result<OpenSink> {
        // An earlier run may have queued events for a pipe, which precede the events of this run.
        let has_queued_events =
            Outbox::open(context.backend, OutboxId::Sink(key))?.get_undelivered_count() > 0;
        if has_queued_events || can_block(&self.path)? {
            let path = self.path.clone();
            let pipe = JsonlPipe::spawn(describe_output(&path), move || open_output(&path))?;
            return open_queued_changelog(context, key, EventFormat::LINES, pipe);
        }
        let writer = FileWriter {
            pipeline_name: context.pipeline_name.to_owned(),
            file: Arc::new(EventFile::open(&self.path)?),
            envelope: Arc::default(),
            events: EventBuffer::default(),
            needs_sync: false,
        };
        Ok(OpenSink { output: SinkOutput::DirectChangelog(Box::new(writer)), delivery: None })
    }

    fn check(&self, _: &mut SinkCheck<'_>) -> Result<(), SinkError> {
        if let FileOrStdio::File(path) = &self.path
            && (path.is_dir() || path.ancestors().skip(1).any(|parent| parent.is_file()))
        {
            return Err(SinkError::Fatal(anyhow!(
                "cannot write to {}; `path` must name a file inside a directory",
                path.display()
            )));
        }
        Ok(())
    }
}

fn describe_output(path: &FileOrStdio) -> String {
    match path {
        FileOrStdio::Stdio => "standard output".to_owned(),
        FileOrStdio::File(path) => path.display().to_string(),
    }
}

/// Opens `path` for appending. Blocks while a FIFO has no reader.
fn open_output(path: &FileOrStdio) -> Result<File> {
    let FileOrStdio::File(path) = path else {
        return Ok(std::io::stdout().as_fd().try_clone_to_owned()?.into());
    };
    if let Some(directory) = path.parent() {
        std::fs::create_dir_all(directory)?;
    }
    let file = File::options().append(true).create(true).open(path)?;
    if file.metadata()?.is_file() {
        repair_last_line(&File::open(path)?, &file)?;
    }
    Ok(file)
}

/// Whether `path` is a pipe, a socket or a terminal.
fn can_block(path: &FileOrStdio) -> Result<bool> {
    let metadata = match path {
        FileOrStdio::Stdio => open_output(path)?.metadata(),
        FileOrStdio::File(path) => path.metadata(),
    };
    let Ok(file_type) = metadata.map(|metadata| metadata.file_type()) else { return Ok(false) };
    let is_terminal = file_type.is_char_device() && open_output(path).is_ok_and(|file| file.is_terminal());
    Ok(file_type.is_fifo() || file_type.is_socket() || is_terminal)
}

/// Writes events to the file before their commit, so a crash may duplicate events but never loses them.
struct FileWriter {
    pipeline_name: String,
    file: Arc<EventFile>,
    envelope: Arc<Envelope>,
    events: EventBuffer,
    needs_sync: bool,
}

impl ChangelogWriter for FileWriter {
    fn set_header(&mut self, header: &EventHeader<'_>) {
        self.envelope = Arc::new(Envelope::new(&self.pipeline_name, header));
    }

    fn write_event(
        &mut self,
        kind: EventKind,
        before: Option<&Record>,
        after: Option<&Record>,
        operations: &mut OperationBuffer,
    ) {
        self.events.push(&self.envelope, get_operation_code(kind), [before, after]);
        if self.events.is_full() {
            self.flush(operations);
        }
    }

    fn write_identity(&self, record: &Record, output: &mut Vec<u8>) {
        self.envelope.write_line_identity(record, output);
    }

    fn has_buffered_events(&self) -> bool {
        !self.events.is_empty()
    }

    fn flush(&mut self, _: &mut OperationBuffer) {
        if self.has_buffered_events() {
            self.file.write(&mut self.events);
            self.needs_sync = true;
        }
    }

    fn take_sync_task(&mut self) -> Option<SyncTask> {
        let file = std::mem::take(&mut self.needs_sync).then(|| Arc::clone(&self.file))?;
        Some(Box::new(move || file.sync()))
    }
}

/// One thread serializes events and another writes the lines, while the engine produces the next events.
struct EventFile {
    tasks: SyncSender<Task<EventBuffer>>,
    /// The file to sync. `None` for a device such as `/dev/null`.
    regular_file: Option<Arc<File>>,
    free_buffers: Mutex<Receiver<EventBuffer>>,
    name: String,
}

enum Task<T> {
    Write(T),
    /// Requests the result of all earlier writes.
    Flush(SyncSender<Result<(), String>>),
}

fn serialize_events(
    tasks: Receiver<Task<EventBuffer>>,
    free_event_buffers: &SyncSender<EventBuffer>,
    file: Arc<File>,
) -> Result<()> {
    let (write_sender, write_receiver) = sync_channel(QUEUE_CAPACITY);
    let (free_line_sender, free_line_receiver) = sync_channel(QUEUE_CAPACITY);
    std::thread::Builder::new()
        .name("event-file".into())
        .spawn(move || write_lines(&file, write_receiver, &free_line_sender))?;
    for task in tasks {
        let write_task = match task {
            Task::Write(mut events) => {
                let mut lines = free_line_receiver
                    .try_iter()
                    .find(|lines: &Vec<u8>| lines.capacity() <= 2 * LARGE_BATCH_BYTES)
                    .unwrap_or_default();
                events.drain_into(&mut lines);
                let _ = free_event_buffers.try_send(events);
                Task::Write(lines)
            }
            Task::Flush(reply_sender) => Task::Flush(reply_sender),
        };
        write_sender.send(write_task)?;
    }
    Ok(())
}

/// Writes the queued lines. After a failure, later writes are skipped and each `Task::Flush` receives the error.
fn write_lines(mut file: &File, tasks: Receiver<Task<Vec<u8>>>, free_line_buffers: &SyncSender<Vec<u8>>) {
    let mut write_result = Ok(());
    for task in tasks {
        match task {
            Task::Write(mut lines) => {
                if write_result.is_ok() {
                    write_result = file.write_all(&lines).map_err(|error| error.to_string());
                }
                clear_buffer(&mut lines);
                let _ = free_line_buffers.try_send(lines);
            }
            Task::Flush(reply_sender) => {
                let _ = reply_sender.send(write_result.clone());
            }
        }
    }
}

impl EventFile {
    fn open(path: &FileOrStdio) -> Result<Self> {
        let name = describe_output(path);
        let file = open_output(path).with_context(|| format!("cannot write to {name}"))?;
        let (task_sender, task_receiver) = sync_channel(QUEUE_CAPACITY);
        let (free_buffer_sender, free_buffer_receiver) = sync_channel(QUEUE_CAPACITY + 2);
        let file = Arc::new(file);
        let regular_file = file.metadata()?.is_file().then(|| Arc::clone(&file));
        std::thread::Builder::new()
            .name("event-lines".into())
            .spawn(move || serialize_events(task_receiver, &free_buffer_sender, file))?;
        Ok(Self { tasks: task_sender, regular_file, free_buffers: free_buffer_receiver.into(), name })
    }

    /// Blocks until all queued events are written.
    fn flush(&self) -> Result<()> {
        let (reply_sender, reply_receiver) = sync_channel(1);
        let _ = self.tasks.send(Task::Flush(reply_sender));
        reply_receiver.recv()?.map_err(Error::msg)
    }

    /// Queues `events` and replaces it with an empty buffer. The next `sync` reports a write error.
    fn write(&self, events: &mut EventBuffer) {
        let is_large = events.get_byte_count() > LARGE_BATCH_BYTES;
        let _ = self.tasks.send(Task::Write(std::mem::take(events)));
        if is_large {
            let _ = self.flush();
        }
        let free_buffers = lock(&self.free_buffers);
        // The allocator is slow to reuse memory that another thread frees, so large records are dropped here.
        let free_buffer =
            if is_large { free_buffers.try_iter().last() } else { free_buffers.try_recv().ok() };
        *events = free_buffer.unwrap_or_default();
        events.trim_record_pool();
    }

    /// Makes all queued events durable. Must be called before their source offset is committed.
    fn sync(&self) -> Result<()> {
        let result = self.flush().and_then(|()| self.regular_file.as_deref().map_or(Ok(()), sync_file));
        result.with_context(|| format!("cannot write to {}", self.name))
    }
}

/// Syncs `file` and evicts its older pages from the page cache. The kernel reuses those pages faster than it
/// allocates new ones, and a large file would otherwise evict the state store's pages.
fn sync_file(file: &File) -> Result<()> {
    file.sync_data()?;
    let evicted_length = NonZeroU64::new(file.metadata()?.len().saturating_sub(CACHED_TAIL_BYTES));
    if evicted_length.is_some() {
        let _ = fadvise(file, 0, evicted_length, Advice::DontNeed);
    }
    Ok(())
}

/// Truncates a partial event left by a crash; the event is written again. Any other unterminated last line is
/// kept and gets a newline.
fn repair_last_line(reader: &File, mut writer: &File) -> Result<()> {
    let length = reader.metadata()?.len();
    let mut line_start = length;
    let mut block = vec![0; SCAN_BLOCK_BYTES];
    while line_start > 0 {
        let block = &mut block[..usize::try_from(line_start.min(SCAN_BLOCK_BYTES as u64))?];
        line_start -= block.len() as u64;
        reader.read_exact_at(block, line_start)?;
        if let Some(newline) = block.iter().rposition(|&byte| byte == b'\n') {
            line_start += newline as u64 + 1;
            break;
        }
    }
    let line_prefix = &mut block[..EVENT_START.len().min(usize::try_from(length - line_start)?)];
    reader.read_exact_at(line_prefix, line_start)?;
    if line_prefix.is_empty() {
        return Ok(());
    }
    if EVENT_START.starts_with(line_prefix) {
        writer.set_len(line_start)?;
    } else {
        writer.write_all(b"\n")?;
    }
    Ok(())
}
