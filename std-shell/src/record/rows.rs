//! A pool's events as the rows of a trace file.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Write};

use couloir_core::{EventKind, Extent, ExtentKind, Stream};
use rustix::fs::{FlockOperation, flock};
use rustix::process::{Resource, getrlimit};

use super::note::{Details, Failure, Note};

const HEADER: &[u8] = b"op,id,bytes,stream,couloir-trace-2\n";
const NAME_CHARS: usize = 64;
/// The most that a crash can lose.
const BUFFER_BYTES: u64 = 16 << 10;
/// As many streams as a trace may have. After that their numbers are used again.
const STREAMS: usize = 65_536;

/// A live block, with the numbers that the file has for it and its streams.
struct Block {
    id: u64,
    stream: usize,
    details: Details,
    uses: Vec<usize>,
}

pub(super) struct Rows {
    file: File,
    buffer: Vec<u8>,
    written: u64,
    /// `ulimit -f`. Writing past it would end the program with a signal.
    size_limit: u64,
    /// By address.
    live: HashMap<u64, Block>,
    next_id: u64,
    streams: HashMap<Option<Stream>, usize>,
    /// The number of the set that each stream is being captured into.
    captures: HashMap<Stream, u64>,
    name: String,
}

impl Rows {
    pub(super) fn new(file: File) -> Self {
        Self {
            file,
            buffer: HEADER.to_vec(),
            written: 0,
            size_limit: getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX),
            live: HashMap::new(),
            next_id: 0,
            streams: HashMap::new(),
            captures: HashMap::new(),
            name: String::new(),
        }
    }

    /// Allocates the live blocks. What a private set keeps beside them becomes a block that is freed at once.
    pub(super) fn begin(&mut self, extents: &[Extent]) -> io::Result<()> {
        let mut kept = BTreeMap::new();
        for &Extent { range, kind, set, .. } in extents {
            let set = set.map_or(0, |set| set.number());
            match kind {
                ExtentKind::Live(block) => {
                    let details = Details { set, tag: block.tag.into(), ..Details::NONE };
                    self.add_event(
                        EventKind::Allocated { addr: range.addr, size: block.size, stream: block.stream },
                        details,
                    )?;
                }
                ExtentKind::Free | ExtentKind::Pending if set > 0 => {
                    kept.entry(set).or_insert((range.addr, 0)).1 += range.len
                }
                _ => {}
            }
        }
        kept.into_iter().try_for_each(|(set, (addr, size))| {
            self.add_event(
                EventKind::Allocated { addr, size, stream: None },
                Details { set, ..Details::NONE },
            )?;
            self.add_event(EventKind::Freed { addr }, Details::NONE)
        })
    }

    /// The `details` count only for an allocation.
    pub(super) fn add_event(&mut self, event: EventKind, details: Details) -> io::Result<()> {
        match event {
            EventKind::Allocated { addr, size, stream } => {
                let (details, stream) = (self.with_capture(details, stream), self.stream(stream));
                self.allocate(addr, size, stream, details)?;
            }
            EventKind::Freed { addr } => _ = self.free(addr)?,
            EventKind::Resized { addr, size } => {
                if let Some(Block { stream, details, .. }) = self.free(addr)? {
                    self.allocate(addr, size, stream, details)?;
                }
            }
            EventKind::Used { addr, stream } => self.use_on(addr, stream)?,
            EventKind::AllFinished => return self.add_note(Note::Step),
            _ => {}
        }
        self.write_if_due()
    }

    pub(super) fn add_note(&mut self, note: Note) -> io::Result<()> {
        match note {
            Note::Step => return writeln!(self.buffer, "step,,,,").and_then(|()| self.write_unfinished()),
            // The program may not outlive it, so the whole row goes out now.
            Note::Failure(failure) => {
                return self.fail(&failure).and_then(|()| self.write(self.buffer.len()));
            }
            Note::Name(name) => {
                let plain = |c: char| if c.is_alphanumeric() || "-_.:".contains(c) { c } else { '_' };
                self.name = name.chars().take(NAME_CHARS).map(plain).collect();
            }
            Note::Capture(stream, Some(set)) => _ = self.captures.insert(stream, set.number()),
            Note::Capture(stream, None) => _ = self.captures.remove(&stream),
            Note::Release(set) => writeln!(self.buffer, "release,{},,,", set.number())?,
            Note::Withdrawal { addr, stream, waiter } => self.withdraw(addr, stream, waiter)?,
        }
        self.write_if_due()
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        let written = self.write(self.buffer.len());
        // A forked child shares the lock, and would keep it after we close the file.
        let _ = flock(&self.file, FlockOperation::Unlock);
        written
    }

    fn allocate(&mut self, addr: u64, size: u64, stream: usize, details: Details) -> io::Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        self.live.insert(addr, Block { id, stream, details, uses: Vec::new() });
        write!(self.buffer, "alloc,{id},{size},{stream},")?;
        self.end_request(details, &[])
    }

    fn free(&mut self, addr: u64) -> io::Result<Option<Block>> {
        let Some(block) = self.live.remove(&addr) else { return Ok(None) };
        writeln!(self.buffer, "free,{},,,", block.id).map(|()| Some(block))
    }

    fn use_on(&mut self, addr: u64, stream: Stream) -> io::Result<()> {
        let stream = self.stream(Some(stream));
        let Some(block) = self.live.get_mut(&addr) else { return Ok(()) };
        if !block.uses.contains(&stream) {
            block.uses.push(stream);
        }
        writeln!(self.buffer, "use,{},,{stream},", block.id)
    }

    /// The use passes to `waiter`. A block that is already freed has no id any more, and stays in use.
    fn withdraw(&mut self, addr: u64, stream: Stream, waiter: Stream) -> io::Result<()> {
        let [from, to] = [stream, waiter].map(|stream| self.streams.get(&Some(stream)).copied());
        let Some((block, from)) = self.live.get_mut(&addr).zip(from).filter(|_| stream != waiter) else {
            return Ok(());
        };
        let Some(index) = block.uses.iter().position(|&used| used == from) else { return Ok(()) };
        block.uses.swap_remove(index);
        writeln!(self.buffer, "withdraw,{},,{from},", block.id)?;
        if to == Some(block.stream) { Ok(()) } else { self.use_on(addr, waiter) }
    }

    fn fail(
        &mut self,
        &Failure { request, held, peak_held, pending, free, outside }: &Failure,
    ) -> io::Result<()> {
        let (details, stream) =
            (self.with_capture(Details::of(request), request.stream()), self.stream(request.stream()));
        write!(self.buffer, "fail,,{},{stream},", request.size())?;
        let state = [
            ("held", Some(held)),
            ("peak_held", Some(peak_held)),
            ("pending", Some(pending)),
            ("free", free),
            ("outside", Some(outside)),
        ];
        self.end_request(details, &state)
    }

    /// Writes the last cell of a request's row.
    fn end_request(
        &mut self,
        Details { align, set, tag }: Details,
        state: &[(&str, Option<u64>)],
    ) -> io::Result<()> {
        let options = [("align", (align > 1).then_some(align)), ("set", (set > 0).then_some(set))];
        for (key, value) in options.iter().chain(state) {
            value.map_or(Ok(()), |value| write!(self.buffer, "{key}={value} "))?;
        }
        match (&*self.name, tag) {
            ("", 0) => _ = self.buffer.pop_if(|last| *last == b' '),
            (name, 0) => write!(self.buffer, "tag={name}")?,
            ("", tag) => write!(self.buffer, "tag={tag}")?,
            (name, tag) => write!(self.buffer, "tag={name}/{tag}")?,
        }
        writeln!(self.buffer)
    }

    /// A request that names no set comes from that of its stream's capture.
    fn with_capture(&self, details: Details, stream: Option<Stream>) -> Details {
        let captured = stream.filter(|_| details.set == 0).and_then(|stream| self.captures.get(&stream));
        Details { set: captured.copied().unwrap_or(details.set), ..details }
    }

    fn stream(&mut self, stream: Option<Stream>) -> usize {
        if self.streams.len() == STREAMS && !self.streams.contains_key(&stream) {
            self.streams.clear();
        }
        let next = self.streams.len();
        *self.streams.entry(stream).or_insert(next)
    }

    /// The buffer grows with the file, so that a crash leaves most of even a short recording.
    fn write_if_due(&mut self) -> io::Result<()> {
        if self.buffer.len() as u64 > BUFFER_BYTES.min(self.written / 16) {
            self.write_unfinished()
        } else {
            Ok(())
        }
    }

    /// Keeps back the last cell, so that a file ends in the middle of a row until it is finished. That is how a
    /// reader knows that a crash cut it short.
    fn write_unfinished(&mut self) -> io::Result<()> {
        self.write(self.buffer.iter().rposition(|&byte| byte == b',').unwrap_or(0))
    }

    fn write(&mut self, length: usize) -> io::Result<()> {
        self.written += length as u64;
        if self.written > self.size_limit {
            return Err(rustix::io::Errno::FBIG.into());
        }
        self.file.write_all(&self.buffer[..length])?;
        self.buffer.drain(..length);
        Ok(())
    }
}
