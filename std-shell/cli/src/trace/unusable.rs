//! Files that people bring in good faith and that hold no blocks to replay, with what to bring instead.

use super::table::Row;

pub(super) const KINDS: &str = "couloir also reads PyTorch's memory snapshots, torch.profiler's Chrome traces, \
    operator_memory.csv from Ascend's profiler, and memscope's CSV";

pub(super) const MODULES: &str = "this is npu_module_mem.csv, which has totals and no blocks: bring the folder \
    that holds it and operator_memory.csv";

pub(super) const NO_MEMORY_EVENTS: &str = "this Chrome trace has no [memory] events: record it with \
    torch.profiler.profile(profile_memory=True). From Ascend's profiler, bring operator_memory.csv and not trace_view.json";

pub(super) const OTHER_JSON: &str = "this JSON is not a Chrome trace: bring what export_chrome_trace writes, and not \
    export_memory_timeline, or a snapshot as the pickle that _dump_snapshot writes";

const OPERATORS: &str = "bring operator_memory.csv, which profile_memory=True adds to ASCEND_PROFILER_OUTPUT";
const MEMSCOPE: &str = "bring memscope_dump_*.csv";
const CONVERT: &str = "write its blocks as a trace, with the header `op,id,bytes,stream`";

/// Columns that tell a table, what it is, and what to do.
const TABLES: [(&[&str], &str, &str); 13] = [
    (&["Component", "Total Allocated(MB)"], "memory_record.csv, which has totals and no blocks", OPERATORS),
    (&["Component", "Total Reserved(KB)"], "a table of totals from msprof", OPERATORS),
    (&["Size(KB)", "Allocation Total Allocated(KB)"], "msprof's table of GraphEngine's blocks", OPERATORS),
    (&["Node Index Start", "Size(KB)"], "static_op_mem.csv, which has the plan of a static graph", OPERATORS),
    (&["ddr(KB)", "hbm(KB)"], "npu_mem.csv, which has totals and no blocks", OPERATORS),
    (&["Accelerator Core", "Duration(us)"], "kernel_details.csv, which times kernels", OPERATORS),
    (&["Host Self Duration(us)"], "operator_details.csv, which times operators", OPERATORS),
    (&["Computing", "Communication(Not Overlapped)"], "step_trace_time.csv, which times steps", OPERATORS),
    (&["Base", "Compare", "Diff Memory(byte)"], "memscope's comparison of two runs", MEMSCOPE),
    (&["FuncInfo", "StartTime(ns)"], "memscope's trace of Python calls", MEMSCOPE),
    (&["start_time_stamp", "end_time_stamp", "device_addr"], "MindSpore's memory_block.csv", MEMSCOPE),
    (&["Action", "Pointer", "Size", "Stream"], "a log of RMM", CONVERT),
    (&["id", "lower", "upper", "size"], "a static planning problem, which has no order of events", CONVERT),
];

/// What to say of a table with this header, if it is one of those.
pub(super) fn table(header: &Row) -> Option<String> {
    let (_, name, advice) = TABLES.iter().find(|(titles, ..)| header.has_all(titles))?;
    Some(format!("this is {name}: {advice}"))
}

/// What to say of a file that begins like this, if it is a web page.
pub(super) fn page(head: &[u8]) -> Option<&'static str> {
    let head = head.trim_ascii_start();
    let begins = |tag: &[u8]| head.get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag));
    (begins(b"<!doctype html") || begins(b"<html"))
        .then_some("this is a web page: bring the snapshot or trace that it was made from")
}
