//! A pool's events as the rows of a trace file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};

use couloir_core::{EventKind, Stream};
use rustix::fs::{FlockOperation, flock};
use rustix::process::{Resource, getrlimit};

const HEADER: &[u8] = b"op,id,bytes,stream\n";
/// The most that a crash can lose.
const BUFFER_BYTES: u64 = 16 << 10;
/// As many streams as a trace may have. After that their numbers are used again.
const STREAMS: usize = 65_536;

pub(super) struct Rows {
    file: File,
    buffer: Vec<u8>,
    written: u64,
    /// `ulimit -f`. Writing past it would end the program with a signal.
    size_limit: u64,
    /// The id and stream number of each live block, by address.
    live: HashMap<u64, (u64, usize)>,
    next_id: u64,
    streams: HashMap<Option<Stream>, usize>,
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
        }
    }

    pub(super) fn add(&mut self, event: EventKind) -> io::Result<()> {
        match event {
            EventKind::Allocated { addr, size, stream } => {
                let stream = self.stream(stream);
                self.allocate(addr, size, stream)?;
            }
            EventKind::Freed { addr } => _ = self.free(addr)?,
            EventKind::Resized { addr, size } => {
                if let Some(stream) = self.free(addr)? {
                    self.allocate(addr, size, stream)?;
                }
            }
            EventKind::Used { addr, stream } => {
                if let Some(&(id, _)) = self.live.get(&addr) {
                    let stream = self.stream(Some(stream));
                    writeln!(self.buffer, "use,{id},,{stream}")?;
                }
            }
            EventKind::AllFinished => {
                self.buffer.extend_from_slice(b"step,,,\n");
                return self.write_unfinished();
            }
            _ => {}
        }
        // The buffer grows with the file, so that a crash leaves most of even a short recording.
        if self.buffer.len() as u64 > BUFFER_BYTES.min(self.written / 16) {
            self.write_unfinished()?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        let written = self.write(self.buffer.len());
        // A forked child shares the lock, and would keep it after we close the file.
        let _ = flock(&self.file, FlockOperation::Unlock);
        written
    }

    fn allocate(&mut self, addr: u64, size: u64, stream: usize) -> io::Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        self.live.insert(addr, (id, stream));
        writeln!(self.buffer, "alloc,{id},{size},{stream}")
    }

    /// Returns the number of the block's stream.
    fn free(&mut self, addr: u64) -> io::Result<Option<usize>> {
        let Some((id, stream)) = self.live.remove(&addr) else { return Ok(None) };
        writeln!(self.buffer, "free,{id},,").map(|()| Some(stream))
    }

    fn stream(&mut self, stream: Option<Stream>) -> usize {
        if self.streams.len() == STREAMS && !self.streams.contains_key(&stream) {
            self.streams.clear();
        }
        let next = self.streams.len();
        *self.streams.entry(stream).or_insert(next)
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
