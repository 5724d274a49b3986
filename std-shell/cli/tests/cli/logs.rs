//! The logs of Ascend's profiler, memscope and torch.profiler.

use std::fmt::Write;
use std::fs;

use couloir_cli::holders::holdings;
use couloir_cli::trace::{Event, Evidence, Trace, limits};
use couloir_cli::verdict::owner_text;

use crate::commands::couloir;
use crate::growth::growing;
use crate::support::{MIB, assert_says, events, gzip, read, refusal};

const OPERATORS: &str = "Name,Size(KB),Allocation Time(us),Release Time(us),Allocation Total Allocated(MB),\
    Allocation Total Reserved(MB),Release Total Allocated(MB),Release Total Reserved(MB),Stream Ptr,Device Type\n";
const MEMSCOPE: &str = "ID,Event,Event Type,Name,Timestamp(ns),Process Id,Thread Id,Device Id,Ptr,Attr,\
    Call Stack(Python),Call Stack(C)\n";

/// An allocation or a free, with the allocator's total after it.
#[derive(Clone, Copy)]
struct Change {
    address: u64,
    bytes: i64,
    total: i64,
}

/// The part of a workload that a profiler saw, which each tool writes in its own way and order.
pub(crate) struct Run(Vec<Change>);

/// In nanoseconds, and so close together that an `f64` of microseconds cannot tell them apart.
fn time(index: usize) -> u64 {
    1_764_246_877_074_330_000 + 10 * index as u64
}

impl Run {
    pub(crate) fn random(seed: u64, length: usize) -> Self {
        let (mut random, mut live, mut total) = (fastrand::Rng::with_seed(seed), [0; 64], 0);
        let change = |_| {
            let slot = random.usize(..live.len());
            let bytes = if live[slot] == 0 { 512 * random.i64(1..20_000) } else { -live[slot] };
            (live[slot], total) = (live[slot] + bytes, total + bytes);
            Change { address: (slot as u64 + 1) << 32, bytes, total }
        };
        Self((0..length + 100).map(change).collect::<Vec<_>>().split_off(100))
    }

    /// The total after each change.
    fn totals(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|change| change.total as u64)
    }

    /// Blocks from before the profile have no row, even if they are freed during it.
    pub(crate) fn operators(&self) -> String {
        let moment = |index: usize| format!("{}.{:03}\t", time(index) / 1000, time(index) % 1000);
        let mb = |index: usize| self.0[index].total as f64 / MIB as f64;
        let mut file = OPERATORS.to_owned();
        for (start, block) in self.0.iter().enumerate().filter(|(_, change)| change.bytes > 0) {
            let end = (start + 1..self.0.len()).find(|&index| self.0[index].address == block.address);
            let (release, totals) = end
                .map_or((String::new(), ",".to_owned()), |end| (moment(end), format!("{},999.0", mb(end))));
            let size = block.bytes as f64 / 1024.0;
            writeln!(
                file,
                "aten::mm,{size},{},{release},{},999.0,{totals},2,NPU:0",
                moment(start),
                mb(start)
            )
            .unwrap();
        }
        file
    }

    /// Later releases write the rows of a block together, so not in order of time.
    pub(crate) fn memscope(&self) -> String {
        let mut changes: Vec<_> = self.0.iter().enumerate().collect();
        changes.sort_by_key(|(_, change)| change.address);
        let row = |(index, &Change { address, bytes, total }): (usize, &Change)| {
            let (event, attributes) =
                (if bytes > 0 { "MALLOC" } else { "FREE" }, format!("size:{},used:{total}", bytes.abs()));
            format!(
                "{index},{event},PTA,N/A,{},7,7,0,{address:#x},\"{{{attributes},total:{}}}\",,\n",
                time(index),
                999 * MIB
            )
        };
        changes.into_iter().map(row).fold(MEMSCOPE.to_owned(), |file, row| file + &row)
    }

    pub(crate) fn chrome(&self) -> String {
        let event = |(index, &Change { address, bytes, total }): (usize, &Change)| {
            memory(
                index as u64,
                &format!(
                    r#""Device Type": 1, "Device Id": 0, "Bytes": {bytes}, "Addr": {address}, "Total Allocated": {total}"#
                ),
            )
        };
        chrome(self.0.iter().enumerate().rev().map(event))
    }
}

fn memory(time: u64, arguments: &str) -> String {
    format!(
        r#"{{"ph": "i", "name": "[memory]", "pid": 7, "tid": 7, "ts": {time}.5, "args": {{{arguments}}}}}"#
    )
}

