//! glibc's calls for statistics, with this heap's figures in their nearest meanings.

use std::ffi::{CString, c_int};
use std::io::Write;

use couloir::internal::AddressHeap;

use crate::keeping_errno;
use crate::thread::heap;

/// One of glibc's two structs, whose figures wrap if they are `int`. The pool is the one arena, and blocks with a mapping of their
/// own are the mapped chunks.
macro_rules! figures {
    ($info:ident) => {{
        let (live, held) = keeping_errno(|| (heap().live_bytes(), AddressHeap::heap().stats()));
        let (count, mapped) = AddressHeap::alone();
        let (arena, in_use) = (held.held_bytes.saturating_sub(mapped), live.saturating_sub(mapped));
        let idle = held.held_bytes.saturating_sub(held.used_bytes);
        let [arena, hblks, hblkhd, uordblks, fordblks, keepcost] =
            [arena, count, mapped, in_use, arena.saturating_sub(in_use), idle].map(|figure| figure as _);
        let [ordblks, smblks, usmblks, fsmblks] = [0; 4];
        libc::$info { arena, hblks, hblkhd, uordblks, fordblks, keepcost, ordblks, smblks, usmblks, fsmblks }
    }};
}

#[unsafe(no_mangle)]
pub extern "C" fn mallinfo2() -> libc::mallinfo2 {
    figures!(mallinfo2)
}

#[unsafe(no_mangle)]
pub extern "C" fn mallinfo() -> libc::mallinfo {
    figures!(mallinfo)
}

#[unsafe(no_mangle)]
pub extern "C" fn malloc_stats() {
    let it = mallinfo2();
    let lines = |system: usize, in_use: usize| {
        format!("system bytes     = {system:10}\nin use bytes     = {in_use:10}\n")
    };
    let (pool, total) = (lines(it.arena, it.uordblks), lines(it.arena + it.hblkhd, it.uordblks + it.hblkhd));
    let _nowhere_else_to_say_it = write!(std::io::stderr(), "Arena 0:\n{pool}Total (incl. mmap):\n{total}");
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if options != 0 {
        return libc::EINVAL;
    }
    let (libc::mallinfo2 { arena, hblks, hblkhd, fordblks, .. }, peak) =
        (mallinfo2(), AddressHeap::heap().stats().peak_held_bytes);
    let free = format!(
        r#"<total type="fast" count="0" size="0"/>{}<total type="rest" count="0" size="{fordblks}"/>"#,
        '\n'
    );
    let system =
        format!(r#"<system type="current" size="{arena}"/>{}<system type="max" size="{peak}"/>"#, '\n');
    let mapped = format!(r#"<total type="mmap" count="{hblks}" size="{hblkhd}"/>"#);
    let lines = [
        r#"<malloc version="1">"#,
        r#"<heap nr="0">"#,
        &free,
        &system,
        "</heap>",
        &free,
        &mapped,
        &system,
        "</malloc>\n",
    ];
    // SAFETY: the caller vouches for the stream.
    CString::new(lines.join("\n")).map_or(-1, |text| unsafe { libc::fputs(text.as_ptr(), stream) }.min(0))
}
