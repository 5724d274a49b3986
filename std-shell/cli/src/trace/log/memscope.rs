//! The CSV of memscope, which was called msleaks: a row for each event, of every process, device and allocator.

use super::collect::Log;
use super::{Kind, Record, Source};
use crate::trace::Fault;
use crate::trace::builder::Builder;
use crate::trace::column::{Column, quoted};
use crate::trace::origins::{Frame, Origins};
use crate::trace::table::{ShortRows, Table};

/// By rank. `HAL` is the driver, whose blocks have the others' inside them.
const ALLOCATORS: [&str; 5] = ["PTA", "MindSpore", "ATB", "PTA_WORKSPACE", "HAL"];

pub(in crate::trace) fn read(table: Table, device: Option<usize>) -> Result<Builder, Fault> {
    let (header, mut log) = (table.row(), Log::default());
    let [event, allocator, pointer, attributes, stack] =
        Column::optional(header, ["Event", "Event Type", "Ptr", "Attr", "Call Stack(Python)"])?;
    let [name, process, npu] =
        Column::expected(header, ["Name", "Process Id", "Device Id"], &mut log.builder.warnings)?;
    // Only the order matters, which is as well: some releases write microseconds under this title.
    let time = Column::required(header, "Timestamp(ns)")?;

    let cut = table.for_each_row(ShortRows::Refused, |row| {
        let kind = if event.is(row, "MALLOC") {
            Kind::Alloc
        } else if event.is(row, "FREE") {
            Kind::Free
        } else if event.is(row, "MSTX") && name.is(row, "step start") && allocator.is(row, "Range_start") {
            Kind::Step
        } else {
            return Ok(());
        };
        log.note_time(time.text(row));
        let (time, process) =
            (time.number(row)?.ok_or_else(|| time.missing())?, process.number(row)?.unwrap_or(0));
        if kind == Kind::Step {
            return log.push_step(time, process, 0);
        }
        let rank = ALLOCATORS.iter().position(|known| allocator.is(row, known));
        let Some(rank) = rank.filter(|_| !npu.is(row, "host")) else { return Ok(()) };
        let source = Source {
            rank: rank as u8,
            allocator: ALLOCATORS[rank],
            process,
            device: npu.npu(row)?,
            is_npu: true,
        };

        let attributes = attributes.text(row);
        let bytes = size(attributes, "size")?;
        if kind == Kind::Alloc && bytes.ok_or("`Attr` has no `size`")? == 0 {
            return Ok(());
        }
        // Later releases give the driver's rows totals too, but of the whole device.
        let total = |key| if source.allocator == "HAL" { Ok(None) } else { size(attributes, key) };
        let record = Record {
            time,
            kind,
            id: Some(pointer.number(row)?.ok_or_else(|| pointer.missing())?),
            bytes: bytes.unwrap_or(0),
            origin: if kind == Kind::Alloc {
                origin(stack.text(row), attributes, &mut log.builder.origins)
            } else {
                0
            },
            allocated: total("used")?,
            reserved: total("total")?,
            ..Record::default()
        };
        log.push(source, record)
    })?;
    log.builder.warnings.extend(cut);
    log.finish(
        device,
        "the log has no MALLOC on a device: have memscope record the events `alloc` and `free`",
    )
}

/// A value in a list such as `{addr:0x100,size:512}`.
fn attribute<'a>(list: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let mut pairs = list.split(|byte| b"{,}".contains(byte));
    pairs.find_map(|pair| pair.trim_ascii().strip_prefix(key.as_bytes())?.strip_prefix(b":"))
}

/// Some releases make the size of a free negative.
fn size(list: &[u8], key: &str) -> Result<Option<u64>, String> {
    let parse = |text| {
        let size = str::from_utf8(text).ok().and_then(|text| text.parse().ok()).map(i64::unsigned_abs);
        size.ok_or_else(|| format!("`{key}` is {}, which is not a size", quoted(text)))
    };
    attribute(list, key).map(parse).transpose()
}

/// The Python stack, which has a call on each line, or else the owner.
fn origin(stack: &[u8], attributes: &[u8], origins: &mut Origins) -> u32 {
    if stack.is_empty() {
        return origins.named(attribute(attributes, "owner").unwrap_or_default());
    }
    let calls = stack.split(|&byte| byte == b'\n').take(Origins::DEPTH);
    let frames: Vec<u32> = calls.filter_map(|call| origins.frame(Frame::parse(call))).collect();
    origins.stack(frames)
}
