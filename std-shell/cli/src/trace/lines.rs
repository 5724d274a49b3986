//! Lines of bounded length with any line end, and their cells.

use std::io::{BufRead, ErrorKind};

use couloir::format_size;
use csv_core::ReadRecordResult;

use super::{Fault, cell, limits};

/// How a line ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Newline,
    EndOfFile,
    /// The compressed data stops here, before its end.
    Cut,
}

pub(super) struct Lines<R> {
    source: R,
    after_cr: bool,
    /// The current line, without its end.
    pub(super) text: Vec<u8>,
    pub(super) number: u64,
    pub(super) ending: Ending,
}

impl<R: BufRead> Lines<R> {
    pub(super) fn new(source: R) -> Self {
        Self { source, after_cr: false, text: Vec::new(), number: 0, ending: Ending::Newline }
    }

    /// Moves to the next line, if there is one. A file that ends with a line end has an empty last line.
    pub(super) fn advance(&mut self) -> Result<bool, Fault> {
        if self.ending != Ending::Newline {
            return Ok(false);
        }
        self.text.clear();
        self.number += 1;
        self.ending = loop {
            let buffer = match self.source.fill_buf() {
                Ok([]) => break Ending::EndOfFile,
                Ok(buffer) => buffer,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => break Ending::Cut,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(Fault::at(self.number, error.to_string())),
            };
            if std::mem::take(&mut self.after_cr) && buffer[0] == b'\n' {
                self.source.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            if self.text.len() + length > limits::LINE_BYTES {
                let limit = format_size(limits::LINE_BYTES as u64);
                return Err(Fault::at(self.number, format!("the line is longer than the limit of {limit}")));
            }
            self.text.extend_from_slice(&buffer[..length]);
            self.after_cr = buffer.get(length) == Some(&b'\r');
            self.source.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                break Ending::Newline;
            }
        };
        Ok(true)
    }
}

/// The cells of one row, which spans lines if a quoted cell does.
pub(super) struct Row {
    parser: csv_core::Reader,
    bytes: Vec<u8>,
    length: usize,
    ends: Vec<usize>,
    cells: usize,
}

impl Row {
    pub(super) fn new(separator: u8) -> Self {
        let parser = csv_core::ReaderBuilder::new().delimiter(separator).build();
        Self { parser, bytes: vec![0; 256], length: 0, ends: vec![0; 16], cells: 0 }
    }

    /// Starts a row from a line. False if a quote is still open.
    pub(super) fn start(&mut self, line: &[u8]) -> bool {
        self.parser.reset();
        (self.length, self.cells) = (0, 0);
        self.extend(line)
    }

    /// Adds a line to the row. False if a quote is still open.
    pub(super) fn extend(&mut self, line: &[u8]) -> bool {
        for mut input in [line, b"\n"] {
            while !input.is_empty() {
                let (bytes, ends) = (&mut self.bytes[self.length..], &mut self.ends[self.cells..]);
                let (result, read, written, ended) = self.parser.read_record(input, bytes, ends);
                input = &input[read..];
                self.length += written;
                self.cells += ended;
                match result {
                    ReadRecordResult::OutputFull => self.bytes.resize(self.bytes.len() * 2, 0),
                    ReadRecordResult::OutputEndsFull => self.ends.resize(self.ends.len() * 2, 0),
                    ReadRecordResult::InputEmpty => {}
                    ReadRecordResult::Record | ReadRecordResult::End => return true,
                }
            }
        }
        false
    }

    pub(super) fn is_too_long(&self) -> bool {
        self.length + self.cells > limits::LINE_BYTES
    }

    /// Where the first cell with this title is, in any letter case.
    pub(super) fn find(&self, title: &str) -> Option<usize> {
        (0..self.cells).find(|&column| self.cell(column).eq_ignore_ascii_case(title.as_bytes()))
    }

    pub(super) fn has_all(&self, titles: &[&str]) -> bool {
        titles.iter().all(|title| self.find(title).is_some())
    }

    pub(super) fn width(&self) -> usize {
        self.cells
    }

    /// A cell without the spaces and quotes around it; empty past the end of the row.
    pub(super) fn cell(&self, column: usize) -> &[u8] {
        if column >= self.cells {
            return b"";
        }
        let start = column.checked_sub(1).map_or(0, |before| self.ends[before]);
        cell::trim(&self.bytes[start..self.ends[column]])
    }
}
