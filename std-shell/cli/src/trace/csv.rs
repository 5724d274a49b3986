//! couloir's own format: reads each row below the header as an event.

use std::io::BufRead;

use couloir::format_size;

use super::builder::{Builder, Name, Refusal, Request};
use super::cell::{self, is_missing, quoted};
use super::header::TraceHeader as Header;
use super::lines::{Ending, Lines, Row};
use super::{Failure, Fault, limits};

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

pub(super) fn read(mut lines: Lines<impl BufRead>, header: Header) -> Result<Builder, Fault> {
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
        let is_request = is_op("alloc") || is_op("fail");
        let needs_stream = is_op("use") || is_op("withdraw") || (is_request && !self.streamless);
        (!is_op("step") && !is_op("fail") && lacks(id))
            || (is_request && lacks(bytes))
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
        let is_new_op = |name: &str| self.header.details.is_some() && is_op(name);
        let outcome = if is_op("alloc") {
            let (id, (request, _)) = (self.id()?, self.request(line, false)?);
            self.builder.alloc(id, request)
        } else if is_op("free") {
            self.builder.free(&self.id()?)
        } else if is_op("use") {
            self.builder.use_on(&self.id()?, self.other_stream("use")?)
        } else if is_op("step") {
            self.builder.step()
        } else if is_new_op("withdraw") {
            self.builder.withdraw(&self.id()?, self.other_stream("withdraw")?)
        } else if is_new_op("release") {
            self.builder.release(&self.id()?)
        } else if is_new_op("fail") {
            let (request, state) = self.request(line, true)?;
            self.builder.fail(request, state)
        } else if is_op("op") {
            return Err("a second header: replay each trace from a file of its own".to_owned());
        } else {
            let newer = if self.header.details.is_some() { "withdraw, release, fail, " } else { "" };
            return Err(format!("the op {} is not {newer}alloc, free, use or step", quoted(op)));
        };
        outcome.map_err(|refusal| self.explain(refusal))
    }

    /// Reads an `alloc` or a `fail`. Only the second may say how things stood.
    fn request(&mut self, line: u64, has_failed: bool) -> Result<(Request, Failure), String> {
        let (bytes, stream) = (self.bytes(line)?, self.stream()?);
        self.streamless |= stream.is_none();
        let mut request = Request::new(bytes, stream.unwrap_or(Name::Number(0)), 0);
        let mut state = Failure::default();
        let details =
            self.header.details.map(|column| self.row.cell(column)).filter(|cell| !is_missing(cell));
        for detail in details.unwrap_or_default().split(|&byte| byte == b' ').filter(|word| !word.is_empty())
        {
            let (key, value) = detail.split_at(memchr::memchr(b'=', detail).map_or(0, |at| at + 1));
            let number = || {
                let number = cell::number(value, self.header.separator);
                number.map(|number| number.value).map_err(|cause| format!("{} {cause}", quoted(detail)))
            };
            match (key, has_failed) {
                (b"align=", _) => request.align_log = align_log(number()?)?,
                (b"set=", _) => request.set = Some(cell::name(value, self.header.separator)?),
                (b"tag=", _) => request.origin = self.builder.origins.named(value),
                (b"held=", true) => state.held_bytes = number()?,
                (b"peak_held=", true) => state.peak_held_bytes = number()?,
                (b"pending=", true) => state.pending_bytes = number()?,
                (b"free=", true) => state.free_bytes = Some(number()?),
                (b"outside=", true) => state.outside_bytes = number()?,
                _ => return Err(format!("{} is no detail of this kind of row", quoted(detail))),
            }
        }
        Ok((request, state))
    }

    fn other_stream(&self, op: &str) -> Result<Name, String> {
        match self.header.stream {
            Some(_) => self.stream()?.ok_or_else(|| format!("`{op}` needs a stream")),
            None => Ok(Name::Number(0)),
        }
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
            _ if text.is_empty() => return Err("the row needs a size in the `bytes` column".to_owned()),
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

fn align_log(align: u64) -> Result<u8, String> {
    if !align.is_power_of_two() || align > limits::ALIGNMENT {
        return Err(format!(
            "the alignment {align} is not a power of two up to {}",
            format_size(limits::ALIGNMENT)
        ));
    }
    Ok(align.ilog2() as u8)
}