fn call(category: &str, name: &str, [start, end]: [u64; 2]) -> String {
    format!(
        r#"{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": 7, "tid": 7, "ts": {start}, "dur": {}}}"#,
        end - start
    )
}

fn chrome(events: impl IntoIterator<Item = String>) -> String {
    format!(
        r#"{{"schemaVersion": 1, "traceEvents": [{}], "traceName": "t"}}"#,
        events.into_iter().collect::<Vec<_>>().join(",\n")
    )
}

/// The live bytes after each event.
fn totals(trace: &Trace) -> Vec<u64> {
    let mut occupancy = couloir_cli::trace::Occupancy::default();
    let total = |event| {
        occupancy.apply(event);
        occupancy.total()
    };
    events(trace).into_iter().map(total).collect()
}

fn largest_holders(trace: &Trace) -> Vec<(String, u64)> {
    let holders = holdings(trace, trace.summary.peak_event + 1).unwrap().holders;
    holders.iter().map(|holder| (owner_text(trace, holder.owner), holder.bytes)).collect()
}

#[test]
fn each_log_follows_its_tools_own_total() {
    for seed in 0..40 {
        let run = Run::random(seed, 300);
        for trace in [read(run.memscope()), read(gzip(run.chrome()))] {
            let inherited = trace.recorded.as_ref().unwrap().inherited_blocks;
            assert!(totals(&trace).into_iter().skip(inherited).eq(run.totals()), "{seed}");
            assert_eq!((trace.evidence, trace.warnings.len()), (Evidence::History, 0));
        }
        let trace = read(run.operators());
        let first_row = run.0.iter().position(|change| change.bytes > 0).unwrap();
        assert_eq!(Some(trace.summary.peak_live_bytes), run.totals().skip(first_row).max(), "{seed}");
        assert_eq!((trace.evidence, trace.warnings.len()), (Evidence::History, 0));
        let real = trace.recorded.unwrap();
        assert_eq!((real.peak_reserved_bytes, real.npu_padding), (999 * MIB, false));
    }
}

#[test]
fn a_log_too_long_for_memory_is_sorted_on_disk() {
    let run = Run::random(1, 540_000);
    let trace = read(run.memscope());
    assert!(
        totals(&trace).into_iter().skip(trace.recorded.as_ref().unwrap().inherited_blocks).eq(run.totals())
    );
}

const PROFILE: &str = "aten::conv,10240.0,100.5\t,400.0\t,110.0,200.0,105.0,200.0,2,NPU:1
cann::TransData,51200.0,150.0\t,160.0\t,50.0,64.0,0.0,64.0,,NPU:1
aten::relu,5120.0,200.0\t,,115.0,200.0,,,3,NPU:1
aten::matmul,2048.0,250.0\t,260.0\t,2.0,2.0,0.0,2.0,2,NPU:1
";

#[test]
fn rows_of_other_allocators_are_not_added_in() {
    let trace = read(format!("{OPERATORS}{PROFILE}"));
    let expected =
        [("\"Allocated before the log began\"", 100), ("\"aten::conv\"", 10), ("\"aten::relu\"", 5)];
    assert_eq!(largest_holders(&trace), expected.map(|(name, size)| (name.to_owned(), size * MIB)));
    assert_eq!(trace.warnings, ["left out 1 block whose totals are those of another allocator"]);
    let real = trace.recorded.unwrap();
    assert_eq!((real.device, trace.summary.streams, real.others), (1, 2, vec![("GE".to_owned(), 64 * MIB)]));
}

#[test]
fn the_profilers_folder_tells_what_others_hold() {
    let top = tempfile::tempdir().unwrap();
    let output = top.path().join("worker_ascend_pt/ASCEND_PROFILER_OUTPUT");
    fs::create_dir_all(&output).unwrap();
    assert_says(&Trace::open(&top).unwrap_err().to_string(), "has no operator_memory.csv");
    fs::write(output.join("operator_memory.csv"), format!("{OPERATORS}{PROFILE}")).unwrap();
    let modules = "Device_id,Component,Timestamp(us),Total Reserved(MB),Device\n1,HCCL,1.0\t,400.0,NPU:1\n\
        1,HCCL,2.0\t,401.5,NPU:1\n1,APP,2.0\t,200.0,NPU:1\n1,SLOG,2.0\t,0.0,NPU:1\n0,HCCL,2.0\t,900.0,NPU:0\n";
    fs::write(output.join("npu_module_mem.csv"), modules).unwrap();
    for folder in output.ancestors().take(3) {
        let run = couloir(&format!("report {} -o /dev/null", folder.display()), &[], "");
        assert_says(&run.output, "the largest holders had up to: HCCL 401.50 MiB, GE 64.00 MiB.");
    }
    let overwrite = format!("report {0} -o {0}/npu_module_mem.csv", output.display());
    assert_says(&couloir(&overwrite, &[], "").errors, "would overwrite it");
    fs::write(output.join("npu_module_mem.csv"), format!("{modules}Total,,,1901.5,\n")).unwrap();
    assert_says(&Trace::open(&top).unwrap().warnings[1], "line 7: `Component` is empty");
    fs::write(output.join("npu_module_mem.csv"), modules.replace("400.0", "many")).unwrap();
    assert_says(
        &Trace::open(&top).unwrap().warnings[1],
        "left out npu_module_mem.csv: line 2: `Total Reserved(MB)`",
    );
}

