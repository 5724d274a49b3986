//! A value that processes share through a file of changes. Each keeps a copy, and replays what it has missed.
//!
//! A change counts only once the header covers it, so a writer that is killed leaves the value whole.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

const HEADER_LEN: u64 = 24;
/// How far past twice its last snapshot a file grows before a new snapshot replaces it.
const SLACK: u64 = 256 << 10;

pub(crate) trait Replica: Default {
    fn apply(&mut self, changes: &[u8]);
    /// The changes that make this value from the default one.
    fn snapshot(&self) -> Vec<u8>;
}

pub(crate) fn put_words(bytes: &mut Vec<u8>, words: &[u64]) {
    bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
}

pub(crate) fn take_words<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let (words, _) = bytes.split_off(..8 * N)?.as_chunks();
    Some(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
}

#[derive(Clone, Copy, Default)]
struct Header {
    /// How many snapshots have replaced the file.
    generation: u64,
    len: u64,
    snapshot_len: u64,
}

impl Header {
    fn read(file: &File) -> io::Result<Self> {
        // Where no header has been written, the file is empty or has zeros.
        let mut bytes = [0; HEADER_LEN as usize];
        file.read_at(&mut bytes, 0)?;
        let [generation, len, snapshot_len] = take_words(&mut &bytes[..]).expect("a header is three words");
        Ok(Self { generation, len, snapshot_len })
    }

    fn write(self, file: &File) -> io::Result<()> {
        let mut bytes = Vec::new();
        put_words(&mut bytes, &[self.generation, self.len, self.snapshot_len]);
        file.write_all_at(&bytes, 0)
    }
}

/// Its methods need the card's lock.
pub(crate) struct Journal<T> {
    path: PathBuf,
    seen: Header,
    pub(crate) value: T,
}

impl<T: Replica> Journal<T> {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, seen: Header::default(), value: T::default() }
    }

    /// Brings `value` up to date. The file is opened each time, as there may be more journals than descriptors.
    pub(crate) fn catch_up(&mut self) -> io::Result<File> {
        let file = super::open(&self.path)?;
        let header = Header::read(&file)?;
        if header.generation != self.seen.generation || header.len < self.seen.len {
            self.forget();
        }
        let mut changes = vec![0; (header.len - self.seen.len) as usize];
        file.read_exact_at(&mut changes, HEADER_LEN + self.seen.len)?;
        self.value.apply(&changes);
        self.seen = header;
        Ok(file)
    }

    /// Publishes changes that have been made to `value` since `catch_up` gave the file.
    pub(crate) fn publish(&mut self, file: &File, changes: &[u8]) -> io::Result<()> {
        let written = match changes.len() as u64 {
            0 => Ok(()),
            more if self.seen.len + more > 2 * self.seen.snapshot_len + SLACK => self.replace_file(),
            _ => self.append(file, changes),
        };
        written.inspect_err(|_| self.forget())
    }

    fn forget(&mut self) {
        (self.seen, self.value) = Default::default();
    }

    fn append(&mut self, file: &File, changes: &[u8]) -> io::Result<()> {
        file.write_all_at(changes, HEADER_LEN + self.seen.len)?;
        self.seen.len += changes.len() as u64;
        self.seen.write(file)
    }

    fn replace_file(&mut self) -> io::Result<()> {
        // All journals use one name for this, so killed writers leave at most one such file.
        let (draft, snapshot) = (self.path.with_file_name("draft"), self.value.snapshot());
        self.seen =
            Header { generation: self.seen.generation + 1, len: 0, snapshot_len: snapshot.len() as u64 };
        self.append(&File::create(&draft)?, &snapshot)?;
        std::fs::rename(draft, &self.path)
    }
}
