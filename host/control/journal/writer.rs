//! Writes the journal on a thread of its own, so that a slow or full disk holds up no decision.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::directory::ClosedSegments;
use super::segment::{Writer, encode};
use super::{Directory, Entry, SegmentHeader};
use crate::engine::PolicyArtifact;
use crate::model::{CallRecord, Ejection, Identity};

const QUEUE: usize = 16_384;
/// The queue is also full once policies' queries and answers take this much of it.
const QUEUE_BYTES: usize = 64 << 20;
/// How long the thread lets calls gather, so that the scheduler need not wake it for each.
const LINGER: Duration = Duration::from_millis(5);
/// A segment is full once its calls, the first aside, take `1 / PARTS` of the journal's limit.
const PARTS: u64 = 8;
/// An upper bound on the bytes that a frame takes besides its content.
const FRAME_BYTES: u64 = 64;
/// The shortest and the longest pause after a failed write. Each retry restarts the policy, so the
/// pause doubles every time.
const RETRY: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(3_600));

/// Asks for the active policy to be started afresh, which begins a segment.
type Renew = Arc<dyn Fn() + Send + Sync>;

enum Message {
    Begin(SegmentHeader, Arc<[u8]>),
    Entry(Entry, Queued),
    Gap,
    Flush(Box<dyn FnOnce(bool) + Send>),
}

