//! Gives each file to the reader that its content calls for.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use super::builder::Builder;
use super::folder::Files;
use super::header::{Header, Tool};
use super::input::{self, Input};
use super::lines::Lines;
use super::log::{chrome, memscope, modules, operators};
use super::{Fault, Trace, TraceError, csv, snapshot, unusable};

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
                snapshot::read(buffered(input), device, name)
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
        let mut lines = Lines::new(buffered(input::text(input::decompress(source)?)?));
        let Ok(Header::Table(Tool::Modules, header)) = Header::find(&mut lines) else {
            return Err("its header is not that of the profiler's table of modules".into());
        };
        let recorded = self.recorded.as_mut().ok_or("it goes only with operator_memory.csv")?;
        recorded.others.extend(modules::read(lines, *header, recorded.device)?);
        recorded.others.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        Ok(())
    }
}

fn buffered(input: Input<'_>) -> BufReader<Input<'_>> {
    BufReader::with_capacity(1 << 16, input)
}

fn read_text(text: Input<'_>, device: Option<usize>) -> Result<Builder, Fault> {
    let head = text.head().trim_ascii_start();
    let advice = unusable::page(head);
    // A trace may have any title above its header, JSON included.
    if opens_json(head) && Header::find(&mut Lines::new(head)).is_err() {
        return chrome::read(text, device);
    }
    let mut lines = Lines::new(buffered(text));
    match Header::find(&mut lines).map_err(|fault| advice.map_or(fault, Fault::from))? {
        Header::Trace(_) if device.is_some_and(|device| device > 0) => {
            Err("--device chooses among the devices of a snapshot or a log, but this is a trace of one"
                .into())
        }
        Header::Trace(header) => csv::read(lines, header),
        Header::Table(Tool::Operators, header) => operators::read(lines, *header, device),
        Header::Table(Tool::Memscope, header) => memscope::read(lines, *header, device),
        Header::Table(Tool::Modules, _) => Err(unusable::MODULES.into()),
    }
}

fn opens_json(head: &[u8]) -> bool {
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"' | b'}')) | (Some(b'['), Some(b'{' | b'[' | b']'))
    )
}
