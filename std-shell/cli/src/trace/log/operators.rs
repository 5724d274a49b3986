//! `operator_memory.csv`, from Ascend's profiler: a row for each block, with the allocator's totals at both ends.

use super::collect::Log;
use super::{Kind, Record, Source};
use crate::trace::Fault;
use crate::trace::builder::Builder;
use crate::trace::column::Column;
use crate::trace::table::{ShortRows, Table};

const KB: u64 = 1 << 10;
const MB: u64 = 1 << 20;

pub(in crate::trace) fn read(table: Table, device: Option<usize>) -> Result<Builder, Fault> {
    let (header, mut log) = (table.row(), Log::default());
    let name = Column::required(header, "Name")?;
    let [size, allocation, release, active_release] = Column::optional(
        header,
        ["Size(KB)", "Allocation Time(us)", "Release Time(us)", "Active Release Time(us)"],
    )?;
    let warnings = &mut log.builder.warnings;
    let [stream, npu, reserved] =
        Column::expected(header, ["Stream Ptr", "Device Type", "Allocation Total Reserved(MB)"], warnings)?;
    let at_release =
        Column::expected(header, ["Release Total Allocated(MB)", "Release Total Reserved(MB)"], warnings)?;
    // Without the total, the blocks from before the profile would go unnoticed.
    let at_allocation = [Column::required(header, "Allocation Total Allocated(MB)")?, reserved];

    let (mut blocks, mut first_rounded) = (0, None);
    let cut = table.for_each_row(ShortRows::Refused, |row| {
        let (rank, allocator) =
            if name.text(row).starts_with(b"cann::") { (1, "GE") } else { (0, "torch_npu") };
        let source =
            Source { rank, allocator, process: 0, device: Some(npu.npu(row)?.unwrap_or(0)), is_npu: true };
        // torch_npu writes its sizes exactly, so a part of a byte means that digits were lost since.
        let mut whole_bytes = |column: Column, unit| -> Result<Option<u64>, String> {
            let bytes = column.bytes(row, unit)?;
            if rank == 0 && bytes.is_some_and(|bytes| (bytes - bytes.round()).abs() > 0.01) {
                first_rounded.get_or_insert(row.line);
            }
            Ok(bytes.map(|bytes| bytes.round() as u64))
        };
        let bytes = whole_bytes(size, KB)?.ok_or_else(|| size.missing())?;
        let stream = stream.number(row)?.unwrap_or(0);
        blocks += 1;
        let mut record = |kind, time, [allocated, reserved]: [Column; 2]| -> Result<Record, String> {
            let (allocated, reserved) = (whole_bytes(allocated, MB)?, whole_bytes(reserved, MB)?);
            Ok(Record {
                time,
                kind,
                id: Some(blocks),
                bytes,
                stream,
                allocated,
                reserved,
                ..Record::default()
            })
        };
        [allocation, release].iter().for_each(|time| log.note_time(time.text(row)));
        let (start, end) =
            (allocation.nanoseconds(row)?, release.nanoseconds(row)?.or(active_release.nanoseconds(row)?));
        start.or(end).ok_or_else(|| allocation.missing())?;
        if let Some(time) = start.filter(|_| bytes > 0) {
            let origin = log.builder.origins.named(name.text(row));
            log.push(source, Record { origin, ..record(Kind::Alloc, time, at_allocation)? })?;
        }
        match end.filter(|_| bytes > 0) {
            Some(time) => log.push(source, record(Kind::Free, time.max(start.unwrap_or(0)), at_release)?),
            None => Ok(()),
        }
    })?;
    let rounded = first_rounded.map(|line| {
        format!("line {line}: sizes have been rounded, as a spreadsheet does, so the figures are not exact")
    });
    log.builder.warnings.extend(rounded.into_iter().chain(cut));
    log.finish(device, "the table has no blocks: profile with profile_memory=True")
}
