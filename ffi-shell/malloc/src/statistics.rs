//! glibc's calls for statistics, with this heap's figures in their nearest meanings.

use std::ffi::{CString, c_int};
use std::io::Write;

use couloir::internal::AddressHeap;

use crate::keeping_errno;
use crate::thread::heap;

/// The pool is the one arena, and blocks with a mapping of their own are the mapped chunks.
#[unsafe(no_mangle)]
pub extern "C" fn mallinfo2() -> libc::mallinfo2 {
    let (live, held) = keeping_errno(|| (heap().live_bytes(), AddressHeap::heap().stats()));
    let (hblks, hblkhd) = AddressHeap::alone();
    let (arena, uordblks) = (held.held_bytes.saturating_sub(hblkhd), live.saturating_sub(hblkhd));
    let (fordblks, keepcost) =
        (arena.saturating_sub(uordblks), held.held_bytes.saturating_sub(held.used_bytes));
    libc::mallinfo2 {
        arena,
        hblks,
        hblkhd,
        uordblks,
        fordblks,
        keepcost,
        ordblks: 0,
        smblks: 0,
        usmblks: 0,
        fsmblks: 0,
    }
}

/// As in glibc, the figures wrap.
#[unsafe(no_mangle)]
pub extern "C" fn mallinfo() -> libc::mallinfo {
    let it = mallinfo2();
    let [arena, hblks, hblkhd, uordblks, fordblks, keepcost] =
        [it.arena, it.hblks, it.hblkhd, it.uordblks, it.fordblks, it.keepcost].map(|figure| figure as c_int);
    libc::mallinfo {
        arena,
        hblks,
        hblkhd,
        uordblks,
        fordblks,
        keepcost,
        ordblks: 0,
        smblks: 0,
        usmblks: 0,
        fsmblks: 0,
    }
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
