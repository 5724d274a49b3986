//! The rows of a table that a tool wrote, and the values in them.

use std::io::BufRead;

use crate::trace::cell::{self, is_missing, quoted};
use crate::trace::lines::{Ending, Lines, Row};
use crate::trace::{Fault, limits};

/// A column, which the table may lack.
#[derive(Clone, Copy)]
pub(super) struct Column {
    title: &'static str,
    index: Option<usize>,
}

impl Column {
    pub(super) fn optional(header: &Row, title: &'static str) -> Self {
        Self { title, index: header.find(title) }
    }

    pub(super) fn required(header: &Row, title: &'static str) -> Result<Self, Fault> {
        let column = Self::optional(header, title);
        column.index.map(|_| column).ok_or_else(|| format!("the header has no `{title}` column").into())
    }

    /// Empty if the cell has no value.
    pub(super) fn text(self, row: &Row) -> &[u8] {
        self.index.map(|index| row.cell(index)).filter(|cell| !is_missing(cell)).unwrap_or_default()
    }

    /// Reads the cell with `parse`, unless it has no value. `expected` says what it should have been.
    pub(super) fn parse<T>(
        self,
        row: &Row,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let text = self.text(row);
        if text.is_empty() {
            return Ok(None);
        }
        let value = str::from_utf8(text).ok().and_then(parse);
        value
            .map(Some)
            .ok_or_else(|| format!("`{}` is {}, which is not {expected}", self.title, quoted(text)))
    }

    /// A whole number, in decimal or hexadecimal.
    pub(super) fn number(self, row: &Row) -> Result<Option<u64>, String> {
        self.parse(row, "a whole number with all its digits", |text| {
            cell::number(text.as_bytes(), b',')
                .ok()
                .filter(|number| !number.abridged)
                .map(|number| number.value)
        })
    }

    /// A size that the table gives in a `unit` of so many bytes.
    pub(super) fn bytes(self, row: &Row, unit: u64) -> Result<Option<u64>, String> {
        self.parse(row, "a size", |text| {
            let size = text.parse().ok().filter(|size: &f64| size.is_finite() && *size >= 0.0)?;
            Some((size * unit as f64).round() as u64)
        })
    }

    /// Decimal microseconds as nanoseconds. They have more digits than an `f64` holds.
    pub(super) fn nanoseconds(self, row: &Row) -> Result<Option<u64>, String> {
        self.parse(row, "a time with all its digits: bring the file as the profiler wrote it", |text| {
            let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
            let mut digits = whole.bytes().chain(fraction.bytes().chain([b'0'; 3]).take(3));
            let add =
                |sum: u64, digit| sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into());
            digits.try_fold(0, add).filter(|_| fraction.bytes().all(|digit| digit.is_ascii_digit()))
        })
    }

    /// The number in `NPU:3`.
    pub(super) fn npu(self, row: &Row) -> Result<Option<usize>, String> {
        self.parse(row, "a device such as NPU:0", |text| text.rsplit(':').next()?.parse().ok())
    }

    pub(super) fn missing(self) -> String {
        format!("`{}` is empty", self.title)
    }
}

/// Visits each row below the `header`. Returns a warning if the last one is cut short.
pub(super) fn for_each_row(
    mut lines: Lines<impl BufRead>,
    header: &Row,
    mut visit: impl FnMut(&Row) -> Result<(), String>,
) -> Result<Option<String>, Fault> {
    let (mut row, mut last_row) = (Row::new(b','), lines.number);
    while lines.advance()? {
        let line = lines.number;
        let is_blank = cell::trim(&lines.text).iter().all(|&byte| byte == b',');
        let mut closed = is_blank || row.start(&lines.text);
        while !closed && !row.is_too_long() && lines.advance()? {
            closed = row.extend(&lines.text);
        }
        let is_short = !is_blank && (!closed || row.width() < header.width());
        if lines.ending == Ending::Cut || (lines.ending == Ending::EndOfFile && is_short) {
            return Ok(Some(format!(
                "line {line}: the table is cut short here; the rows before it are read"
            )));
        }
        let outcome = if is_blank && line - last_row > limits::BLANK_LINES {
            Err(format!("past the limit of {} lines with no event", limits::BLANK_LINES))
        } else if is_blank {
            continue;
        } else if !closed {
            Err("a quote is opened and never closed".to_owned())
        } else if is_short || (header.width()..row.width()).any(|column| !row.cell(column).is_empty()) {
            Err(format!("the row has {} cells, but the header has {}", row.width(), header.width()))
        } else if line > limits::EVENTS {
            Err(format!("past the limit of {} lines", limits::EVENTS))
        } else {
            visit(&row)
        };
        outcome.map_err(|cause| Fault::at(line, cause))?;
        last_row = lines.number;
    }
    Ok(None)
}
