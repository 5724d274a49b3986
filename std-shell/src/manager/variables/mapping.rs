//! A variable's memory in this process, and the handle to it.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::Weak;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};

use couloir_core::{Range, Refusal};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use super::locks::failed;
use crate::manager::{Error, Result};

const WORD: usize = size_of::<u64>();

pub(super) struct SharedMapping {
    pub(super) start: NonNull<u8>,
    len: usize,
    /// Set when its manager lets go of it, since a copy or a transport may keep it mapped for longer.
    pub(super) freed: AtomicBool,
}

// SAFETY: the memory belongs to no thread, and is reached only through atomics.
unsafe impl Send for SharedMapping {}
// SAFETY: as above.
unsafe impl Sync for SharedMapping {}

impl SharedMapping {
    pub(super) fn new(object: BorrowedFd<'_>, size: u64) -> Result<Self> {
        let len = isize::try_from(size).map_err(|_| Refusal::TooLarge(size))?.cast_unsigned();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { rustix::mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, object, 0) }
            .map_err(failed("mmap"))?;
        // SAFETY: advice on our own mapping. A kernel without huge pages refuses it, which is fine.
        let _ = unsafe { rustix::mm::madvise(start, len, Advice::LinuxHugepage) };
        let start = NonNull::new(start.cast()).ok_or(Refusal::Unsupported("a mapping at address 0"))?;
        Ok(Self { start, len, freed: AtomicBool::new(false) })
    }

    pub(super) fn range(&self) -> Range {
        Range::new(self.start.as_ptr().expose_provenance() as u64, self.len as u64)
    }

    /// The words that `len` bytes at `offset` touch: each with the part of it that they cover, and where in those
    /// bytes that part starts.
    fn words(
        &self,
        offset: u64,
        len: usize,
    ) -> Result<impl Iterator<Item = (&AtomicU64, std::ops::Range<usize>, usize)>> {
        crate::error::check_bounds(offset, len as u64, self.len as u64)?;
        let (start, end) = (offset as usize, offset as usize + len);
        // SAFETY: a mapping is whole pages, so it is aligned and has all of its last word. Atomics may be shared
        // with anybody.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len.div_ceil(WORD)) };
        Ok(words[start / WORD..end.div_ceil(WORD)].iter().zip(start / WORD..).map(move |(word, index)| {
            let (base, from) = (index * WORD, start.max(index * WORD));
            (word, from - base..end.min(base + WORD) - base, from - start)
        }))
    }
}

impl Drop for SharedMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it any more. If it cannot go, it is only leaked.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A handle to a shared host variable. It gives errors once the variable is freed or its manager finalized.
///
/// Other processes and the device can change the bytes at any time, so they are reached by copies or through the
/// addresses, never as a slice. Order those accesses yourself.
#[derive(Clone, Debug)]
pub struct Variable {
    pub(super) mapping: Weak<SharedMapping>,
    pub(super) device_addr: Option<u64>,
    pub(super) is_new: bool,
}

impl Variable {
    /// The host address and the padded size.
    pub fn range(&self) -> Result<Range> {
        Ok(self.mapping()?.range())
    }

    /// The address by which the device reaches it; on the host backend, the host address. Refused for a host-only
    /// variable.
    pub fn device_addr(&self) -> Result<u64> {
        self.mapping()?;
        Ok(self.device_addr.ok_or(Refusal::Unsupported("a host-only variable has no device address"))?)
    }

    /// Whether this manager made it, rather than attached to it.
    #[must_use]
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// Copies from `offset` into `bytes`.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        for (word, part, at) in self.mapping()?.words(offset, bytes.len())? {
            let value = word.load(Relaxed).to_ne_bytes();
            match bytes[at..].first_chunk_mut().filter(|_| part.len() == WORD) {
                Some(whole) => *whole = value,
                None => bytes[at..][..part.len()].copy_from_slice(&value[part]),
            }
        }
        fence(Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`, and leaves every other byte alone.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        fence(Release);
        for (word, part, at) in self.mapping()?.words(offset, bytes.len())? {
            let merge = |old: u64| {
                let mut value = old.to_ne_bytes();
                value[part.clone()].copy_from_slice(&bytes[at..][..part.len()]);
                Some(u64::from_ne_bytes(value))
            };
            match bytes[at..].first_chunk().filter(|_| part.len() == WORD) {
                Some(whole) => word.store(u64::from_ne_bytes(*whole), Relaxed),
                None => _ = word.fetch_update(Relaxed, Relaxed, merge),
            }
        }
        Ok(())
    }

    fn mapping(&self) -> Result<Arc<SharedMapping>> {
        self.mapping.upgrade().filter(|mapping| !mapping.freed.load(Relaxed)).ok_or(Error::VariableFreed)
    }
}
