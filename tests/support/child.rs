//! Running a test, or a program that cargo built, in a process of its own.
#![allow(dead_code, reason = "each test program uses a part")]

use std::env;
use std::ffi::OsStr;
use std::process::Command;

const MARK: &str = "COULOIR_TEST_CHILD";

/// The emulator that cargo runs this target's programs with, and its arguments.
fn runner() -> Option<String> {
    env::var(format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", env::consts::ARCH.to_uppercase())).ok()
}

pub(crate) fn is_emulated() -> bool {
    runner().is_some()
}

/// A command for a program of this target.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let runner = runner().unwrap_or_default();
    let mut words = runner.split_whitespace().map(OsStr::new).chain([program.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// A command for one test of this program, whose environment has only what the runner and the sanitizers need.
pub(crate) fn test_named(name: &str) -> Command {
    let is_needed = |name: &str| name == "PATH" || name.ends_with("_RUNNER") || name.ends_with("SAN_OPTIONS");
    let needed = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_needed));
    let mut command = command(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", name]).env_clear().envs(needed);
    command
}

pub(crate) fn this_test() -> Command {
    test_named(std::thread::current().name().unwrap())
}

/// Runs the calling test again in a process that `set_up` prepares. Returns `true` there, and `false` here once it
/// has passed there.
#[track_caller]
pub(crate) fn in_child(set_up: impl FnOnce(&mut Command) -> &mut Command) -> bool {
    if env::var_os(MARK).is_some() {
        return true;
    }
    let output = set_up(this_test().arg("--show-output").env(MARK, "1")).output().unwrap();
    let [report, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}{errors}", output.status);
    report.lines().filter(|line| line.starts_with("skipped")).for_each(|line| println!("{line}"));
    false
}

/// Runs a test where others do not disturb it, nor it them.
#[track_caller]
pub(crate) fn alone(test: impl FnOnce()) {
    if in_child(|child| child) {
        test();
    }
}
