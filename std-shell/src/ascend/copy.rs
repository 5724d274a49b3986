//! Copies: checked against their blocks, ordered after the work on them, and routed between devices.

use std::time::Duration;

use couloir_core::{Block, BlockInfo, Range, Refusal};

use super::pools::{Ascend, device_under};
use super::stream::Stream;
use crate::drivers::acl::{api::Direction, captures::end_abandoned, card::Card};
use crate::logging::say;
use crate::{DriverError, Error, Pin, Pool, Result};

/// How much crosses the host at a time, between devices that cannot reach each other.
const STAGING_BYTES: u64 = 8 << 20;

/// One end of a copy, as the caller names it.
#[derive(Clone, Copy)]
pub(super) enum End {
    Host(u64),
    Device(u64, Option<u32>),
}

impl End {
    pub(super) fn host(memory: *const u8) -> Self {
        Self::Host(memory.expose_provenance() as u64)
    }
}

#[derive(Clone, Copy)]
pub(super) enum When<'a> {
    Now,
    On(&'a Stream),
}

/// One end of a copy, checked.
struct Side {
    range: Range,
    /// `None` on the host.
    device: Option<&'static Card>,
    /// Absent for memory that is not ours.
    block: Option<PinnedBlock>,
}

/// A block that cannot be freed or suspended for now.
pub(super) struct PinnedBlock {
    pub(super) pool: Pool,
    info: BlockInfo,
    _pin: Pin,
}