#[test]
fn memscope_counts_one_allocator_on_one_device() {
    let driver = "1,MALLOC,HAL,N/A,10,7,7,0,4096,\"{addr:4096,size:8192,owner:,MID:33}\",,
2,MALLOC,HAL,N/A,11,7,7,host,90000,\"{size:70000}\",,
3,FREE,HAL,N/A,40,7,7,N/A,90000,\"{size:70000}\",,
4,FREE,HAL,N/A,41,7,7,N/A,4096,\"{size:0}\",,
";
    let blocks = "5,MALLOC,PTA,N/A,20,7,7,0,4096,\"{size:512,owner:,total:8192,used:512}\",\"lib/site-packages/torch/a.py(3): linear
train.py(9): main
\",
6,MALLOC,PTA,N/A,21,7,7,0,4608,\"{size:1024,owner:PTA@weight,total:8192,used:1536}\",\"NA\",
7,FREE,PTA,N/A,30,7,7,0,4096,\"{size:-512,total:8192,used:1024}\",,
8,MALLOC,PTA,N/A,22,8,8,1,4096,\"{size:2048,total:8192,used:2048}\",,
9,KERNEL_LAUNCH,KERNEL_LAUNCH,add,23,7,7,0,N/A,,,
";
    let file = format!("{MEMSCOPE}{driver}{blocks}");
    let trace = read(&file);
    let expected =
        [("\"PTA@weight\"".to_owned(), 1024), ("linear (a.py:3) from main (train.py:9)".to_owned(), 512)];
    assert_eq!(largest_holders(&trace), expected);
    assert_says(&trace.warnings[0], "devices 0, 1 have blocks; this is device 0");
    assert_eq!(Trace::read("t", file.as_bytes(), Some(1)).unwrap().summary.peak_live_bytes, 2048);
    assert_says(&Trace::read("t", file.as_bytes(), Some(2)).unwrap_err().to_string(), "only on 0, 1");
    assert_eq!(
        events(&read(format!("{MEMSCOPE}{driver}"))),
        [Event::alloc(0, 8192, 0), Event::Free { slot: 0 }]
    );
}

#[test]
fn a_log_whose_rows_contradict_its_total_is_not_trusted() {
    let row =
        |id: u64, used| format!("{id},MALLOC,PTA,N/A,{id},7,7,0,{id},\"{{size:1000,used:{used}}}\",,\n");
    let trace = read(format!("{MEMSCOPE}{}{}{}", row(1, 1000), row(2, 2000), row(3, 2000)));
    assert_eq!(trace.evidence, Evidence::Contradictory);
    assert_says(&trace.warnings[0], "blocks add up to 2.93 KiB at their peak, and its own total to 1.95 KiB");
}

