//! What the kernel and the process's limits allow. Nothing here allocates.

use std::ffi::CStr;

/// The most addresses that are reserved at a time.
const AMPLE_RESERVATION: u64 = if usize::BITS >= 64 { 64 << 30 } else { 256 << 20 };
/// The share of a capped address space to reserve at a time. The rest of the process needs addresses too.
const SHARE_OF_CAP: u64 = 16;

pub(crate) fn os_page() -> u64 {
    // SAFETY: `sysconf` only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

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
    let cap = |resource| {
        let mut limit = libc::rlimit64 { rlim_cur: u64::MAX, rlim_max: u64::MAX };
        // SAFETY: `limit` is valid to write.
        unsafe { libc::getrlimit64(resource, &mut limit) };
        limit.rlim_cur
    };
    Some(cap(libc::RLIMIT_AS).min(cap(libc::RLIMIT_DATA))).filter(|&cap| cap != u64::MAX)
}

pub(crate) fn reservation() -> u64 {
    address_cap().map_or(AMPLE_RESERVATION, |cap| AMPLE_RESERVATION.min(cap / SHARE_OF_CAP))
}

/// The largest block worth promising: like `malloc`, no more than memory and swap together.
pub(crate) fn largest_block() -> u64 {
    let info = rustix::system::sysinfo();
    let total = (u128::from(info.totalram) + u128::from(info.totalswap)) * u128::from(info.mem_unit);
    total.min(isize::MAX as u128 / 2) as u64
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
    let (mut line, mut len, mut found) = ([0; 96], 0, None);
    read_file(c"/proc/self/maps", |chunk| {
        for &byte in chunk {
            if byte == b'\n' {
                found = found.or_else(|| parse(&line[..len]));
                len = 0;
            } else if len < line.len() {
                (line[len], len) = (byte, len + 1);
            }
        }
    })?;
    found
}

fn read_number(path: &CStr) -> Option<u64> {
    let mut number = None;
    read_file(path, |chunk| number = number.or_else(|| str::from_utf8(chunk).ok()?.trim().parse().ok()))?;
    number
}

fn read_file(path: &CStr, mut take: impl FnMut(&[u8])) -> Option<()> {
    use rustix::fs::{Mode, OFlags};

    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut buffer = [0; 2048];
    loop {
        match rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut buffer)).ok()? {
            0 => return Some(()),
            len => take(&buffer[..len]),
        }
    }
}