impl Ascend {
    /// Queues a copy from the host on `stream`, after the streams that use the destination or may write to the source.
    /// Neither block is reused until it is done. Unless the source is pinned, the host waits for the copy.
    ///
    /// # Safety
    /// Memory that is not in one of couloir's pools must be valid for `len` bytes until the copy is done. Until then
    /// nothing else may use the destination, or write to the source.
    pub unsafe fn upload_on(&self, from: *const u8, to: u64, len: u64, stream: &Stream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.route(End::host(from), End::Device(to, None), len, When::On(stream)) }
    }

    /// As [`Ascend::upload_on`], to the host.
    ///
    /// # Safety
    /// As for [`Ascend::upload_on`].
    pub unsafe fn download_on(&self, from: u64, to: *mut u8, len: u64, stream: &Stream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.route(End::Device(from, None), End::host(to), len, When::On(stream)) }
    }

    /// As [`Ascend::upload_on`], on one device or between two. Memory that is not in one of couloir's pools is taken to
    /// be on the stream's device. Between devices without peer access, the host waits and carries the bytes.
    ///
    /// # Safety
    /// As for [`Ascend::upload_on`].
    pub unsafe fn copy_on(&self, from: u64, to: u64, len: u64, stream: &Stream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.route(End::Device(from, None), End::Device(to, None), len, When::On(stream)) }
    }

    /// Queues the filling of `len` bytes of the stream's device with `byte`, after the streams that use them.
    ///
    /// # Safety
    /// As for [`Ascend::upload_on`].
    pub unsafe fn fill_on(&self, to: u64, byte: u8, len: u64, stream: &Stream) -> Result<()> {
        self.runtime().check_process()?;
        stream.check_runtime(self.runtime())?;
        if len == 0 {
            return Ok(());
        }
        let side = self.side(End::Device(to, Some(stream.device())), len, When::On(stream))?;
        stream.raw().drain_launches()?;
        side.block.iter().try_for_each(|held| join_users(&held.pool, &held.info, stream, false))?;
        // SAFETY: the range is inside a pinned block, or the caller vouches for it.
        stream.run(|api, stream| unsafe {
            api.fill_async(to as usize, len as usize, byte.into(), len as usize, stream)
        })
    }

    /// # Safety
    /// As for [`Ascend::upload_on`].
    pub(super) unsafe fn route(&self, from: End, to: End, len: u64, when: When<'_>) -> Result<()> {
        self.runtime().check_process()?;
        if let When::On(stream) = when {
            stream.check_runtime(self.runtime())?;
        }
        // Some releases refuse an empty copy.
        if len == 0 {
            return Ok(());
        }
        let (from, to) = (self.side(from, len, when)?, self.side(to, len, when)?);
        if from.device.is_some() && to.device.is_some() && from.range.addr.abs_diff(to.range.addr) < len {
            return if from.range == to.range { Ok(()) } else { Err(Refusal::BadRange(to.range).into()) };
        }
        // SAFETY: each side is inside a pinned block, or the caller vouches for it.
        unsafe {
            match when {
                When::Now => self.copy_now(&from, &to),
                When::On(stream) => queue(&from, &to, stream, self.config().timeout),
            }
        }
    }

    fn side(&self, end: End, len: u64, when: When<'_>) -> Result<Side> {
        let (End::Host(addr) | End::Device(addr, _)) = end;
        let range = Range::new(addr, len);
        if addr == 0 || addr.checked_add(len).is_none_or(|end| usize::try_from(end).is_err()) {
            return Err(Refusal::BadRange(range).into());
        }
        let End::Device(_, named) = end else {
            let block = if_ours(self.owner_of(addr).and_then(|pool| pin_range(&pool, range)))?;
            if block.as_ref().is_some_and(|held| !held.pool.is_host_memory()) {
                return Err(Refusal::BadRange(range).into());
            }
            return Ok(Side { range, device: None, block });
        };
        let named = named.map(|device| self.runtime().device(device).map(|_| device)).transpose()?;
        let likely = named.unwrap_or_else(Self::likely_device);
        let found = if_ours(self.with_any_pool(addr, likely, |pool| {
            let device = device_under(pool).ok_or(Refusal::BadRange(range))?;
            Ok((pin_range(pool, range)?, device))
        }))?;
        let device = match (&found, named, when) {
            (&Some((_, device)), Some(named), _) if named != device => {
                return Err(Error::WrongDevice { addr, device, named });
            }
            (&Some((_, device)), ..) | (None, Some(device), _) => device,
            (None, None, When::On(stream)) => stream.device(),
            (None, None, When::Now) => self.runtime().current_device()?,
        };
        Ok(Side { range, device: Some(self.runtime().device(device)?), block: found.map(|(held, _)| held) })
    }

    /// # Safety
    /// Both sides must be valid.
    unsafe fn copy_now(&self, from: &Side, to: &Side) -> Result<()> {
        // The pools refuse to wait for as long as an abandoned capture is open.
        end_abandoned();
        let mut waited = None;
        for side in [from, to] {
            if let Some(held) = &side.block {
                held.pool.core().wait_for_block(held.info.block)?;
            }
            // Memory that is not ours may have work on any stream.
            if let Some(device) =
                side.device.filter(|device| side.block.is_none() && waited != Some(device.id))
            {
                self.wait_for_device(device.id)?;
                waited = Some(device.id);
            }
        }
        match (from.device, to.device) {
            // ACL copies virtual memory between devices only on a stream.
            // SAFETY: passed on from the caller.
            (Some(source), Some(target)) if source.id != target.id && unsafe { connect(source, to) } => {
                let stream = self.copy_stream(source.id)?;
                // SAFETY: as above. The blocks stay pinned until the copy is done, or their pools know of it.
                let copied =
                    unsafe { launch(from, to, stream) }.and_then(|()| stream.finish(self.config().timeout));
                // After a failure it may still be queued. After a success their frees need no fence.
                for held in blocks(from, to).filter(|_| copied.is_err()) {
                    if held.pool.core().use_on(held.info.block, stream.id()).is_err() {
                        std::mem::forget(held.pool.pin_block(held.info.block));
                    }
                }
                copied
            }
            // SAFETY: passed on from the caller.
            _ => Ok(unsafe { copy_blocking(from, to) }?),
        }
    }
}

/// The sides' blocks, of those that are ours.
fn blocks<'a>(from: &'a Side, to: &'a Side) -> impl Iterator<Item = &'a PinnedBlock> {
    from.block.iter().chain(&to.block)
}

pub(super) fn pin_range(pool: &Pool, range: Range) -> Result<PinnedBlock> {
    let info = pool.block_containing(range.addr)?;
    crate::error::check_bounds(range.addr - info.block.addr(), range.len, info.size)?;
    Ok(PinnedBlock { pool: pool.clone(), info, _pin: pool.pin_block(info.block)? })
}

fn if_ours<T>(found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(Error::Refused(Refusal::ForeignAddress(_) | Refusal::Closed)) => Ok(None),
        found => found.map(Some),
    }
}

/// The streams that may be working on a block.
pub(super) fn users(pool: &Pool, block: Block, include_readers: bool) -> Result<Vec<crate::Stream>> {
    Ok((0..)
        .map_while(|index| pool.core().user_of(block, index, include_readers).transpose())
        .collect::<Result<_, _>>()?)
}