#[test]
fn a_chrome_trace_has_stacks_and_steps_and_prefers_the_accelerator() {
    let step = |step: u64| {
        let at = |offset| 100 * step + offset;
        let block = |kind, bytes| {
            format!(r#""Device Type": {kind}, "Device Id": 0, "Bytes": {bytes}, "Addr": {step}"#)
        };
        [
            memory(at(30), &block(20, 512)),
            memory(at(60), &block(0, 9999)),
            memory(at(61), &block(0, -9999)),
            call("cpu_op", "aten::empty", [at(25), at(35)]),
            call("cpu_op", "aten::clone", [at(20), at(40)]),
            call(
                "python_function",
                &format!("<built-in method clone of Tensor object at {step}>"),
                [at(15), at(45)],
            ),
            call("python_function", "train.py(12): remember", [at(10), at(50)]),
            call("cpu_op", "aten::add", [at(5), at(10)]),
            call("user_annotation", &format!("ProfilerStep#{step}"), [at(0), at(100)]),
        ]
    };
    let trace = read(chrome((0..4).flat_map(step)));
    assert_eq!(growing(&trace), [("\"aten::clone\" from remember (train.py:12)".to_owned(), 3, 512)]);
    assert_eq!(trace.origins.frames(1).count(), 2);
}

#[test]
fn a_chrome_trace_may_have_whole_numbers_with_a_point() {
    let trace = |address: &str| {
        let state =
            r#""Device Type": 1.0, "Device Id": 3.0, "Total Allocated": 1536.0, "Total Reserved": 4096.0"#;
        chrome([memory(1, &format!(r#"{state}, "Bytes": 512.0, "Addr": {address}"#))])
    };
    let whole = read(trace("8.0"));
    assert_eq!(totals(&whole), [1024, 1536]);
    let real = whole.recorded.unwrap();
    assert_eq!((real.device, real.peak_reserved_bytes), (3, 4096));
    for address in ["1.8e19", "8.5", "\"8\""] {
        assert_says(&refusal(trace(address)), "not a whole number with all its digits");
    }
}

#[test]
fn an_old_chrome_trace_has_only_sizes() {
    let event = |(time, bytes): (u64, i64)| {
        memory(time, &format!(r#""Device Type": 0, "Device Id": -1, "Bytes": {bytes}"#))
    };
    let trace = read(chrome((0..).zip([100, -70, 100, -100, 30]).map(event)));
    assert_eq!(totals(&trace), [70, 170, 100, 200, 100, 130]);
}

#[test]
fn a_chrome_trace_that_ran_out_of_memory_gets_a_verdict() {
    let state = r#""Device Type": 1, "Device Id": 0, "Total Allocated": 1048576, "Total Reserved": 2097152"#;
    let refused = memory(2, &format!(r#"{state}, "Bytes": 8388608"#)).replace("[memory]", "[OutOfMemory]");
    let run = couloir(
        "replay -",
        &[],
        chrome([memory(1, &format!(r#"{state}, "Bytes": 512, "Addr": 1"#)), refused]),
    );
    assert_says(
        &run.output,
        "too much was live: the run needed 9.00 MiB, up to 7.00 MiB more than it could have",
    );
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_one_to_bring() {
    let record = "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Total Active(MB),Stream Ptr,Device Type\n";
    for (file, name, advice) in [
        (record, "memory_record.csv", "bring operator_memory.csv"),
        ("Component,Timestamp(us),Total Reserved(MB),Device\n", "npu_module_mem.csv", "bring the folder"),
        ("FuncInfo,StartTime(ns),EndTime(ns)\n", "memscope's trace of Python calls", "memscope_dump_"),
        ("SQLite format 3\0", "SQLite", "operator_memory.csv"),
        ("<!DOCTYPE html>\n<html>", "a web page", "bring the snapshot"),
        (&chrome([call("cpu_op", "aten::mm", [1, 2])]), "no [memory] events", "profile_memory=True"),
        (r#"[{"name": "aclnnAdd", "ts": "1.5", "args": {}}]"#, "trace_view.json", "operator_memory.csv"),
        ("[[1, 2], [[0, 1], [0, 2]]]", "export_memory_timeline", "export_chrome_trace"),
        (r#"{"segments": []}"#, "not a Chrome trace", "_dump_snapshot"),
        (
            "Name,Size(KB),Allocation Time(us),Allocation Total Allocated(KB)\n",
            "msprof",
            "operator_memory.csv",
        ),
        ("Op Name,Node Index Start,Node Index End,Size(KB)\n", "static_op_mem.csv", "operator_memory.csv"),
    ] {
        [name, advice].into_iter().for_each(|part| assert_says(&refusal(file), part));
    }
}

#[test]
fn a_table_that_was_saved_again_reads_the_same() {
    let run = Run::random(2, 50);
    let (operators, memscope) = (run.operators(), run.memscope());
    let with_semicolons =
        |table: &str| table.replace(',', ";").replace(";used", ",used").replace(";total", ",total");
    for (original, saved) in [
        (&operators, operators.replace('\t', "").replace(',', "\t")),
        (&operators, with_semicolons(&operators).replace('.', ",")),
        (
            &operators,
            format!("\u{feff}{}\n,,,\n", operators.replace('\n', ",,\r\n").replace("Size(KB)", "size (kb)")),
        ),
        (&operators, with_semicolons(&operators)),
        (&memscope, with_semicolons(&memscope)),
        (&memscope, memscope.to_lowercase()),
    ] {
        let trace = read(&saved);
        assert_eq!((events(&trace), trace.warnings), (events(&read(original)), vec![]), "{saved}");
    }
}

#[test]
fn a_column_that_is_retitled_or_doubled_is_named() {
    let run = Run::random(2, 50);
    for table in [run.operators(), run.memscope()] {
        let (header, rows) = table.split_once('\n').unwrap();
        let titles: Vec<_> = header.split(',').collect();
        let has_figures =
            |title: &&&str| !["ID", "Thread Id"].contains(title) && !title.starts_with("Call Stack");
        for title in titles.iter().filter(has_figures) {
            let retitled: Vec<_> =
                titles.iter().map(|other| if other == title { "mine" } else { other }).collect();
            let outcome = Trace::read("t", format!("{}\n{rows}", retitled.join(",")).as_bytes(), None);
            let message = outcome.map_or_else(|error| error.to_string(), |trace| trace.warnings.concat());
            assert_says(&message, &format!("line 1: the header has no `{title}` column"));
            assert_says(&refusal(format!("{title},{table}")), &format!("two `{title}` columns"));
        }
    }
}

#[test]
fn a_table_that_a_spreadsheet_has_rounded_says_so() {
    let table = |time: &str, total: &str| {
        format!("{OPERATORS}aten::mm,0.5,{time},1736408883694630,{total},2,1,2,2,NPU:0\n")
    };
    assert_eq!(read(table("1736408883694624", "1.00048828125")).warnings, [""; 0]);
    assert_says(&refusal(table("1736408883694620", "1.00048828125")), "rounded the times to 15 digits");
    assert_says(&read(table("1736408883694624", "1.0005")).warnings[0], "line 2: sizes have been rounded");
    let with_total = |total| table("1736408883694624", total);
    assert_eq!(read(with_total("\"1,125\"")).summary.peak_live_bytes, 9 * MIB / 8);
    assert_says(&refusal(with_total("\"1,452\"")), "\"1,452\", which is ambiguous");
    assert_says(&refusal(with_total("\"1,452.5\"")), "marks between thousands");
    let memscope = format!("{MEMSCOPE}1,MALLOC,PTA,N/A,1764753365728890000,7,7,0,512,{{size:512}},,\n");
    assert_says(&refusal(memscope), "rounded the times to 15 digits");
}

#[test]
fn a_table_may_be_sorted_but_not_filtered_repeated_or_rounded() {
    let run = Run::random(3, 200);
    let whole_number_in = |column: usize| {
        let round = |row: &str| {
            let mut cells: Vec<_> = row.split(',').collect();
            cells[column] = cells[column].split('.').next().unwrap();
            cells.join(",") + "\n"
        };
        run.operators().lines().map(round).collect::<String>()
    };
    let mut altered = vec![whole_number_in(1), whole_number_in(3), whole_number_in(4)];
    for table in [run.operators(), run.memscope()] {
        let (header, rows) = table.split_once('\n').unwrap();
        let join = |rows: &[&str]| format!("{header}\n{}\n", rows.join("\n"));
        let mut rows: Vec<_> = rows.lines().collect();
        altered
            .extend([join(&[&rows[..20], &rows[22..]].concat()), join(&[&rows[..22], &rows[20..]].concat())]);
        fastrand::Rng::with_seed(1).shuffle(&mut rows);
        let sorted = read(join(&rows));
        assert_eq!((events(&sorted), sorted.warnings), (events(&read(&table)), vec![]));
    }
    for table in altered {
        assert_says(&read(table).warnings.concat(), "add up");
    }
}

#[test]
fn a_damaged_log_says_where() {
    let table = format!("{OPERATORS}{PROFILE}");
    assert_says(
        &refusal(table.replace("100.5", "1.76425E+15")),
        "line 2: `Allocation Time(us)` is \"1.76425E+15\"",
    );
    assert_says(&refusal(table.replace("5120.0,", "")), "line 4: the row has 9 cells, but the header has 10");
    assert_says(
        &refusal(table.replace("10240.0", "1e30")),
        "line 2: the trace passes the limit of 16.00 TiB",
    );
    assert_says(&read(&table[..table.len() - 20]).warnings[0], "line 5: the file is cut short");
    let json = Run::random(1, 9).chrome();
    assert_says(&refusal(&json[..json.len() - 40]), "line 9: the JSON is cut short");
    assert_says(&refusal(json.replace("\"Bytes\"", "\"Size\"")), "no number for `Bytes` at line");
    let endless =
        format!(r#"{{"traceEvents": [{{"name": "{}"#, "x".repeat(limits::JSON_EVENT_BYTES as usize + 1));
    assert_says(&refusal(endless), "past the limit of 16.00 MiB");
}
