//! `npu_module_mem.csv`, from Ascend's profiler: what each user of the driver has reserved, sampled over time.

use std::collections::BTreeMap;

use crate::trace::builder::past_limit;
use crate::trace::column::Column;
use crate::trace::table::{ShortRows, Table};
use crate::trace::{Fault, limits};

/// The most that each module held on `device`.
pub(in crate::trace) fn read(table: Table, device: usize) -> Result<Vec<(String, u64)>, Fault> {
    let header = table.row();
    let [module, time, reserved, npu] =
        Column::optional(header, ["Component", "Timestamp(us)", "Total Reserved(MB)", "Device"])?;
    let mut peaks = BTreeMap::new();
    table.for_each_row(ShortRows::Refused, |row| {
        // A spreadsheet's row of sums would pass for a module.
        if let Some(empty) = [module, time].into_iter().find(|column| column.text(row).is_empty()) {
            return Err(empty.missing());
        }
        // `APP` is the framework's allocator itself, and a negative size is a sample that the driver did not give.
        let is_other = module.text(row) != b"APP" && !reserved.text(row).starts_with(b"-");
        if is_other && npu.npu(row)?.is_none_or(|npu| npu == device) {
            let name = &module.text(row)[..module.text(row).len().min(limits::NAME_BYTES)];
            let peak: &mut u64 = peaks.entry(String::from_utf8_lossy(name).into_owned()).or_default();
            *peak = reserved.bytes(row, 1 << 20)?.map_or(0, |bytes| bytes.round() as u64).max(*peak);
        }
        if peaks.len() > limits::SOURCES {
            Err(past_limit(limits::SOURCES, "modules").to_string())
        } else {
            Ok(())
        }
    })?;
    Ok(peaks.into_iter().filter(|&(_, bytes)| bytes > 0).collect())
}
