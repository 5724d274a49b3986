//! Any rows of `operator_memory.csv`, and after a zero byte any rows of `npu_module_mem.csv`.
#![no_main]

mod readers;

const OPERATORS: &[u8] = b"Name,Size(KB),Allocation Time(us),Release Time(us),Active Release Time(us),\
    Allocation Total Allocated(MB),Allocation Total Reserved(MB),Release Total Allocated(MB),\
    Release Total Reserved(MB),Stream Ptr,Device Type\n";
const MODULES: &[u8] = b"Component,Timestamp(us),Total Reserved(MB),Device\n";

libfuzzer_sys::fuzz_target!(|rows: &[u8]| {
    let (operators, modules) = rows.split_at(rows.iter().position(|&byte| byte == 0).unwrap_or(rows.len()));
    if let Some(mut trace) = readers::read(&[OPERATORS, operators].concat()) {
        let _ = trace.add_modules(&[MODULES, modules].concat()[..]);
    }
});
