//! Tells what a file is from its content, and undoes its compression and text encoding.

use std::io::{self, Cursor, Read};

use couloir::format_size;
use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;

use super::{Fault, limits};

/// A stream whose first bytes can be looked at before it is read.
pub(super) struct Input<'a>(io::Chain<Cursor<Vec<u8>>, Box<dyn Read + 'a>>);

impl<'a> Input<'a> {
    fn new(mut source: impl Read + 'a, length: u64) -> io::Result<Self> {
        let mut head = Vec::new();
        let rest: Box<dyn Read> = match (&mut source).take(length).read_to_end(&mut head) {
            Err(error) if head.is_empty() => return Err(error),
            Err(error) => Box::new(Failing(Some(error))),
            Ok(_) => Box::new(source),
        };
        Ok(Self(Cursor::new(head).chain(rest)))
    }

    pub(super) fn is_pickle(&self) -> bool {
        self.head().starts_with(&[PICKLE])
    }

    pub(super) fn head(&self) -> &[u8] {
        self.0.get_ref().0.get_ref()
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

/// Gives an error that was met while looking ahead, once the reader gets that far.
struct Failing(Option<io::Error>);

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

/// How much of a file is looked at to tell what it is.
const MAGIC_BYTES: u64 = 512;

const PICKLE: u8 = 0x80;
const GZIP: &[u8] = b"\x1f\x8b";
/// A tar archive has its mark after the name and the owner of its first file.
const TAR: (usize, &[u8]) = (257, b"ustar");

const OLD_PICKLE: &str = "a pickle of protocol 0 or 1: write it with protocol 2 or later, as Python 3 does";

/// Files that people bring by mistake, and what to tell them.
const OTHER_FORMATS: [(&[u8], &str); 13] = [
    (b"(dp0", OLD_PICKLE),
    (b"}q\0", OLD_PICKLE),
    (GZIP, "compressed twice: run gunzip on it once"),
    (b"PK\x03\x04", "a zip archive, a workbook or a torch.save file: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"\xfd7zXZ", "compressed with xz: pipe it in with `xz -dc FILE | couloir replay -`"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: pipe it in with `zstd -dc FILE | couloir replay -`"),
    (b"BZh", "compressed with bzip2: pipe it in with `bzip2 -dc FILE | couloir replay -`"),
    (
        b"SQLite f",
        "an SQLite database: from Ascend's profiler bring operator_memory.csv (export_type \"text\"), and from \
        memscope bring memscope_dump_*.csv (data_format \"csv\")",
    ),
    (b"version https://git-lfs", "a Git LFS pointer: fetch the file with `git lfs pull`"),
    (b"PAR1", "a Parquet file: save it as CSV"),
    (b"ARROW1", "an Arrow file: save it as CSV"),
    (b"\xff\xfe\0\0", "UTF-32 text: save it as UTF-8"),
];

pub(super) fn decompress<'a>(source: impl Read + 'a) -> Result<Input<'a>, Fault> {
    let mut input = Input::new(source, MAGIC_BYTES)?;
    if input.head().starts_with(GZIP) {
        // `Take` is here to count the compressed bytes.
        let inflate = Inflate {
            decoder: MultiGzDecoder::new(input.take(u64::MAX)),
            produced: 0,
            lines: 0,
            allowance: limits::GZIP_ALLOWANCE,
        };
        input = Input::new(inflate, MAGIC_BYTES)?;
    }
    if input.head().is_empty() {
        return Err("the file is empty".into());
    }
    // A trace's own text could have those letters there, but no zero byte.
    if input
        .head()
        .split_at_checked(TAR.0)
        .is_some_and(|(name, rest)| name.contains(&0) && rest.starts_with(TAR.1))
    {
        return Err("this is a tar archive: unpack it, and name the file or the profiler's folder".into());
    }
    match OTHER_FORMATS.iter().find(|(magic, _)| input.head().starts_with(magic)) {
        Some((_, advice)) => Err(format!("this is {advice}").into()),
        None => Ok(input),
    }
}

/// A gzip decoder that refuses a bomb. Data that ends early gives `UnexpectedEof`.
struct Inflate<'a> {
    decoder: MultiGzDecoder<io::Take<Input<'a>>>,
    produced: u64,
    lines: u64,
    allowance: u64,
}

impl Read for Inflate<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.decoder.read(buffer))
            .map_err(|error| io::Error::new(error.kind(), format!("the gzip data is damaged: {error}")))?;
        if self.produced == 0 && buffer[..count].starts_with(&[PICKLE]) {
            self.allowance = limits::GZIP_PICKLE_ALLOWANCE;
        }
        self.produced += count as u64;
        let consumed = u64::MAX - self.decoder.get_ref().limit();
        let ends = |end| memchr::memchr_iter(end, &buffer[..count]).count() as u64;
        self.lines += ends(b'\n').max(ends(b'\r'));
        let is_large = self.produced > self.allowance || self.lines > limits::GZIP_LINE_ALLOWANCE;
        if is_large && self.produced / limits::GZIP_RATIO > consumed {
            return Err(io::Error::other(format!(
                "the gzip data has expanded to {}, past the limit of {} times its size; if it is genuine, unpack it first",
                format_size(self.produced),
                limits::GZIP_RATIO,
            )));
        }
        Ok(count)
    }
}

/// The input without its byte-order mark, and in UTF-8 if the mark says UTF-16.
pub(super) fn text<'a>(input: Input<'a>) -> io::Result<Input<'a>> {
    Input::new(DecodeReaderBytes::new(input), limits::HEAD_BYTES)
}
