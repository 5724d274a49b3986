//! Finds the header of a table, which tells its kind and its separator.

use super::input::Input;
use super::table::{Row, Table};
use super::{Fault, column, limits, unusable};

const SEPARATORS: [u8; 3] = *b",;\t";

/// The tables that can be read, each with columns that only it has.
const FORMATS: [(Format, &[&str]); 4] = [
    (Format::Trace, &["op", "id", "bytes"]),
    (Format::Operators, &["Size(KB)", "Allocation Time(us)", "Release Time(us)"]),
    (Format::Memscope, &["Event", "Event Type", "Ptr", "Attr"]),
    (Format::Modules, &["Component", "Timestamp(us)", "Total Reserved(MB)", "Device"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// couloir's own.
    Trace,
    /// `operator_memory.csv`, from Ascend's profiler.
    Operators,
    /// `npu_module_mem.csv`, likewise.
    Modules,
    Memscope,
}

/// The table, with its header as the latest row. Rows above that are passed over.
pub(super) fn open(text: Input<'_>) -> Result<(Format, Table<'_>), Fault> {
    let (format, separator, line) = find(text.head())?;
    let mut table = Table::new(text, separator);
    while table.row().line < line {
        if !table.advance()? {
            return Err(Fault::at(line, "the header is cut short"));
        }
    }
    Ok((format, table))
}

/// The format, the separator and the line of the header.
fn find(head: &[u8]) -> Result<(Format, u8, u64), Fault> {
    let mut advice = unusable::page(head).map(Fault::from);
    for separator in SEPARATORS {
        let mut table = Table::new(head, separator);
        while table.advance().unwrap_or(false) && table.row().line <= limits::TITLE_LINES {
            let row = table.row();
            if let Some(&(format, _)) = FORMATS.iter().find(|(_, titles)| row.has_all(titles)) {
                return Ok((format, separator, row.line));
            }
            advice = advice.or_else(|| unusable::table(row).map(Fault::from).or_else(|| near_miss(row)));
        }
    }
    Err(advice.unwrap_or_else(|| {
        unknown(1, "there is no header in UTF-8, with commas, semicolons or tabs between its titles")
    }))
}

/// What to say of a row that lacks just one of the columns that tell a format.
fn near_miss(row: &Row) -> Option<Fault> {
    FORMATS.iter().find_map(|&(format, titles)| {
        let absent: Vec<_> = titles.iter().filter(|title| !row.has_all(&[title])).collect();
        let [title] = absent[..] else { return None };
        let cause = column::absent(title);
        Some(if format == Format::Trace { unknown(row.line, &cause) } else { Fault::at(row.line, cause) })
    })
}

fn unknown(line: u64, cause: &str) -> Fault {
    Fault::at(line, format!("{cause}; a trace begins with `op,id,bytes,stream`. {}", unusable::KINDS))
}
