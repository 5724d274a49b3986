//! The trace format: finds the header, and reads each row below it as an event.

use std::io::BufRead;

use super::builder::{Builder, Name, Refusal};
use super::cell::{self, is_missing, quoted};
use super::lines::{Ending, Lines, Row};
use super::{Fault, limits};

const SEPARATORS: [u8; 4] = *b",;\t|";
const COLUMNS: [&str; 4] = ["op", "id", "bytes", "stream"];
/// A later format will add a column of this name and its version. Without one, a trace is version 1.
const VERSION_COLUMN: &[u8] = b"couloir-trace-";

struct Header {
    separator: u8,
    width: usize,
    op: usize,
    id: usize,
    bytes: usize,
    stream: Option<usize>,
}

impl Header {
    /// Skips whatever stands above the header.
    fn find(lines: &mut Lines<impl BufRead>) -> Result<Self, Fault> {
        let mut rows = SEPARATORS.map(Row::new);
        let mut nearest = None;
        while lines.number < limits::TITLE_LINES && lines.advance()? {
            // NumPy writes the header as a comment.
            let text = lines.text.strip_prefix(b"#").unwrap_or(&lines.text).to_vec();
            for (row, separator) in rows.iter_mut().zip(SEPARATORS) {
                let mut closed = row.start(&text);
                // A title may leave a quote open. A row that has named a column has a line break in a cell.
                let wraps = !closed && Self::columns(row) != Ok([None; 4]);
                while wraps && !closed && !row.is_too_long() && lines.advance()? {
                    closed = row.extend(&lines.text);
                }
                let columns = Self::columns(row).map_err(|cause| Fault::at(lines.number, cause))?;
                if let [Some(op), Some(id), Some(bytes), stream] = columns {
                    return Ok(Self { separator, width: row.width(), op, id, bytes, stream });
                }
                if nearest.is_none() && columns.iter().flatten().count() >= 2 {
                    let absent = COLUMNS.iter().zip(columns).find(|(_, column)| column.is_none());
                    nearest =
                        absent.map(|(name, _)| (lines.number, format!("the header has no `{name}` column")));
                }
            }
        }
        let (line, cause) = nearest.unwrap_or((1, "there is no header".to_owned()));
        Err(Fault::at(line, format!("{cause}; a trace begins with `op,id,bytes,stream`")))
    }

