//! The rows of any table: couloir's own format, or a profiler's.

use std::io::{self, ErrorKind, Read};

use couloir::format_size;
use csv::{ByteRecord, ReaderBuilder};

use super::{Fault, limits};

/// A row that has a value in some cell.
#[derive(Clone, Default)]
pub(super) struct Row {
    cells: ByteRecord,
    /// The line on which it begins.
    pub(super) line: u64,
    /// Whether the file ends in it, with no line end.
    pub(super) is_unfinished: bool,
}

impl Row {
    pub(super) fn width(&self) -> usize {
        self.cells.len()
    }

    /// A cell without the spaces around it; empty past the end of the row.
    pub(super) fn cell(&self, column: usize) -> &[u8] {
        self.cells.get(column).unwrap_or_default().trim_ascii()
    }

    /// The columns that have this title. Spreadsheets and data frames change letter case and punctuation.
    pub(super) fn find<'a>(&'a self, title: &'a str) -> impl Iterator<Item = usize> + 'a {
        (0..self.width()).filter(|&column| letters(self.cell(column)).eq(letters(title.as_bytes())))
    }

    pub(super) fn has_all(&self, titles: &[&str]) -> bool {
        titles.iter().all(|title| self.find(title).next().is_some())
    }

    /// The width without the empty cells at the end.
    fn filled_width(&self) -> usize {
        (0..self.width()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |last| last + 1)
    }
}

/// A title in lower case, with no spaces or punctuation.
pub(super) fn letters(title: &[u8]) -> impl Iterator<Item = u8> {
    let counts = |byte: &u8| !byte.is_ascii_punctuation() && !byte.is_ascii_whitespace();
    title.iter().map(u8::to_ascii_lowercase).filter(counts)
}

/// The warning for a file that stops in the middle of a row.
pub(super) fn cut_short(line: u64) -> String {
    format!("line {line}: the file is cut short here; the rows before it are read")
}

/// Whether a row may leave out its empty cells at the end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ShortRows {
    Allowed,
    Refused,
}

pub(super) struct Table<'a> {
    reader: csv::Reader<Source<'a>>,
    row: Row,
    /// The line at which compressed data stopped before its end.
    cut: Option<u64>,
}

impl<'a> Table<'a> {
    pub(super) fn new(text: impl Read + 'a, separator: u8) -> Self {
        let source = Source { text: Box::new(text), last: 0, passed: 0, allowed: 0, has_ended: false };
        let mut builder = ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true).buffer_capacity(1 << 16);
        Self { reader: builder.from_reader(source), row: Row::default(), cut: None }
    }

    /// The latest row.
    pub(super) fn row(&self) -> &Row {
        &self.row
    }

    /// Moves to the next row that is not blank, if there is one.
    pub(super) fn advance(&mut self) -> Result<bool, Fault> {
        let first = self.reader.position().line();
        loop {
            let start = self.reader.position().clone();
            self.reader.get_mut().allowed = start.byte() + limits::ROW_BYTES + 1;
            let outcome = self.reader.read_byte_record(&mut self.row.cells);
            let (line, source) = (self.reader.position().line(), self.reader.get_ref());
            if line - first > limits::BLANK_LINES {
                let cause = format!("past the limit of {} lines with no event", limits::BLANK_LINES);
                return Err(Fault::at(first, cause));
            }
            match outcome {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) if is_cut(&error) => {
                    self.cut = Some(line);
                    return Ok(false);
                }
                Err(error) => return Err(Fault::at(start.line(), error.to_string())),
            }
            // The parser's own position for a row is that of any empty lines before it.
            let inner_ends = memchr::memchr_iter(b'\n', self.row.cells.as_slice()).count() as u64;
            self.row.is_unfinished = source.has_ended;
            self.row.line = line - inner_ends - u64::from(!source.has_ended);
            if source.has_ended && matches!(source.last, b'\r' | b'\n') {
                return Err(Fault::at(self.row.line, "a quote is opened and never closed"));
            }
            if self.row.cells.iter().any(|cell| !cell.trim_ascii().is_empty()) {
                return Ok(true);
            }
        }
    }

    /// Visits each row below the latest, which is the header. Returns a warning if the last one is cut short.
    pub(super) fn for_each_row(
        mut self,
        short_rows: ShortRows,
        mut visit: impl FnMut(&Row) -> Result<(), String>,
    ) -> Result<Option<String>, Fault> {
        let (width, titled) = (self.row.width(), self.row.filled_width());
        // Once some row has been short, a short last row is no sign of a crash.
        let mut is_ragged = false;
        while self.advance()? {
            let (row, is_short) = (&self.row, self.row.width() < titled);
            if is_short && row.is_unfinished && !is_ragged {
                return Ok(Some(cut_short(row.line)));
            }
            is_ragged |= is_short;
            let is_long = row.width() > width && row.filled_width() > width;
            let outcome = if is_long || (is_short && short_rows == ShortRows::Refused) {
                Err(format!("the row has {} cells, but the header has {titled}", row.width()))
            } else if row.line > limits::LINES {
                Err(format!("past the limit of {} lines", limits::LINES))
            } else {
                visit(row)
            };
            outcome.map_err(|cause| Fault::at(row.line, cause))?;
        }
        Ok(self.cut.map(cut_short))
    }
}

fn is_cut(error: &csv::Error) -> bool {
    matches!(error.kind(), csv::ErrorKind::Io(error) if error.kind() == ErrorKind::UnexpectedEof)
}

/// Feeds the parser, which by itself would keep a row of any length, and count only LF as a line end.
struct Source<'a> {
    text: Box<dyn Read + 'a>,
    /// The latest byte of `text`.
    last: u8,
    /// How many bytes the parser has had, and how many it may have before its row ends.
    passed: u64,
    allowed: u64,
    has_ended: bool,
}

impl Read for Source<'_> {
    /// Gives each CR and CRLF as one LF.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.passed >= self.allowed {
            let limit = format_size(limits::ROW_BYTES);
            return Err(io::Error::other(format!(
                "the row is longer than the limit of {limit}, or a quote is opened and never closed"
            )));
        }
        let mut kept = 0;
        while kept == 0 && !self.has_ended {
            let count = (&mut self.text).take(self.allowed - self.passed).read(buffer)?;
            self.has_ended = count == 0;
            for index in 0..count {
                let byte = buffer[index];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from((self.last, byte) != (b'\r', b'\n'));
                self.last = byte;
            }
        }
        self.passed += kept as u64;
        Ok(kept)
    }
}
