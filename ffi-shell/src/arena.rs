//! Arenas: the blocks of one session, freed together.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir::{Arena, ArenaConfig, Mark};

use crate::argument::{Versioned, pointer, read_versioned, unless_zero, write_versioned};
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::status::{COULOIR_BUSY, COULOIR_OK, couloir_status};
use crate::streams::couloir_stream;

/// A bump allocator for the blocks of one session or request, which are all freed together. It serves one call at
/// a time: one that overlaps another gives `COULOIR_BUSY`, so give each thread its own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_arena {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

// The lock is only ever tried, so neither a callback nor a forked child can hang on it.
handle!(couloir_arena, Arena, "arena", spin::Mutex<Arena>);

impl couloir_arena {
    fn alone<T>(self, body: impl FnOnce(&mut Arena) -> Outcome<T>) -> Outcome<T> {
        let busy = || Failed::new(COULOIR_BUSY, "another call is using the arena");
        self.with(|arena| {
            let mut arena = arena.try_lock().ok_or_else(busy)?;
            arena.pool().ensure_not_gone()?;
            body(&mut arena)
        })
    }
}

/// An arena's settings.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_arena_config {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// The stream whose work uses the blocks. Without one, a reset says that the work on them is done.
    pub stream: *const couloir_stream,
    /// The most that the blocks may take, counting the alignment and padding between them. Default: no limit.
    pub quota: u64,
    /// The size of the first chunk taken from the pool. Later ones double, up to 8 MiB. Default: 256 KiB.
    pub chunk_size: u64,
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_arena_config {}

/// # Safety
///
/// `config` is null or as long as it says, and its stream is null or valid.
pub(crate) unsafe fn read_arena_config(config: *const couloir_arena_config) -> Outcome<ArenaConfig> {
    let mut ours = ArenaConfig::new();
    if !config.is_null() {
        // SAFETY: the caller vouches for the struct.
        let theirs = unsafe { read_versioned(config) }?;
        // SAFETY: and for its stream.
        ours.stream = unsafe { theirs.stream.as_ref() }.map(couloir_stream::id);
        ours.quota = unless_zero(theirs.quota);
        ours.chunk_size = unless_zero(theirs.chunk_size).unwrap_or(ours.chunk_size);
    }
    Ok(ours)
}

/// What an arena has taken.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_arena_usage {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// Bytes in blocks, with their alignment and padding.
    pub used_bytes: u64,
    /// Bytes in chunks.
    pub held_bytes: u64,
    /// The number of chunks.
    pub chunks: u64,
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_arena_usage {}

/// A point to rewind an arena to; it needs no destroying. It gives `COULOIR_BAD_HANDLE` once the arena has been
/// reset, or rewound to an earlier one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_mark {
    /// Opaque.
    pub parts: [u64; 4],
}

/// Makes an empty arena on `pool`. `config` may be NULL for the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_arena_create(
    pool: couloir_pool,
    config: *const couloir_arena_config,
    arena: Option<&mut MaybeUninit<couloir_arena>>,
) -> couloir_status {
    call_with_out(arena, || {
        // SAFETY: the caller vouches for the settings.
        let ours = unsafe { read_arena_config(config) }?;
        couloir_arena::create(pool.with(|pool| Ok(pool.arena(ours)?.into()))?)
    })
}

/// Frees every block, after the work queued so far on their streams, and destroys the handle.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_arena_destroy(arena: couloir_arena) -> couloir_status {
    call(|| arena.destroy())
}

/// Allocates `size` bytes. `align` is a power of two, which may be below the pool's alignment, or 0 for that.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_arena_allocate(
    arena: couloir_arena,
    size: u64,
    align: u64,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    // A bump is a few instructions, so the frame that can report a failure would be most of the call.
    let Some(addr) = addr else { return allocate_slowly(arena, size, align, None) };
    let Some(bumped) = arena.try_fast(|arena| arena.try_lock()?.bump(size, unless_zero(align))) else {
        return allocate_slowly(arena, size, align, Some(addr));
    };
    addr.write(pointer(bumped));
    COULOIR_OK
}

#[inline(never)]
extern "C" fn allocate_slowly(
    arena: couloir_arena,
    size: u64,
    align: u64,
    addr: Option<&mut MaybeUninit<*mut c_void>>,
) -> couloir_status {
    call_with_out(addr, || {
        arena.alone(|arena| {
            let block = if align == 0 { arena.allocate(size) } else { arena.allocate_aligned(size, align) };
            Ok(pointer(block?.addr()))
        })
    })
}

/// Says that the blocks allocated so far are also used on `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_arena_use_on(
    arena: couloir_arena,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    call(|| arena.alone(|arena| Ok(arena.use_on(couloir_stream::required(stream)?)?)))
}

/// Marks the present point.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_arena_mark(
    arena: couloir_arena,
    mark: Option<&mut MaybeUninit<couloir_mark>>,
) -> couloir_status {
    call_with_out(mark, || {
        let [first, second] = arena.alone(|arena| Ok(arena.mark()?.to_parts()))?;
        Ok(couloir_mark { parts: [first, second, 0, 0] })
    })
}

/// Frees the blocks allocated since `mark`, after the work queued so far on their streams. The mark stays valid.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_arena_rewind(arena: couloir_arena, mark: couloir_mark) -> couloir_status {
    call(|| arena.alone(|arena| Ok(arena.rewind(Mark::from_parts([mark.parts[0], mark.parts[1]]))?)))
}

/// Frees every block, after the work queued so far on their streams.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_arena_reset(arena: couloir_arena) -> couloir_status {
    call(|| arena.alone(|arena| Ok(arena.reset()?)))
}

/// Frees every block, with `stream` as in `couloir_pool_free_after`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_arena_reset_after(
    arena: couloir_arena,
    stream: Option<&couloir_stream>,
) -> couloir_status {
    call(|| arena.alone(|arena| Ok(arena.reset_after(couloir_stream::after(stream))?)))
}

/// Reads what the arena has taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_arena_stats(
    arena: couloir_arena,
    usage: *mut couloir_arena_usage,
) -> couloir_status {
    call(|| {
        let couloir::ArenaStats { used_bytes, held_bytes, chunks, .. } =
            arena.alone(|arena| Ok(arena.stats()))?;
        // SAFETY: the caller passes a struct as long as it says.
        unsafe {
            write_versioned(usage, couloir_arena_usage { struct_size: 0, used_bytes, held_bytes, chunks })
        }
    })
}