    /// Where each of [`COLUMNS`] is in the row.
    fn columns(row: &Row) -> Result<[Option<usize>; 4], String> {
        let mut columns = [None; 4];
        let mut repeated = None;
        for column in 0..row.width() {
            let title = row.cell(column);
            if title.strip_prefix(VERSION_COLUMN).is_some_and(|version| version != b"1") {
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
}

struct Reader {
    header: Header,
    row: Row,
    builder: Builder,
    /// Some row has left out its empty cells at the end, so a short last row is no sign of a crash.
    ragged: bool,
    /// Some allocation has left its stream empty.
    streamless: bool,
    /// The first line with a size that may have lost digits.
    abridged: Option<u64>,
}

pub(super) fn read(source: impl BufRead) -> Result<Builder, Fault> {
    let mut lines = Lines::new(source);
    let header = Header::find(&mut lines)?;
    let (row, builder) = (Row::new(header.separator), Builder::default());
    let mut reader = Reader { header, row, builder, ragged: false, streamless: false, abridged: None };
    let mut last_event = lines.number;
    while lines.advance()? {
        let line = lines.number;
        let is_event = reader.split(&mut lines)?;
        if lines.ending == Ending::Cut
            || (lines.ending == Ending::EndOfFile && is_event && reader.is_partial())
        {
            let warning =
                format!("line {line}: the trace is cut short here; the events before it are replayed");
            reader.builder.warnings.push(warning);
        } else if is_event {
            reader.event(line).map_err(|cause| Fault::at(line, cause))?;
            last_event = line;
        } else if line - last_event > limits::BLANK_LINES {
            return Err(Fault::at(
                line,
                format!("past the limit of {} lines with no event", limits::BLANK_LINES),
            ));
        }
    }
    if let Some(line) = reader.abridged {
        let warning =
            format!("line {line}: sizes with an exponent may have lost digits when they were saved");
        reader.builder.warnings.push(warning);
    }
    Ok(reader.builder)
}

impl Reader {
    /// Splits the row that begins on the current line. False for a blank row or a comment.
    fn split(&mut self, lines: &mut Lines<impl BufRead>) -> Result<bool, Fault> {
        let text = cell::trim(&lines.text);
        // "#N/A,1,512,0" is a damaged row, not a comment.
        let is_comment =
            text.starts_with(b"#") && (text.starts_with(b"# ") || !text.contains(&self.header.separator));
        if text.is_empty() || is_comment || text.starts_with(b"```") {
            return Ok(false);
        }
        let first = lines.number;
        let mut closed = self.row.start(&lines.text);
        while !closed {
            if lines.ending == Ending::Cut {
                return Ok(false);
            }
            if self.row.is_too_long() || !lines.advance()? {
                if lines.number == first {
                    return Ok(true);
                }
                return Err(Fault::at(first, "a quote is opened and never closed"));
            }
            closed = self.row.extend(&lines.text);
        }
        let Header { op, id, bytes, .. } = self.header;
        Ok(![op, id, bytes].into_iter().all(|column| is_missing(self.row.cell(column))))
    }

    /// Whether a last row with no line end stops before its end.
    fn is_partial(&self) -> bool {
        let Header { width, op, id, bytes, stream, .. } = self.header;
        let is_op = |name: &str| self.row.cell(op).eq_ignore_ascii_case(name.as_bytes());
        let lacks = |column| column + 1 >= self.row.width() && self.row.cell(column).is_empty();
        if self.row.width() < width && !self.ragged {
            return true;
        }
        let needs_stream = is_op("use") || (is_op("alloc") && !self.streamless);
        (!is_op("step") && lacks(id))
            || (is_op("alloc") && lacks(bytes))
            || (needs_stream && stream.is_some_and(lacks))
    }

    fn event(&mut self, line: u64) -> Result<(), String> {
        let (width, cells) = (self.header.width, self.row.width());
        if (width..cells).any(|column| !self.row.cell(column).is_empty()) {
            return Err(format!("the row has {cells} cells, but the header has {width}"));
        }
        self.ragged |= cells < width;
        let op = self.row.cell(self.header.op);
        let is_op = |name: &str| op.eq_ignore_ascii_case(name.as_bytes());
        let outcome = if is_op("alloc") {
            let (id, bytes, stream) = (self.id()?, self.bytes(line)?, self.stream()?);
            self.streamless |= stream.is_none();
            self.builder.alloc(id, bytes, stream.unwrap_or(Name::Number(0)))
        } else if is_op("free") {
            self.builder.free(&self.id()?)
        } else if is_op("use") {
            let stream = match self.header.stream {
                Some(_) => self.stream()?.ok_or("`use` needs a stream")?,
                None => Name::Number(0),
            };
            self.builder.use_on(&self.id()?, stream)
        } else if is_op("step") {
            self.builder.step()
        } else if is_op("op") {
            return Err("a second header: replay each trace from a file of its own".to_owned());
        } else {
            return Err(format!("the op {} is not alloc, free, use or step", quoted(op)));
        };
        outcome.map_err(|refusal| self.explain(refusal))
    }

    fn explain(&self, refusal: Refusal) -> String {
        if let Refusal::Other(cause) = refusal {
            return cause;
        }
        let id = self.row.cell(self.header.id);
        let abridged = cell::number(id, self.header.separator).is_ok_and(|number| number.abridged);
        let hint = if abridged { "; a spreadsheet seems to have rounded the ids" } else { "" };
        format!("the id {} {refusal}{hint}", quoted(id))
    }

    fn id(&self) -> Result<Name, String> {
        self.name(self.header.id, "id")?.ok_or_else(|| "the id is missing".to_owned())
    }

    fn stream(&self) -> Result<Option<Name>, String> {
        self.header.stream.map_or(Ok(None), |column| self.name(column, "stream"))
    }

    fn name(&self, column: usize, what: &str) -> Result<Option<Name>, String> {
        let text = self.row.cell(column);
        if is_missing(text) {
            return Ok(None);
        }
        cell::name(text, self.header.separator).map(Some).map_err(|cause| format!("the {what} {cause}"))
    }

    fn bytes(&mut self, line: u64) -> Result<u64, String> {
        let text = self.row.cell(self.header.bytes);
        let cause = match cell::number(text, self.header.separator) {
            _ if text.is_empty() => return Err("`alloc` needs a size in the `bytes` column".to_owned()),
            Ok(number) if number.value == 0 => "must be above 0",
            // A spreadsheet writes "1.07E+09" for what it shows; R writes "1e+05" only when it is exact.
            Ok(number) if number.abridged && text.contains(&b'E') => {
                "may have been rounded by a spreadsheet: format the column as whole numbers and save it again"
            }
            Ok(number) => {
                self.abridged = self.abridged.or(number.abridged.then_some(line));
                return Ok(number.value);
            }
            Err(cause) => cause,
        };
        Err(format!("the size {} {cause}", quoted(text)))
    }
}
