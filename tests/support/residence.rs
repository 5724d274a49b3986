//! The memory of this process, as the kernel sees it.
#![allow(dead_code, reason = "each test program uses a part")]

/// In KiB and not in pages, whose size an emulator may misstate.
fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
    value.trim().parse::<usize>().unwrap() << 10
}

pub(crate) fn addresses_in_use() -> usize {
    status("VmSize:")
}

pub(crate) fn resident() -> usize {
    status("VmRSS:")
}

pub(crate) fn is_resident(page: *mut u8) -> bool {
    let mut state = 0;
    // SAFETY: one page is asked about, and one byte written.
    let result = unsafe { libc::mincore(page.cast(), 1, &mut state) };
    // An emulator refuses to look at a page that cannot be read.
    assert!(result == 0 || crate::child::is_emulated());
    state & 1 == 1
}

/// Whether the kernel's flags for the mapping around `addr` include this one, such as `hg` for huge pages.
pub(crate) fn mapping_has_flag(addr: u64, flag: &str) -> bool {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let end = |line: &str| u64::from_str_radix(line.split(' ').next()?.split_once('-')?.1, 16).ok();
    let mut lines = maps.lines().skip_while(|line| end(line).is_none_or(|end| end <= addr));
    lines.find(|line| line.starts_with("VmFlags")).unwrap().split(' ').any(|it| it == flag)
}
