//! For tests that measure or change the whole process.

use std::process::Command;

/// Runs the calling test in a process of its own, where other tests do not disturb it, nor it them.
pub(crate) fn alone(test: impl FnOnce()) {
    const MARK: &str = "COULOIR_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output =
        child.args(["--exact", std::thread::current().name().unwrap()]).env(MARK, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}

pub(crate) fn pages_in_statm(field: usize) -> usize {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    statm.split(' ').nth(field).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

pub(crate) fn resident() -> usize {
    pages_in_statm(1)
}

pub(crate) fn is_resident(page: *mut u8) -> bool {
    let mut state = 0;
    // SAFETY: one page is asked about, and one byte written.
    assert_eq!(unsafe { libc::mincore(page.cast(), 1, &mut state) }, 0);
    state & 1 == 1
}
