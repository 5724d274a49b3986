//! Which file each address of code comes from. The kernel is asked, since the loader would take its lock.

use std::ops::Range;

use super::files::read;

pub(super) struct Mapping {
    pub(super) addresses: Range<u64>,
    pub(super) offset: u64,
    pub(super) path: String,
}

impl Mapping {
    /// Whether it is a shared library that has only couloir's code.
    pub(super) fn is_ours(&self) -> bool {
        self.path.rsplit('/').next().is_some_and(|name| name.starts_with("libcouloir"))
    }
}

/// The executable mappings of files. The program's is the first, as `pprof` expects.
pub(super) fn of_code() -> Vec<Mapping> {
    let text = read("/proc/thread-self/maps").unwrap_or_default();
    let mut mappings: Vec<_> = String::from_utf8_lossy(&text).lines().filter_map(parse).collect();
    // SAFETY: it only reads what the kernel told the process.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) } as u64;
    if let Some(program) = mappings.iter().position(|mapping| mapping.addresses.contains(&entry)) {
        mappings.swap(0, program);
    }
    mappings
}

fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.splitn(6, ' ');
    let number = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.next()?.split_once('-')?;
    fields.next().filter(|access| access.contains('x'))?;
    let offset = number(fields.next()?)?;
    let path = fields.nth(2).map(str::trim_start).filter(|path| path.starts_with('/'))?;
    Some(Mapping { addresses: number(start)?..number(end)?, offset, path: path.into() })
}
