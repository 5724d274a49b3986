//! The `couloir` program.

mod commands;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use commands::{doctor, replay, report};

/// A memory manager for Huawei Ascend accelerators and their hosts.
#[derive(Parser)]
#[command(name = "couloir", version)]
#[command(after_help = "Exit status: 0 done, 1 out of memory or a failed check, 2 bad input or usage.")]
enum Command {
    /// Run a trace, a PyTorch memory snapshot or a profiler's log through a pool, beside models of PyTorch's and GE's allocators
    Replay(replay::Arguments),
    /// Say why a recorded run ran out of memory, and draw where its memory goes, as one HTML file
    Report(report::Arguments),
    /// Say which drivers and devices are here, test couloir on them, and time the drivers' calls
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "couloir: {}", failure.message);
    ExitCode::from(failure.status)
}
