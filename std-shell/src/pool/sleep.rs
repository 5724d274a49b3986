//! Suspend and resume, with the contents kept on the host meanwhile if the caller wants them.

use std::collections::HashSet;

use couloir_core::{Extent, ExtentKind, Range, Refusal};

use super::Pool;
use super::saved::Saved;
use crate::{Error, Result};

/// What becomes of the bytes in a pool's blocks while it is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are lost: right for a cache that will be refilled.
    Discard,
    /// Those of live blocks and private sets are copied to the host, and back on resuming. An Ascend device does that
    /// with queued copies through pinned memory, or through ordinary memory if it can pin too little.
    Save,
}

impl Pool {
    /// Waits for all queued work, then gives every page back to the device and keeps the addresses. Blocks can
    /// still be freed, but nothing may touch them until [`resume`](Self::resume).
    ///
    /// It is refused during a capture, while memory is borrowed, pinned or exported, and on a backend without virtual
    /// memory. After any error nothing is lost that was to be saved, and the pool is running again if it can be.
    pub fn suspend(&self, contents: Contents) -> Result<()> {
        self.suspend_with(contents, &HashSet::new())
    }

    /// Like [`suspend`](Self::suspend) with [`Contents::Save`], but the blocks that start at the addresses in `discarded`
    /// may lose their bytes. Other addresses there are ignored.
    pub fn suspend_discarding(&self, discarded: impl IntoIterator<Item = u64>) -> Result<()> {
        self.suspend_with(Contents::Save, &discarded.into_iter().collect())
    }

    fn suspend_with(&self, contents: Contents, discarded: &HashSet<u64>) -> Result<()> {
        let mut saved = self.0.saved.try_lock().ok_or(Refusal::Busy)?;
        if self.is_suspended() {
            return Err(Refusal::Suspended.into());
        }
        let suspended = self.core().suspend(|| match contents {
            Contents::Save => {
                let mut extents = self.extents_as_used();
                extents.retain(|it| {
                    !(matches!(it.kind, ExtentKind::Live(_)) && discarded.contains(&it.range.addr))
                });
                // SAFETY: the pool is backed, its work has finished, and no block is borrowed while it suspends.
                unsafe { saved.save(&self.core().backend().0, &extents) }
            }
            Contents::Discard => Ok(()),
        });
        if suspended.is_err() && !(self.is_suspended() && self.restore(&mut saved).is_err()) {
            saved.clear();
        }
        suspended.map_err(|error| self.naming_exports(error.into()))
    }

    /// A [walk](Self::walk) in which the freed memory of private sets lies at the addresses that their graphs use.
    fn extents_as_used(&self) -> Vec<Extent> {
        let mut extents = Vec::new();
        for mut extent in self.walk() {
            let (mut rest, is_freed) =
                (extent.range, matches!(extent.kind, ExtentKind::Free | ExtentKind::Pending));
            while rest.len > 0 {
                extent.range =
                    if is_freed && extent.set.is_some() { self.core().last_used_at(rest) } else { rest };
                rest = Range::between(rest.addr + extent.range.len, rest.end());
                extents.push(extent);
            }
        }
        extents.sort_by_key(|extent| extent.range.addr);
        extents
    }

    fn naming_exports(&self, error: Error) -> Error {
        if error != Refusal::Pinned.into() || self.0.exported.lock().is_empty() {
            return error;
        }
        Error::Exported(self.0.exported.lock().keys().map(|&(addr, len)| Range::new(addr, len)).collect())
    }

    /// Puts pages behind every block again, at the same addresses. After an error the pool is still suspended,
    /// with all that was saved, and the call can be repeated.
    pub fn resume(&self) -> Result<()> {
        let mut saved = self.0.saved.try_lock().ok_or(Refusal::Busy)?;
        self.restore(&mut saved).map(|()| saved.clear())
    }

    /// With `true`, takes the host memory for [saving](Contents::Save) the present contents now, and from then on keeps
    /// it between suspends, since pinning memory can take far longer than copying to it. With `false`, the default,
    /// each resume gives it back.
    pub fn keep_backup(&self, keep: bool) -> Result<()> {
        self.core().ensure_open()?;
        let mut saved = self.0.saved.try_lock().ok_or(Refusal::Busy)?;
        if keep {
            saved.keep(&self.core().backend().0, &self.extents_as_used())?;
        } else {
            saved.stop_keeping();
        }
        Ok(())
    }

    /// Whether the pool has given its pages back.
    #[must_use]
    pub fn is_suspended(&self) -> bool {
        self.core().is_suspended()
    }

    /// Gives the backup of a closed pool back.
    pub(super) fn drop_backup(&self) {
        self.0.saved.try_lock().into_iter().for_each(|mut saved| *saved = Saved::default());
    }

    fn restore(&self, saved: &mut Saved) -> Result<()> {
        // SAFETY: the pool is backed again, and no block can be borrowed until it has resumed.
        self.core()
            .resume(|| unsafe { saved.restore(&self.extents_as_used()) })
            .map_err(|error| self.explain(error))
    }
}
