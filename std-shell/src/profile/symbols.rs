//! The names of functions, from a file's symbol table. They go in the profile, since `go tool pprof` cannot find them itself,
//! and so that it can be read on another machine. Debug information is left alone: reading it takes far more memory.

use std::collections::BTreeMap;

use object::elf::{PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, STT_FUNC};
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use rustix::fs::OFlags;
use rustix::mm::{MapFlags, ProtFlags};

use super::mappings::Mapping;
use crate::os::file::File;

#[cfg(target_pointer_width = "64")]
type Header = object::elf::FileHeader64<object::NativeEndian>;
#[cfg(target_pointer_width = "32")]
type Header = object::elf::FileHeader32<object::NativeEndian>;

/// The mangled name of the function at each address, where it is known.
pub(super) type Names = BTreeMap<u64, Option<String>>;

/// Fills in the names of the addresses in `mapping`. Returns `None` if there are none, or the file cannot be read.
pub(super) fn find(mapping: &Mapping, names: &mut Names) -> Option<()> {
    names.range(mapping.addresses.clone()).next()?;
    let file = File::open_with(&mapping.path, OFlags::RDONLY).ok()?;
    let len = usize::try_from(rustix::fs::fstat(&file).ok()?.st_size).ok()?;
    // SAFETY: a new mapping disturbs nothing, and nothing borrows it when it goes. The file's code is running, so a change to
    // it would break the program anyway.
    unsafe {
        let start =
            rustix::mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE, &file, 0).ok()?;
        let found = find_in(std::slice::from_raw_parts(start.cast(), len), mapping, names);
        let _ = rustix::mm::munmap(start, len);
        found
    }
}

#[allow(clippy::useless_conversion, reason = "a word may have 32 bits")]
fn find_in(elf: &[u8], mapping: &Mapping, names: &mut Names) -> Option<()> {
    let header = Header::parse(elf).ok()?;
    let endian = header.endian().ok()?;
    // A mapping starts on a page, so it can take in the end of the segment before.
    let offset = names.range(mapping.addresses.clone()).next()?.0 - mapping.addresses.start + mapping.offset;
    let segment = header.program_headers(endian, elf).ok()?.iter().find(|segment| {
        let (start, len) = segment.file_range(endian);
        segment.p_type(endian) == PT_LOAD && offset.checked_sub(start).is_some_and(|into| into < len)
    })?;
    let linked = u64::from(segment.p_vaddr(endian)).wrapping_sub(segment.file_range(endian).0);
    let shift = mapping.addresses.start.wrapping_sub(mapping.offset).wrapping_sub(linked);
    let sections = header.sections(endian, elf).ok()?;
    // Exported names come first, since they are the known ones of a function that has several.
    for kind in [SHT_DYNSYM, SHT_SYMTAB] {
        let table = sections.symbols(endian, elf, kind).ok()?;
        for symbol in table.iter().filter(|symbol| symbol.st_type() == STT_FUNC) {
            let start = u64::from(symbol.st_value(endian)).wrapping_add(shift);
            let end = start.saturating_add(symbol.st_size(endian).into());
            for (_, name) in names.range_mut(start..end).filter(|(_, name)| name.is_none()) {
                *name =
                    table.symbol_name(endian, symbol).ok().map(|name| String::from_utf8_lossy(name).into());
            }
        }
    }
    Some(())
}
