//! The contents of a suspended pool: which bytes are worth keeping, and where they lie on the host.

use std::sync::Arc;

use couloir_core::{Extent, ExtentKind, Range};

use crate::DriverError;
use crate::drivers::{Backup, Driver, Part};

/// Some drivers queue only copies of whole multiples of this.
const COPY_UNIT: u64 = 64;
/// Neighbours share one copy if no more padding than this lies between them.
const MOST_PADDING: u64 = 4096;

#[derive(Default)]
pub(super) struct Saved {
    backup: Option<Box<dyn Backup>>,
    /// What the backup holds, in address order.
    parts: Vec<Part>,
    /// Whether the backup outlasts its contents.
    is_kept: bool,
}

impl Saved {
    /// Makes the backup large enough for a pool with these `extents`, and keeps it from now on.
    pub(super) fn keep(&mut self, driver: &Arc<dyn Driver>, extents: &[Extent]) -> Result<(), DriverError> {
        if self.parts.is_empty() {
            self.make_room(driver, &parts_in_use(extents))?;
        }
        self.is_kept = true;
        Ok(())
    }

    pub(super) fn stop_keeping(&mut self) {
        self.is_kept = false;
        self.backup.take_if(|_| self.parts.is_empty());
    }

    pub(super) fn clear(&mut self) {
        self.parts = Vec::new();
        self.backup.take_if(|_| !self.is_kept);
    }

    /// # Safety
    /// `extents` must be those of a pool on `driver`, whose memory is backed and not in use.
    pub(super) unsafe fn save(
        &mut self,
        driver: &Arc<dyn Driver>,
        extents: &[Extent],
    ) -> Result<(), DriverError> {
        let parts = parts_in_use(extents);
        self.make_room(driver, &parts)?;
        // SAFETY: there is room for the parts, and the caller vouches for their memory.
        self.backup.iter_mut().try_for_each(|backup| unsafe { backup.save(&parts) })?;
        self.parts = parts;
        Ok(())
    }

    /// Puts back what is still in use: blocks may have been freed meanwhile, and their pages be gone.
    ///
    /// # Safety
    /// As for [`save`](Self::save), and it must be the same pool.
    pub(super) unsafe fn restore(&mut self, extents: &[Extent]) -> Result<(), DriverError> {
        let overlaps = |wanted: Range| {
            let first = self.parts.partition_point(|part| part.range.end() <= wanted.addr);
            self.parts[first..].iter().take_while(move |part| part.range.addr < wanted.end()).map(
                move |part| {
                    let range =
                        Range::between(part.range.addr.max(wanted.addr), part.range.end().min(wanted.end()));
                    Part { range, offset: part.offset + (range.addr - part.range.addr) }
                },
            )
        };
        let parts: Vec<_> = parts_in_use(extents).iter().flat_map(|wanted| overlaps(wanted.range)).collect();
        // SAFETY: each part lies in one that was saved, and the caller vouches for their memory.
        self.backup.iter_mut().try_for_each(|backup| unsafe { backup.restore(&parts) })
    }

    fn make_room(&mut self, driver: &Arc<dyn Driver>, parts: &[Part]) -> Result<(), DriverError> {
        let len = parts.last().map_or(0, |last| last.offset + last.range.len);
        if self.backup.as_ref().map_or(0, |backup| backup.capacity()) < len {
            // The old one goes first, since the host may not have room for both.
            self.backup = None;
            self.backup = Some(driver.backup(len).map_or_else(|| Pageable::boxed(driver, len), Ok)?);
        }
        Ok(())
    }
}

/// The live blocks, and all the memory of private sets: a graph's outputs can lie in blocks that have been freed.
fn parts_in_use(extents: &[Extent]) -> Vec<Part> {
    let (mut parts, mut joins_at) = (Vec::<Part>::new(), None);
    for &Extent { range, kind, set, .. } in extents {
        let len = match kind {
            ExtentKind::Live(info) => info.size.next_multiple_of(COPY_UNIT).min(range.len),
            ExtentKind::Free | ExtentKind::Pending if set.is_some() => range.len,
            _ => {
                joins_at = None;
                continue;
            }
        };
        match parts.last_mut() {
            Some(last) if joins_at == Some(range.addr) => last.range.len = range.addr + len - last.range.addr,
            last => {
                let offset =
                    last.map_or(0, |last| (last.offset + last.range.len).next_multiple_of(COPY_UNIT));
                parts.push(Part { range: Range::new(range.addr, len), offset });
            }
        }
        joins_at = (range.len - len <= MOST_PADDING).then(|| range.end());
    }
    parts
}

/// A backup in ordinary memory, filled by blocking copies.
struct Pageable {
    driver: Arc<dyn Driver>,
    bytes: Vec<u8>,
}

impl Pageable {
    fn boxed(driver: &Arc<dyn Driver>, len: u64) -> Result<Box<dyn Backup>, DriverError> {
        let mut bytes = Vec::new();
        let len = usize::try_from(len).ok().filter(|&len| bytes.try_reserve_exact(len).is_ok());
        bytes.resize(
            len.ok_or(DriverError::new("saving a pool to the host", libc::ENOMEM.into(), "ENOMEM"))?,
            0,
        );
        Ok(Box::new(Self { driver: Arc::clone(driver), bytes }))
    }
}

fn span(part: &Part) -> std::ops::Range<usize> {
    part.offset as usize..(part.offset + part.range.len) as usize
}

impl Backup for Pageable {
    fn capacity(&self) -> u64 {
        self.bytes.len() as u64
    }

    unsafe fn save(&mut self, parts: &[Part]) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        parts
            .iter()
            .try_for_each(|part| unsafe { self.driver.read(part.range.addr, &mut self.bytes[span(part)]) })
    }

    unsafe fn restore(&mut self, parts: &[Part]) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        parts
            .iter()
            .try_for_each(|part| unsafe { self.driver.write(part.range.addr, &self.bytes[span(part)]) })
    }
}
