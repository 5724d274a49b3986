//! Suspend and resume, with the contents kept on the host meanwhile if the caller wants them.

use couloir_core::{Range, Refusal};

use super::Pool;
use super::state::Saved;
use crate::{DriverError, Result};

/// What becomes of the bytes in a pool's blocks while it is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are lost: right for a cache that will be refilled.
    Discard,
    /// They are copied to the host, and back on resuming.
    Save,
}

impl Pool {
    /// Waits for all queued work, then gives every page back to the device and keeps the addresses. Blocks can
    /// still be freed, but nothing may touch them until [`resume`](Self::resume).
    ///
    /// It is refused during a capture, while memory is borrowed or pinned, and on a backend without virtual
    /// memory. After any error nothing is lost that was to be saved, and the pool is running again if it can be.
    pub fn suspend(&self, contents: Contents) -> Result<()> {
        let mut saved = self.0.saved.try_lock().ok_or(Refusal::Busy)?;
        if self.is_suspended() {
            return Err(Refusal::Suspended.into());
        }
        saved.clear();
        let suspended = self
            .core()
            .suspend(|run| if contents == Contents::Save { self.save(&mut saved, run) } else { Ok(()) });
        saved.sort_unstable_by_key(|&(addr, _)| addr);
        if suspended.is_err() && !(self.is_suspended() && self.restore(&saved).is_err()) {
            *saved = Saved::default();
        }
        Ok(suspended?)
    }

    /// Puts pages behind every block again, at the same addresses. After an error the pool is still suspended,
    /// with all that was saved, and the call can be repeated.
    pub fn resume(&self) -> Result<()> {
        let mut saved = self.0.saved.try_lock().ok_or(Refusal::Busy)?;
        self.restore(&saved)?;
        *saved = Saved::default();
        Ok(())
    }

    /// Whether the pool has given its pages back.
    #[must_use]
    pub fn is_suspended(&self) -> bool {
        self.core().is_suspended()
    }

    fn save(&self, saved: &mut Saved, run: Range) -> Result<(), DriverError> {
        let mut bytes = Vec::new();
        let len = usize::try_from(run.len).ok().filter(|&len| bytes.try_reserve_exact(len).is_ok());
        bytes.resize(
            len.ok_or(DriverError::new("saving a pool to the host", libc::ENOMEM.into(), "ENOMEM"))?,
            0,
        );
        // SAFETY: the run is backed, its work has finished, and no block is borrowed while the pool suspends.
        unsafe { self.driver().read(run.addr, &mut bytes) }?;
        saved.push((run.addr, bytes));
        Ok(())
    }

    fn restore(&self, saved: &Saved) -> Result<()> {
        // Blocks may have been freed meanwhile, so a run that comes back need not be one that was saved.
        Ok(self.core().resume(|run| {
            let first = saved.partition_point(|(start, bytes)| start + bytes.len() as u64 <= run.addr);
            saved[first..].iter().take_while(|(start, _)| *start < run.end()).try_for_each(
                |(start, bytes)| {
                    let part = &bytes[run.addr.saturating_sub(*start) as usize
                        ..bytes.len().min((run.end() - start) as usize)];
                    // SAFETY: the run is backed again, and no block can be borrowed until the pool has resumed.
                    unsafe { self.driver().write(run.addr.max(*start), part) }
                },
            )
        })?)
    }
}