/// Counts an entry's bytes as queued, until it is dropped.
struct Queued {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl Queued {
    /// Returns `None` if the queue is full.
    fn new(bytes: usize, total: &Arc<AtomicUsize>) -> Option<Self> {
        let before = total.fetch_add(bytes, Ordering::Relaxed);
        Some(Self { bytes, total: total.clone() }).filter(|_| before < QUEUE_BYTES)
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

pub struct Journal {
    messages: SyncSender<Message>,
    queued_bytes: Arc<AtomicUsize>,
    renew: Renew,
    /// Whether a call was lost. The instance's later calls cannot be replayed, so they are not
    /// written.
    has_gap: bool,
    /// The hash of the policy whose calls come now.
    current: Option<String>,
}

struct WriterThread {
    directory: Directory,
    closed: ClosedSegments,
    limit: u64,
    renew: Renew,
    state: State,
    has_lost_calls: bool,
    pause: Duration,
}

enum State {
    /// An instance has begun. Its segment is created at its first call.
    Awaiting(SegmentHeader, Arc<[u8]>),
    Writing(OpenSegment),
    /// Nothing is being written. From this instant on, a fresh instance is asked for.
    Closed(Instant),
}

struct OpenSegment {
    writer: Writer,
    hash: String,
    component_bytes: u64,
    full_at: u64,
    /// The size to which the segment can grow before older ones must be deleted.
    reserved: u64,
}

impl Journal {
    /// Starts the writer's thread. The journal's files take at most `limit` bytes together.
    pub fn start(
        directory: Directory,
        limit: u64,
        renew: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (messages, inbox) = mpsc::sync_channel(QUEUE);
        let renew: Renew = Arc::new(renew);
        let own = renew.clone();
        std::thread::Builder::new().name("journal".into()).spawn(move || {
            let closed = ClosedSegments::read(directory.clone());
            let (state, pause) = (State::Closed(Instant::now()), RETRY.0);
            let (renew, has_lost_calls) = (own, false);
            WriterThread { directory, closed, limit, renew, state, has_lost_calls, pause }
                .run(&inbox);
        })?;
        Ok(Self { messages, queued_bytes: Arc::default(), renew, has_gap: false, current: None })
    }

    pub fn begin(
        &mut self,
        identity: &Identity,
        PolicyArtifact { component, settings }: PolicyArtifact,
    ) {
        self.current = Some(identity.hash.clone());
        let header = SegmentHeader {
            segment: 0,
            release: env!("CARGO_PKG_VERSION").into(),
            identity: identity.clone(),
            settings,
        };
        self.has_gap = (self.has_gap && self.messages.try_send(Message::Gap).is_err())
            || self.messages.try_send(Message::Begin(header, component)).is_err();
    }

    pub fn add_call(&mut self, call: Arc<CallRecord>) {
        self.add(call.policy_bytes(), Entry::Call(call));
    }

    /// Records an ejection, unless the policy failed before it became active and so has no segment.
    pub fn add_ejection(&mut self, ejection: &Ejection) {
        if self.current.take_if(|hash| *hash == ejection.hash).is_some() {
            self.add(0, Entry::Ejection(ejection.at, ejection.fault.clone()));
        }
    }

    fn add(&mut self, bytes: usize, entry: Entry) {
        let send = |queued| self.messages.try_send(Message::Entry(entry, queued)).is_ok();
        if !self.has_gap && !Queued::new(bytes, &self.queued_bytes).is_some_and(send) {
            tracing::warn!("the journal cannot keep up, and will have a gap");
            self.has_gap = true;
        }
        if self.has_gap {
            (self.renew)();
        }
    }

    /// Calls back once all that was added can be read, saying whether calls are being recorded. If
    /// the queue is full, the callback is dropped.
    pub fn flush(&self, then: impl FnOnce(bool) + Send + 'static) {
        let has_gap = self.has_gap;
        let flush = Message::Flush(Box::new(move |is_open| then(is_open && !has_gap)));
        if self.messages.try_send(flush).is_err() {
            tracing::debug!("the journal is too busy to be flushed");
        }
    }
}

impl WriterThread {
    fn run(mut self, inbox: &Receiver<Message>) {
        while let Some(message) = inbox.try_recv().ok().or_else(|| self.rest(inbox)) {
            match message {
                Message::Begin(header, component) => {
                    self.set_state(State::Awaiting(header, component))
                }
                Message::Entry(entry, _queued) => {
                    self.write(&entry).unwrap_or_else(|it| self.fail(&it))
                }
                Message::Gap => self.has_lost_calls = true,
                Message::Flush(then) => {
                    self.flush();
                    then(!matches!(self.state, State::Closed(_)));
                }
            }
        }
    }

    /// Writes out what is buffered, and waits for the next message.
    fn rest(&mut self, inbox: &Receiver<Message>) -> Option<Message> {
        self.flush();
        std::thread::sleep(LINGER);
        inbox.recv().ok()
    }

    fn write(&mut self, entry: &Entry) -> io::Result<()> {
        if let State::Closed(retry) = self.state {
            if retry <= Instant::now() {
                (self.renew)();
            }
            return Ok(());
        }
        let body = encode(entry)?;
        let needed = body.len() as u64 + FRAME_BYTES;
        if let State::Awaiting(header, component) = &self.state {
            self.state = State::Writing(self.open(header.clone(), &component.clone(), needed)?);
        }
        let State::Writing(open) = &mut self.state else { return Ok(()) };
        let size = open.component_bytes + open.writer.bytes + needed;
        if size > self.limit {
            return Err(io::Error::other("it fills too fast; raise `journal_mib`"));
        }
        if size > open.reserved {
            open.reserved = self.limit.min(size + self.limit / (PARTS * PARTS));
            self.closed.shrink_to(self.limit - open.reserved, &open.hash);
        }
        if open.writer.bytes > open.full_at {
            self.pause = RETRY.0;
            (self.renew)();
        }
        open.writer.append(&body)
    }

    fn open(
        &mut self,
        mut header: SegmentHeader,
        component: &[u8],
        first_call: u64,
    ) -> io::Result<OpenSegment> {
        let (hash, component_bytes) = (header.identity.hash.clone(), component.len() as u64);
        let start = encode(&header)?.len() as u64 + FRAME_BYTES + first_call;
        let full_at = start + self.limit / PARTS;
        let room = self.limit.checked_sub(component_bytes + start);
        let Some(room) = room.filter(|&room| room >= self.limit / PARTS) else {
            let mib = (2 * (component_bytes + start)).div_ceil(1 << 20);
            return Err(io::Error::other(format!(
                "this policy and queue need a `journal_mib` of {mib}"
            )));
        };
        self.closed.shrink_to(room, &hash);
        let path = self.directory.component(&hash);
        if !fs::read(&path).is_ok_and(|kept| kept == component) {
            fs::write(path, component)?;
        }
        self.closed.last_number += 1 + u64::from(std::mem::take(&mut self.has_lost_calls));
        header.segment = self.closed.last_number;
        let writer = Writer::create(&self.directory.segment(header.segment), &header)?;
        Ok(OpenSegment { writer, hash, component_bytes, full_at, reserved: self.limit - room })
    }

    fn flush(&mut self) {
        if let State::Writing(open) = &mut self.state
            && let Err(error) = open.writer.flush()
        {
            self.fail(&error);
        }
    }

    fn fail(&mut self, error: &io::Error) {
        tracing::warn!(
            "cannot write the journal in {}, which will have a gap: {error}",
            self.directory.0.display()
        );
        self.set_state(State::Closed(Instant::now() + self.pause));
        (self.has_lost_calls, self.pause) = (true, RETRY.1.min(2 * self.pause));
    }

    fn set_state(&mut self, next: State) {
        if let State::Writing(open) = std::mem::replace(&mut self.state, next) {
            drop(open);
            self.closed.add(self.closed.last_number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_takes_no_more_bytes_until_some_are_written() {
        let total = Arc::default();
        let large = Queued::new(2 * QUEUE_BYTES, &total);
        assert!(large.is_some() && Queued::new(1, &total).is_none());
        drop(large);
        assert!(Queued::new(1, &total).is_some());
        assert_eq!(total.load(Ordering::Relaxed), 0);
    }
}
