//! What the kernel and the process's limits allow. Nothing here allocates.
//!
//! It all comes from `/proc`. A program's filter of system calls lets other allocators read files, and may kill it for a call of ours.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::file::File;

/// The most addresses that are reserved at a time.
const AMPLE_RESERVATION: u64 = if usize::BITS >= 64 { 64 << 30 } else { 256 << 20 };
/// The share of a capped address space to reserve at a time. The rest of the process needs addresses too.
const SHARE_OF_CAP: u64 = 16;

pub(crate) fn os_page() -> u64 {
    // SAFETY: `sysconf` only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// The page that `/proc` counts in. Under an emulator that is its host's, which can be smaller than ours.
pub(super) fn kernel_page() -> u64 {
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    if KNOWN.load(Relaxed) == 0 {
        let listed =
            (os_page() > 4096).then(|| numbers_after(c"/proc/self/smaps", ["KernelPageSize:"])[0]).flatten();
        KNOWN.store(listed.map_or(os_page(), |kibibytes| os_page().min(kibibytes << 10)), Relaxed);
    }
    KNOWN.load(Relaxed)
}

/// It makes a call of its own, so it is not for a heap.
pub(crate) fn physical_memory() -> u64 {
    let info = rustix::system::sysinfo();
    (u128::from(info.totalram) * u128::from(info.mem_unit)) as u64
}

/// What one page table of eight-byte entries spans.
pub(crate) fn huge_page() -> u64 {
    os_page() * (os_page() / 8)
}

/// Whether the kernel charges for each address in full, and refuses a mapping when the machine's total is reached.
pub(crate) fn overcommit_is_strict() -> bool {
    const STRICT: u64 = 2;
    read_number(c"/proc/sys/vm/overcommit_memory") == Some(STRICT)
}

/// The bytes of private mappings that the process's limits allow it, if they are capped.
pub(crate) fn address_cap() -> Option<u64> {
    let [addresses, data] = numbers_after(c"/proc/self/limits", ["Max address space", "Max data size"]);
    addresses.into_iter().chain(data).min()
}

/// Whether the process has such a cap, for all that can be known.
pub(crate) fn may_be_capped() -> bool {
    address_cap().is_some() || File::open(c"/proc/self/limits").is_none()
}

/// Whether a filter may stand between this thread and the kernel.
pub(crate) fn may_be_filtered() -> bool {
    numbers_after(c"/proc/thread-self/status", ["Seccomp:"]) != [Some(0)]
}

pub(crate) fn reservation() -> u64 {
    address_cap().map_or(AMPLE_RESERVATION, |cap| AMPLE_RESERVATION.min(cap / SHARE_OF_CAP))
}

/// The largest block worth promising: like `malloc`, no more than memory and swap together.
pub(crate) fn largest_block() -> u64 {
    /// Where `/proc` does not say.
    const GUESS: u64 = 1 << 40;
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    if KNOWN.load(Relaxed) == 0 {
        let [memory, swap] = numbers_after(c"/proc/meminfo", ["MemTotal:", "SwapTotal:"]);
        let total = memory.map_or(GUESS, |kibibytes| (kibibytes + swap.unwrap_or(0)) << 10);
        KNOWN.store(total.min(isize::MAX as u64 / 2), Relaxed);
    }
    KNOWN.load(Relaxed)
}

/// The mappings that this process has, and may have.
pub(crate) fn mappings() -> Option<(u64, u64)> {
    let mut lines = 0;
    read_file(c"/proc/self/maps", |chunk| {
        lines += chunk.iter().filter(|&&byte| byte == b'\n').count() as u64
    })?;
    Some((lines, read_number(c"/proc/sys/vm/max_map_count")?))
}

/// The device's two numbers and the inode of the mapping around `addr`, if that is a shared one.
pub(crate) fn shared_file_at(addr: u64) -> Option<[u64; 3]> {
    // A line begins: start-end permissions offset major:minor inode
    let parse = |line: &[u8]| {
        let mut fields = line.utf8_chunks().next()?.valid().split(' ');
        let [range, permissions, _, device, inode] = [(); 5].map(|()| fields.next().unwrap_or_default());
        let hex = |(first, second)| {
            Some([u64::from_str_radix(first, 16).ok()?, u64::from_str_radix(second, 16).ok()?])
        };
        let ([start, end], [major, minor]) = (hex(range.split_once('-')?)?, hex(device.split_once(':')?)?);
        ((start..end).contains(&addr) && permissions.ends_with('s')).then_some([
            major,
            minor,
            inode.parse().ok()?,
        ])
    };
    let mut found = None;
    read_lines(c"/proc/self/maps", |line| found = found.or_else(|| parse(line)));
    found
}

fn read_number(path: &CStr) -> Option<u64> {
    numbers_after(path, [""])[0]
}

/// The number that follows each of `labels` at the start of a line.
fn numbers_after<const N: usize>(path: &CStr, labels: [&str; N]) -> [Option<u64>; N] {
    let mut numbers = [None; N];
    read_lines(path, |line| {
        let parse = |label: &str| {
            str::from_utf8(line.strip_prefix(label.as_bytes())?).ok()?.split_whitespace().next()?.parse().ok()
        };
        numbers.iter_mut().zip(labels).for_each(|(number, label)| *number = number.or_else(|| parse(label)));
    });
    numbers
}

/// Gives `take` the start of each line.
fn read_lines(path: &CStr, mut take: impl FnMut(&[u8])) {
    let (mut line, mut len) = ([0; 96], 0);
    read_file(path, |chunk| {
        for &byte in chunk {
            if byte == b'\n' {
                take(&line[..std::mem::take(&mut len)]);
            } else if len < line.len() {
                (line[len], len) = (byte, len + 1);
            }
        }
    });
}

fn read_file(path: &CStr, mut take: impl FnMut(&[u8])) -> Option<()> {
    let (file, mut buffer) = (File::open(path)?, [0; 2048]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Some(()),
            len => take(&buffer[..len]),
        }
    }
}