/// Orders `stream` after the other streams that use a block of `pool`, and makes it one of them. Streams that only read are not
/// ordered after each other.
pub(super) fn join_users(pool: &Pool, info: &BlockInfo, stream: &Stream, only_reads: bool) -> Result<()> {
    let mut joined = Vec::new();
    // Each fence runs the launch hook, which may add a user.
    let next = |joined: &[crate::Stream]| -> Result<_> {
        let users = users(pool, info.block, !only_reads)?;
        Ok(users.into_iter().find(|user| *user != stream.id() && !joined.contains(user)))
    };
    // A graph cannot wait for work outside it. Whoever launches it orders that.
    let has_unknown_users = pool.core().has_unknown_users(info.block)?;
    if (has_unknown_users || next(&joined)?.is_some()) && !stream.is_capturing()? {
        // No stream can be made to wait for those, so the host does.
        has_unknown_users.then(|| pool.core().wait_for_block(info.block)).transpose()?;
        let timeout = pool.core().config().timeout;
        while let Some(other) = next(&joined)? {
            stream
                .fence_after(other, timeout)?
                .map_or(Ok(()), |fence| stream.wait_for_fence(&fence, timeout))?;
            joined.push(other);
        }
    }
    let core = pool.core();
    Ok(if only_reads { core.read_on(info.block, stream.id()) } else { core.use_on(info.block, stream.id()) }?)
}

/// # Safety
/// Both sides must be valid until the copy is done.
unsafe fn queue(from: &Side, to: &Side, stream: &Stream, timeout: Duration) -> Result<()> {
    stream.raw().drain_launches()?;
    for (side, only_reads) in [(from, true), (to, false)] {
        side.block.iter().try_for_each(|held| join_users(&held.pool, &held.info, stream, only_reads))?;
    }
    // SAFETY: passed on from the caller.
    unsafe {
        if connect(stream.context().device, from) && connect(stream.context().device, to) {
            return launch(from, to, stream);
        }
        if stream.is_capturing()? {
            return Err(Refusal::Capturing.into());
        }
        stream.finish(timeout)?;
        Ok(copy_blocking(from, to)?)
    }
}

/// Lets `runner` reach a side, and says whether it can. If not, for whatever reason, the host still can.
///
/// # Safety
/// The side must be valid.
unsafe fn connect(runner: &'static Card, side: &Side) -> bool {
    let Some(owner) = side.device.filter(|owner| owner.id != runner.id) else { return true };
    let attempt = || -> Result<bool, DriverError> {
        // SAFETY: passed on from the caller.
        let share = || unsafe { owner.pages.share(side.range, runner.id) }.map(|()| true);
        Ok(runner.reach(owner)? && owner.reach(runner)? && share()?)
    };
    attempt().inspect_err(|error| say!(Debug, "copying through the host: {error}")).unwrap_or(false)
}

fn direction(from: &Side, to: &Side) -> Direction {
    match (from.device, to.device) {
        (None, _) => Direction::Upload,
        (_, None) => Direction::Download,
        _ => Direction::OnDevice,
    }
}

/// # Safety
/// Both sides must be valid until the copy is done, and within the stream's reach.
unsafe fn launch(from: &Side, to: &Side, stream: &Stream) -> Result<()> {
    let (source, target, len) = (from.range.addr as usize, to.range.addr as usize, from.range.len as usize);
    // SAFETY: passed on from the caller.
    stream.run(|api, stream| unsafe { api.copy_async(target, len, source, len, direction(from, to), stream) })
}

/// Copies at once, through the host if the sides are on two devices.
///
/// # Safety
/// Both sides must be valid, and have no work left.
unsafe fn copy_blocking(from: &Side, to: &Side) -> Result<(), DriverError> {
    let Range { addr: source, len } = from.range;
    // SAFETY: passed on from the caller; the staging buffer is ours, and as long as any piece.
    unsafe {
        match (from.device, to.device) {
            (Some(near), Some(far)) if near.id != far.id => {
                let mut staging = vec![0_u8; len.min(STAGING_BYTES) as usize];
                let host = staging.as_mut_ptr().expose_provenance() as u64;
                (0..len).step_by(STAGING_BYTES as usize).try_for_each(|offset| {
                    let piece = (len - offset).min(STAGING_BYTES);
                    near.copy(source + offset, host, piece, Direction::Download)?;
                    far.copy(host, to.range.addr + offset, piece, Direction::Upload)
                })
            }
            (near, far) => {
                near.or(far).map_or(Ok(()), |one| one.copy(source, to.range.addr, len, direction(from, to)))
            }
        }
    }
}
