//! Finds the header of a CSV file, which tells what kind of file it is.

use std::io::BufRead;

use super::cell::quoted;
use super::lines::{Lines, Row};
use super::{Fault, limits, unusable};

const SEPARATORS: [u8; 4] = *b",;\t|";
const COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];
/// A column of this name and a number gives the format's version. Without one, a trace is version 1.
const VERSION_COLUMN: &[u8] = b"couloir-trace-";
/// Version 2 keeps each row's details in that column.
const DETAILS_COLUMN: &str = "couloir-trace-2";

/// The tables of other tools that can be read, each with columns that only it has.
const TABLES: [(Tool, &[&str]); 3] = [
    (Tool::Operators, &["Size(KB)", "Allocation Time(us)", "Release Time(us)"]),
    (Tool::Memscope, &["Event", "Event Type", "Ptr", "Attr"]),
    (Tool::Modules, &["Component", "Timestamp(us)", "Total Reserved(MB)", "Device"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tool {
    /// `operator_memory.csv`, from Ascend's profiler.
    Operators,
    /// `npu_module_mem.csv`, likewise.
    Modules,
    Memscope,
}

pub(super) enum Header {
    Trace(TraceHeader),
    Table(Tool, Box<Row>),
}

/// Where the columns of couloir's own format are.
pub(super) struct TraceHeader {
    pub(super) separator: u8,
    pub(super) width: usize,
    pub(super) op: usize,
    pub(super) id: usize,
    pub(super) bytes: usize,
    pub(super) stream: Option<usize>,
    pub(super) details: Option<usize>,
}

impl Header {
    /// Skips whatever stands above the header.
    pub(super) fn find(lines: &mut Lines<impl BufRead>) -> Result<Self, Fault> {
        let mut rows = SEPARATORS.map(Row::new);
        let (mut nearest, mut recognised) = (None, None);
        while lines.number < limits::TITLE_LINES && lines.advance()? {
            // NumPy writes the header as a comment.
            let text = lines.text.strip_prefix(b"#").unwrap_or(&lines.text).to_vec();
            for (row, separator) in rows.iter_mut().zip(SEPARATORS) {
                let mut closed = row.start(&text);
                // A title may leave a quote open. A row that has named a column has a line break in a cell.
                let wraps = !closed && trace_columns(row) != Ok([None; 4]);
                while wraps && !closed && !row.is_too_long() && lines.advance()? {
                    closed = row.extend(&lines.text);
                }
                let columns = trace_columns(row).map_err(|cause| Fault::at(lines.number, cause))?;
                if let [Some(op), Some(id), Some(bytes), stream] = columns {
                    let (width, details) = (row.width(), row.find(DETAILS_COLUMN));
                    return Ok(Self::Trace(TraceHeader { separator, width, op, id, bytes, stream, details }));
                }
                if let Some(&(tool, _)) = TABLES.iter().find(|(_, titles)| row.has_all(titles)) {
                    if separator != b',' {
                        return Err(Fault::at(lines.number, unusable::SAVED_AGAIN));
                    }
                    return Ok(Self::Table(tool, Box::new(std::mem::replace(row, Row::new(separator)))));
                }
                recognised = recognised.or_else(|| unusable::table(row));
                if nearest.is_none() && columns.iter().flatten().count() >= 2 {
                    let absent = COLUMNS.iter().zip(columns).find(|(_, column)| column.is_none());
                    nearest =
                        absent.map(|(name, _)| (lines.number, format!("the header has no `{name}` column")));
                }
            }
        }
        let (line, cause) = nearest.unwrap_or((1, "there is no header".to_owned()));
        let unknown = || {
            Fault::at(line, format!("{cause}; a trace begins with `op,id,bytes,stream`. {}", unusable::KINDS))
        };
        Err(recognised.map_or_else(unknown, Fault::from))
    }
}

/// Where each of [`COLUMNS`] is in the row.
fn trace_columns(row: &Row) -> Result<[Option<usize>; 4], String> {
    let mut columns = [None; 4];
    let mut repeated = None;
    for column in 0..row.width() {
        let title = row.cell(column);
        if title.strip_prefix(VERSION_COLUMN).is_some_and(|version| !matches!(version, b"1" | b"2")) {
            return Err(format!("the format {} needs a newer couloir", quoted(title)));
        }
        if let Some(known) = COLUMNS.iter().position(|name| title.eq_ignore_ascii_case(name.as_bytes()))
            && columns[known].replace(column).is_some()
        {
            repeated = Some(COLUMNS[known]);
        }
    }
    match repeated {
        Some(name) if columns[..3].iter().all(Option::is_some) => {
            Err(format!("the header has two `{name}` columns"))
        }
        _ => Ok(columns),
    }
}
