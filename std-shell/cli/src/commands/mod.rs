//! The commands, and what they share: their input, their output and their exit status.

pub(crate) mod doctor;
pub(crate) mod replay;
pub(crate) mod report;
mod summary;

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use couloir_cli::replay::Stop;
use couloir_cli::trace::{Files, Trace};
use couloir_cli::words::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Why a command failed, and the exit status that says so.
pub(crate) struct Failure {
    pub(crate) status: u8,
    pub(crate) message: String,
}

impl Failure {
    /// Out of memory, or a failed check.
    pub(crate) fn of_run(cause: impl ToString) -> Self {
        Self { status: 1, message: printable(&cause.to_string()) }
    }

    /// Bad input or usage.
    pub(crate) fn of_input(cause: impl ToString) -> Self {
        Self { status: 2, ..Self::of_run(cause) }
    }
}

impl From<Stop> for Failure {
    fn from(stop: Stop) -> Self {
        Self::of_run(stop)
    }
}

#[derive(clap::Args)]
struct Input {
    /// A PyTorch memory snapshot, a Chrome trace of torch.profiler, the Ascend profiler's operator_memory.csv or its
    /// folder, memscope's CSV, or a couloir trace; plain or gzip; - for standard input
    trace: PathBuf,
    /// Which of the file's devices to read [default: the one that ran out of memory, or else the busiest]
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// Add 32 bytes to each request, as torch_npu does [default: if the snapshot is from an NPU]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    npu_padding: Option<bool>,
}

impl Input {
    /// Reads the trace, and says whether its requests are padded.
    fn read(&self) -> Result<(Trace, bool), Failure> {
        let files = Files::find(&self.trace).map_err(Failure::of_input)?;
        let bar = match files.events.metadata().ok().filter(|file| file.is_file()) {
            Some(file) => progress("{spinner} reading {wide_bar} {percent}%", file.len()),
            None => progress("{spinner} reading", 0),
        };
        let trace =
            Trace::open_files(&files, self.device, |file| bar.wrap_read(file)).map_err(Failure::of_input)?;
        drop(bar);
        for warning in &trace.warnings {
            let _ = writeln!(io::stderr(), "couloir: warning: {}: {warning}", printable(&trace.name));
        }
        let needs_padding = trace.recorded.as_ref().is_some_and(|recorded| recorded.npu_padding);
        Ok((trace, self.npu_padding.unwrap_or(needs_padding)))
    }

    /// Refuses an output that is the input under any name.
    fn ensure_spared_by(&self, output: &Path, setting: &str) -> Result<(), Failure> {
        let identity = |path: &Path| {
            path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
        };
        let Files { events, modules } = Files::find(&self.trace).map_err(Failure::of_input)?;
        let events = if events == Path::new("-") { "/dev/stdin".into() } else { events };
        let mut inputs = [Some(events), modules].into_iter().flatten();
        if identity(output).is_some_and(|output| inputs.any(|input| Some(output) == identity(&input))) {
            return Err(Failure::of_input(format!(
                "{setting} names the input, {}, and would overwrite it",
                output.display()
            )));
        }
        Ok(())
    }
}

/// A progress display on standard error, if that is a terminal. It clears itself when it is dropped.
fn progress(template: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::of_input(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}
