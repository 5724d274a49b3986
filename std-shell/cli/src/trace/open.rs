//! Gives each file to the reader that its content calls for.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use super::builder::Builder;
use super::folder::Files;
use super::header::{self, Format};
use super::input::{self, Input};
use super::log::{chrome, memscope, modules, operators};
use super::{Fault, Trace, TraceError, native, snapshot, unusable};

impl Trace {
    /// Reads a file, a profiler's folder, or standard input for `-`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, TraceError> {
        Self::open_files(&Files::find(path.as_ref())?, None, |file| file)
    }

    /// The same, choosing among a file's devices. A file is read through `watch`, which can show progress.
    pub fn open_files<R: Read>(
        files: &Files,
        device: Option<usize>,
        watch: impl FnOnce(File) -> R,
    ) -> Result<Self, TraceError> {
        if files.events == Path::new("-") {
            return Self::read("standard input", io::stdin().lock(), device);
        }
        let name = files.events.display().to_string();
        let file = File::open(&files.events).map_err(|error| Fault::from(error).in_file(&name))?;
        let mut trace = Self::read(&name, watch(file), device)?;
        if let Some(path) = &files.modules {
            let added = File::open(path).map_err(Fault::from).and_then(|file| trace.read_modules(file));
            if let Err(fault) = added {
                trace.warnings.push(format!("left out {}", fault.in_file("npu_module_mem.csv")));
            }
        }
        Ok(trace)
    }

    /// Reads any kind of file, plain or gzip. `name` is for messages.
    pub fn read(name: &str, source: impl Read, device: Option<usize>) -> Result<Self, TraceError> {
        let read = || {
            let input = input::decompress(source)?;
            if input.is_pickle() {
                snapshot::read(BufReader::with_capacity(1 << 16, input), device, name)
            } else {
                read_text(input::text(input)?, device)?.finish(name)
            }
        };
        read().map_err(|fault| fault.in_file(name))
    }

    /// Adds what `npu_module_mem.csv` says that others held on the trace's device.
    pub fn add_modules(&mut self, source: impl Read) -> Result<(), TraceError> {
        self.read_modules(source).map_err(|fault| fault.in_file("npu_module_mem.csv"))
    }

    fn read_modules(&mut self, source: impl Read) -> Result<(), Fault> {
        let (Format::Modules, table) = header::open(input::text(input::decompress(source)?)?)? else {
            return Err("its header is not that of the profiler's table of modules".into());
        };
        let recorded = self.recorded.as_mut().ok_or("it goes only with operator_memory.csv")?;
        recorded.others.extend(modules::read(table, recorded.device)?);
        recorded.others.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        Ok(())
    }
}

fn read_text(text: Input<'_>, device: Option<usize>) -> Result<Builder, Fault> {
    if opens_json(text.head()) {
        return chrome::read(text, device);
    }
    let (format, table) = header::open(text)?;
    match format {
        Format::Trace if device.is_some_and(|device| device > 0) => {
            Err("--device chooses among the devices of a snapshot or a log, but this is a trace of one"
                .into())
        }
        Format::Trace => native::read(table),
        Format::Operators => operators::read(table, device),
        Format::Memscope => memscope::read(table, device),
        Format::Modules => Err(unusable::MODULES.into()),
    }
}

fn opens_json(head: &[u8]) -> bool {
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"' | b'}')) | (Some(b'['), Some(b'{' | b'[' | b']'))
    )
}
