//! couloir's own format: reads each row below the header as an event.

use couloir::format_size;

use super::builder::{Builder, Name, Refusal, Request};
use super::column::{self, Column, quoted};
use super::table::{Row, ShortRows, Table, cut_short, letters};
use super::{Failure, Fault, limits};

const VERSION_2: &str = "couloir-trace-2";

const NO_DETAILS: &str = "the header has no `couloir-trace-2` column, so details such as `set=` are not read: give \
    their column that title";
const NO_STREAMS: &str = "the header has no `stream` column, so all is on one stream: if another has the streams, \
    give it that title";

struct Reader {
    op: Column,
    id: Column,
    bytes: Column,
    stream: Column,
    /// Only version 2 has it, and its title names the version.
    details: Column,
    /// The other columns, any of which could be `stream` or `details` under another title.
    unread: Vec<usize>,
    /// Whether the latest request named its stream.
    names_streams: bool,
    builder: Builder,
}

pub(super) fn read(table: Table) -> Result<Builder, Fault> {
    let header = table.row();
    if let Some(title) = (0..header.width()).map(|column| header.cell(column)).find(|title| is_newer(title)) {
        return Err(Fault::at(header.line, format!("the format {} needs a newer couloir", quoted(title))));
    }
    let [op, id, bytes, stream, details] =
        Column::optional(header, ["op", "id", "bytes", "stream", VERSION_2])?;
    let is_unread =
        |&index: &usize| [op, id, bytes, stream, details].iter().all(|column| column.index != Some(index));
    let unread = (0..header.width()).filter(is_unread).collect();
    let mut reader =
        Reader { op, id, bytes, stream, details, unread, names_streams: false, builder: Builder::default() };
    let cut = table.for_each_row(ShortRows::Allowed, |row| reader.event(row))?;
    reader.builder.warnings.extend(cut);
    Ok(reader.builder)
}

fn is_newer(title: &[u8]) -> bool {
    let title: Vec<u8> = letters(title).collect();
    title.strip_prefix(b"couloirtrace").is_some_and(|version| !matches!(version, b"1" | b"2"))
}

impl Reader {
    fn event(&mut self, row: &Row) -> Result<(), String> {
        let op = self.op.text(row);
        let is_op = |name: &str| op.eq_ignore_ascii_case(name.as_bytes());
        let is_version_2 = self.details.index.is_some();
        let stops_at = |column: Column| {
            row.is_unfinished && column.index == Some(row.width() - 1) && column.text(row).is_empty()
        };
        if (is_op("alloc") && stops_at(self.bytes))
            || ((is_op("use") || (is_op("alloc") && self.names_streams)) && stops_at(self.stream))
        {
            self.builder.warnings.push(cut_short(row.line));
            return Ok(());
        }
        let outcome = if is_op("alloc") {
            let (id, (request, _)) = (self.id(row)?, self.request(row, false)?);
            self.builder.alloc(id, request)
        } else if is_op("free") {
            self.builder.free(&self.id(row)?)
        } else if is_op("use") {
            self.builder.use_on(&self.id(row)?, self.other_stream(row)?)
        } else if is_op("step") {
            self.builder.step()
        } else if is_version_2 && is_op("withdraw") {
            self.builder.withdraw(&self.id(row)?, self.other_stream(row)?)
        } else if is_version_2 && is_op("release") {
            // A spreadsheet can restyle the number here, but not in `set=`.
            if self.id.text(row).iter().all(|byte| b"0123456789.,".contains(byte)) {
                self.id.number(row)?;
            }
            self.builder.release(&self.id(row)?)
        } else if is_version_2 && is_op("fail") {
            let (request, state) = self.request(row, true)?;
            self.builder.fail(request, state)
        } else if ["withdraw", "release", "fail"].into_iter().any(is_op) {
            return Err(format!("the op {} is of version 2, but {}", quoted(op), column::absent(VERSION_2)));
        } else if is_op("op") {
            return Err("a second header: replay each trace from a file of its own".to_owned());
        } else {
            let newer = if is_version_2 { "withdraw, release, fail, " } else { "" };
            return Err(format!("the op {} is not {newer}alloc, free, use or step", quoted(op)));
        };
        outcome.map_err(|refusal| match refusal {
            Refusal::Other(cause) => cause,
            refusal => format!("the id {} {refusal}", quoted(self.id.text(row))),
        })
    }

    /// Reads an `alloc` or a `fail`. Only the second may say how things stood.
    fn request(&mut self, row: &Row, has_failed: bool) -> Result<(Request, Failure), String> {
        let bytes = self.bytes.number(row)?.filter(|&bytes| bytes > 0);
        let bytes = bytes.ok_or("the row needs a size above 0 in the `bytes` column")?;
        self.check_unread(row);
        let stream = self.stream.name(row)?;
        self.names_streams = stream.is_some();
        let mut request = Request::new(bytes, stream.unwrap_or(Name::Number(0)), 0);
        let mut state = Failure::default();
        for detail in self.details.text(row).split(|&byte| byte == b' ').filter(|word| !word.is_empty()) {
            let (key, value) = detail.split_at(memchr::memchr(b'=', detail).map_or(0, |at| at + 1));
            let refused = |cause: &str| format!("{} {cause}", quoted(detail));
            let number = || column::number(value).map_err(refused);
            match (key, has_failed) {
                (b"align=", _) => request.align_log = align_log(number()?)?,
                (b"set=", _) => request.set = Some(column::name(value).map_err(|cause| refused(&cause))?),
                (b"tag=", _) => request.origin = self.builder.origins.named(value),
                (b"held=", true) => state.held_bytes = number()?,
                (b"peak_held=", true) => state.peak_held_bytes = number()?,
                (b"pending=", true) => state.pending_bytes = number()?,
                (b"free=", true) => state.free_bytes = Some(number()?),
                (b"outside=", true) => state.outside_bytes = number()?,
                _ => return Err(refused("is no detail of this kind of row")),
            }
        }
        Ok((request, state))
    }

    /// Warns, once, if a request's row may have the values of a column that the header lacks.
    fn check_unread(&mut self, row: &Row) {
        for cell in self.unread.iter().map(|&column| row.cell(column)).filter(|cell| !cell.is_empty()) {
            let is_detail = ["align=", "set=", "tag="].iter().any(|key| cell.starts_with(key.as_bytes()));
            let (column, warning) =
                if is_detail { (self.details, NO_DETAILS) } else { (self.stream, NO_STREAMS) };
            if column.index.is_none() && !self.builder.warnings.iter().any(|given| given == warning) {
                self.builder.warnings.push(warning.to_owned());
            }
        }
    }

    fn other_stream(&self, row: &Row) -> Result<Name, String> {
        match self.stream.index {
            Some(_) => self.stream.name(row)?.ok_or_else(|| self.stream.missing()),
            None => Ok(Name::Number(0)),
        }
    }

    fn id(&self, row: &Row) -> Result<Name, String> {
        self.id.name(row)?.ok_or_else(|| self.id.missing())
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
