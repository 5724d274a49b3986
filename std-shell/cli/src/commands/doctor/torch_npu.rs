//! The checks under torch_npu. The Python package makes them in a process of its own, and tells of them in lines of JSON.

use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use serde::Deserialize;

use super::checks::{Outcome, Verdict};
use super::report::Report;
use super::sharing::MARK;
use crate::commands::Failure;

/// For one step, which may be the compiling of the shim.
const PATIENCE: Duration = Duration::from_secs(900);
/// How much of its standard error explains a crash.
const LAST_LINES: usize = 12;

#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    Fact { fact: String, text: String },
    Begin { begin: String },
    Skipped { skipped: String },
    Failed { failed: String },
    Word(String),
}

pub(super) fn check(report: &mut Report, python: &Path, device: u32) -> Result<(), Failure> {
    report.section(&format!("torch_npu on device {device}"))?;
    let mut process = match Process::start(python, device) {
        Ok(process) => process,
        Err(error) => return report.check("start", || Err(format!("{}: {error}", python.display()).into())),
    };
    let mut has_died = false;
    while let Some(line) = process.next_line() {
        match line {
            Line::Fact { fact, text } => report.fact(&fact, &text)?,
            Line::Begin { begin } => report.check(&begin, || match process.next_line() {
                Some(Line::Word(word)) if word == "passed" => Ok(Verdict::Passed),
                Some(Line::Skipped { skipped }) => Ok(Verdict::Skipped(skipped.into())),
                Some(Line::Failed { failed }) => Err(failed.into()),
                _ => {
                    has_died = true;
                    process.end().and(Err("Python ended without an answer".into()))
                }
            })?,
            _ => {}
        }
    }
    if has_died { Ok(()) } else { report.check("exit", || process.end()) }
}

struct Process {
    child: Child,
    lines: Receiver<Line>,
    errors: std::fs::File,
    has_hung: bool,
}

impl Process {
    fn start(python: &Path, device: u32) -> io::Result<Self> {
        let errors = tempfile::tempfile()?;
        let mut child = Command::new(python)
            .args(["-m", "couloir._doctor", &device.to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(errors.try_clone()?)
            .spawn()?;
        let (output, (sender, lines)) = (child.stdout.take().map(BufReader::new), mpsc::channel());
        // The frameworks print there too.
        let parse = |line: Vec<u8>| serde_json::from_slice(line.strip_prefix(MARK.as_bytes())?).ok();
        std::thread::spawn(move || {
            let lines = output.into_iter().flat_map(|output| output.split(b'\n')).map_while(Result::ok);
            lines.filter_map(parse).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines, errors, has_hung: false })
    }

    fn next_line(&mut self) -> Option<Line> {
        let line = (!self.has_hung).then(|| self.lines.recv_timeout(PATIENCE))?;
        self.has_hung = matches!(line, Err(RecvTimeoutError::Timeout));
        line.ok()
    }

    fn end(&mut self) -> Outcome {
        self.has_hung.then(|| self.child.kill()).transpose()?;
        let how = match self.child.wait()? {
            _ if self.has_hung => format!("was silent for {} s", PATIENCE.as_secs()),
            status if status.success() => return Ok(Verdict::Passed),
            status => format!("ended with {status}"),
        };
        let mut bytes = Vec::new();
        self.errors.rewind().and_then(|()| self.errors.read_to_end(&mut bytes))?;
        let text = String::from_utf8_lossy(&bytes);
        let last: Vec<_> = text.lines().skip(text.lines().count().saturating_sub(LAST_LINES)).collect();
        Err(format!("Python {how}\n{}", last.join("\n")).into())
    }
}
