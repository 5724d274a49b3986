//! The pool's public methods. The modules are listed lowest first, and each uses only those above it.
#![deny(unsafe_code)]

mod state;

mod warm;

mod slow;

mod stitch;

mod supply;

mod capture;

mod allocate;

mod checks;

mod restart;
mod sleep;

pub use allocate::run::Allocated;
use allocate::{at_once, plan, run, tables};
use slow::{Locked, Parts, Reach, SlowPath, fences, waits};
pub use state::{Freed, MemoryChange};
use state::{LARGE_ZONE, Phase, SetState, State};
use supply::{host, reclaim};

use crate::deadline::Deadline;
use crate::inventory::Unsealed;
use crate::lock::Mutex;
use crate::sibling::{Requests, Stage, Waited};
use crate::streams::{NO_STREAM, Name};
use crate::table::Id;
use crate::{
    After, Backend, Block, BlockInfo, Check, Corruption, Entry, Error, EventKind, Extent, Inventory,
    MemoryKind, Moment, Operand, Platform, PoolConfig, PrivateSet, Properties, Range, Refusal, Request,
    Restored, Sibling, Stats, Story, Stream, TableSource,
};

/// A caching allocator over a [`Backend`]. With a paged backend, an allocation succeeds whenever the pages that
/// live blocks touch fit.
///
/// A warm call takes the lock once and calls nothing. A slow one claims what it needs under the lock, calls the
/// backend with the lock released, then commits or rolls back; other threads carry on meanwhile.
///
/// Dropping the pool [closes](Self::close) it.
pub struct Pool<B: Backend, P: Platform> {
    parts: Parts<B, P>,
}

/// What [`Pool::walk`] saw, all at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Walk {
    /// How many extents the pool has, whether or not they fitted.
    pub extents: usize,
    /// The sequence number of the first event that the walk does not reflect.
    pub sequence: u64,
}

impl<B: Backend, P: Platform> Pool<B, P> {
    /// A pool that holds nothing yet. It calls the backend, and checks `config`, when it is first used or
    /// [started](Self::start).
    pub const fn new(backend: B, platform: P, config: PoolConfig, tables: &'static dyn TableSource) -> Self {
        Self { parts: Parts { state: Mutex::new(State::new(tables)), config, backend, platform } }
    }

    /// Reads the backend's properties and checks the settings, unless that has been done.
    pub fn start(&self) -> Result<(), Refusal> {
        self.parts.lock_started().map(drop)
    }

    /// Adds memory to a pool of [fixed ranges](MemoryKind::Fixed). Blocks never span two ranges.
    pub fn add_range(&self, range: Range) -> Result<(), Refusal> {
        let mut state = self.parts.lock_started()?;
        state.ensure_running()?;
        if state.properties().kind != MemoryKind::Fixed {
            return Err(Refusal::Unsupported("adding a range to a pool whose backend supplies the memory"));
        }
        let charge = self.parts.budgets().charge_whole(range.len);
        let mut charge = charge.ok_or(Refusal::BadConfig("the range is larger than the limit allows"))?;
        state.add_region(range, LARGE_ZONE, &mut charge).map(drop)
    }

    /// [Sizes the tables](Self::reserve_with_streams) for `blocks` more live blocks, 16 streams, and as many uses as blocks.
    pub fn reserve(&self, blocks: u32) -> Result<(), Refusal> {
        self.reserve_with_streams(blocks, 16, blocks)
    }

    /// Sizes the tables for `blocks` more live blocks with a hole beside each, for `streams` streams at a time, and for
    /// `uses` more [uses](Self::use_on) of live blocks at a time. Call it after adding ranges.
    ///
    /// Within those numbers the tables of blocks and streams never grow. When freed blocks have taken up the records, an
    /// allocation waits for their work instead.
    pub fn reserve_with_streams(&self, blocks: u32, streams: u16, uses: u32) -> Result<(), Refusal> {
        self.parts.lock_started()?.reserve_tables(blocks, streams, uses)
    }

    /// Changes the limit of the pool's budget. Its pools give back the idle memory that they hold above the limit, waiting
    /// for the work on it. Live blocks stay, and no request is served that does not fit under the limit beside them.
    pub fn set_limit(&self, limit: Option<u64>) {
        self.parts.budgets().own.set_limit(limit);
        self.obey_limit(true);
        self.parts.for_each_sibling(Reach::Device, |sibling| sibling.obey_limit_for_sibling());
    }

    /// After a budget's limit has been lowered: gives back what its pools hold above that, as far as this one has it idle.
    /// Unless it `waits`, memory whose work is unfinished stays for later requests to give back.
    pub fn obey_limit(&self, waits: bool) {
        // What cannot go back now is tried again by each request, which reports the error.
        let _ = checks::obey_limit(&self.parts, waits);
        let _ = reclaim::obey_limit(&self.parts, waits);
    }

    /// Allocates a block.
    #[inline(always)]
    pub fn allocate(&self, request: impl Into<Request>) -> Result<Block, Error<B::Error>> {
        self.allocate_in_detail(request).map(|allocated| allocated.block)
    }

    /// Allocates a block, and tells more of it.
    #[inline(always)]
    pub fn allocate_in_detail(&self, request: impl Into<Request>) -> Result<Allocated, Error<B::Error>> {
        let request @ Request { size, stream, .. } = request.into();
        let thread = self.framework_thread();
        let mut state = self.parts.lock_for_warm_path();
        thread.inspect(|&thread| state.release_latest_of_thread(thread));
        let Some((block, len)) = warm::allocate(&mut state, &request) else {
            // Passing on `request` itself would make the warm path store all of it first.
            let Request {
                align,
                hint,
                is_exact,
                set,
                has_own_pages,
                is_declared,
                is_overwritten,
                tag,
                addressed,
                ..
            } = request;
            let slowly = Request::new(size)
                .align(align)
                .on(stream)
                .tag(tag)
                .addressed(addressed)
                .overwritten(is_overwritten)
                .own_pages(has_own_pages);
            let slowly = if is_declared { slowly.declared() } else { slowly };
            let slowly =
                hint.map_or(slowly, |addr| if is_exact { slowly.at(addr) } else { slowly.hint(addr) });
            return self.allocate_slowly(state, set.map_or(slowly, |set| slowly.in_set(set)));
        };
        self.parts.unlock_and_emit(state, || EventKind::Allocated { addr: block.addr, size, stream });
        Ok(Allocated::new(block, len))
    }

    /// Allocates a block out of memory that is ready, or refuses with [`Refusal::WouldBlock`]. It only tries the lock, waits
    /// for nothing, and calls neither the backend nor the table source, so an interrupt handler can use it under any lock.
    ///
    /// So the tables must have [room](Self::reserve), and an ordinary allocation must have come first on the request's
    /// stream: an [addressed](Request::addressed) one, if the request is. A hint is not followed. An
    /// [observer](Self::observe) hears of the block as usual.
    pub fn try_allocate(&self, request: impl Into<Request>) -> Result<Block, Refusal> {
        let request @ Request { size, stream, .. } = request.into();
        let mut state = self.parts.state.try_lock().ok_or(Refusal::WouldBlock)?;
        let block = at_once::allocate(&mut state, &self.parts.config, request)?;
        self.parts.unlock_and_emit(state, || EventKind::Allocated { addr: block.addr, size, stream });
        Ok(block)
    }

    /// Changes a block's size and keeps its address and contents, or refuses with
    /// [`Refusal::NoRoom`](crate::Refusal::NoRoom) if the addresses after it are not free and ready.
    pub fn resize(&self, block: Block, size: u64) -> Result<(), Error<B::Error>> {
        let deadline = &mut self.parts.deadline();
        let mut state = tables::make_room(&self.parts, self.parts.lock_started()?, deadline)?;
        if let Some(want) = plan::resize(&mut state, block, size)? {
            if self.parts.platform.inspector().is_some() {
                drop(state);
                return checks::grow(&self.parts, &want, deadline).map(drop);
            }
            return run::serve(&self.parts, state, &want, deadline).map(drop);
        }
        self.unlock_after_free(state, Some(EventKind::Resized { addr: block.addr, size }));
        Ok(())
    }

    /// Frees a block, after the work queued so far on its stream. That stream may reuse it at once.
    #[inline]
    pub fn free(&self, block: Block) -> Result<(), Refusal> {
        self.free_after(block, After::OwnStream)
    }

    /// Frees a block, after the work that `after` names.
    #[inline]
    pub fn free_after(&self, block: Block, after: After) -> Result<(), Refusal> {
        let thread = self.framework_thread();
        let mut state = self.parts.lock_for_warm_path();
        let Ok(id) = state.resolve_unchecked(block) else {
            drop(state);
            return self.free_if_checked(|state| state.resolve(block), Some(after)).map(drop);
        };
        let needs_fences = warm::free(&mut state, id, after, thread)?;
        self.finish_free(state, block.addr, needs_fences);
        Ok(())
    }

    /// Frees the [addressed](Request::addressed) block that starts at `addr`.
    #[inline(always)]
    pub fn free_address(&self, addr: u64, after: After) -> Result<(), Refusal> {
        let thread = self.framework_thread();
        let mut state = self.parts.lock_for_warm_path();
        let Some((id, _)) = state.unindex(addr) else {
            drop(state);
            return self.free_if_checked(move |state| state.block_at(addr), Some(after)).map(drop);
        };
        let needs_fences = warm::free(&mut state, id, after, thread).inspect_err(|_| state.reindex(id))?;
        self.finish_free(state, addr, needs_fences);
        Ok(())
    }

    /// Like [`free`](Self::free), for an owner that cannot try again, such as a destructor. A pinned block is freed by its
    /// last [`unpin`](Self::unpin).
    #[inline]
    pub fn give_up(&self, block: Block) -> Result<(), Refusal> {
        let (thread, state) = (self.framework_thread(), self.parts.lock_for_warm_path());
        let Ok(id) = state.resolve_unchecked(block) else {
            drop(state);
            return self.free_if_checked(|state| state.resolve(block), None).map(drop);
        };
        self.free_unless_pinned(state, id, block.addr, thread)
    }

    /// Like [`give_up`](Self::give_up), for the [addressed](Request::addressed) block that starts at `addr`.
    #[inline(always)]
    pub fn give_up_address(&self, addr: u64) -> Result<Freed, Refusal> {
        let (thread, mut state) = (self.framework_thread(), self.parts.lock_for_warm_path());
        let Some((id, freed)) = state.unindex(addr) else {
            drop(state);
            return self.free_if_checked(move |state| state.block_at(addr), None);
        };
        self.free_unless_pinned(state, id, addr, thread).map(|()| freed)
    }

    /// Gives idle pages or segments back until at most `keep` idle bytes remain, and returns the bytes that went.
    /// It waits for the work on them if it must. Reserved addresses stay, unless this leaves a device's pool empty. On the host, keeping none also gives back the
    /// free OS pages inside pages that are in use.
    pub fn trim(&self, keep: u64) -> Result<u64, Error<B::Error>> {
        let state = self.parts.lock_started()?;
        if state.phase() == Phase::Suspended {
            return Ok(0);
        }
        state.ensure_running()?;
        state.ensure_may_wait()?;
        SlowPath::run(&self.parts, state, &mut self.parts.deadline(), |slow| {
            checks::drain(slow)?;
            reclaim::trim(slow, keep)
        })
    }

    /// Gives back the memory that has gone unused since the last call, without waiting, and returns the bytes of the
    /// pages that went.
    pub fn decay(&self) -> Result<u64, Error<B::Error>> {
        let state = self.parts.lock_started()?;
        state.ensure_running()?;
        state.ensure_may_wait()?;
        SlowPath::run(&self.parts, state, &mut { Deadline::OVER }, reclaim::decay)
    }

    /// Its fixed range, segment or reservation with this index.
    pub(crate) fn region(&self, index: usize) -> Option<Range> {
        self.parts.lock().pages().usable_regions().nth(index)
    }

    /// The held bytes that are in memory. On the host that leaves out what has not been touched, and takes O(held).
    pub fn resident_bytes(&self) -> u64 {
        host::resident_bytes(&self.parts)
    }

    /// The parts of `range`, which lies in a live block, that the caller must still write zeros to, if `zeros` reads as
    /// zero already. Large parts are cleared by the backend instead.
    #[inline]
    pub fn clear(&self, range: Range, zeros: Range) -> impl Iterator<Item = Range> {
        let around = |all: Range, inner: Range| {
            [Range::between(all.addr, inner.addr.min(all.end())), Range::between(inner.end(), all.end())]
        };
        let dirty = around(range, zeros).into_iter();
        dirty.flat_map(move |part| around(part, host::clear(&self.parts, part))).filter(|part| part.len > 0)
    }

    /// Pins a block, counting. Until it is unpinned it cannot be freed or resized, nor the pool suspended or
    /// closed. Live memory never moves, pinned or not.
    pub fn pin(&self, block: Block) -> Result<(), Refusal> {
        let (mut state, id) = self.lock_block(block)?;
        state.ensure_running()?;
        state.pin(id)
    }

    /// Says that the pages under a block have been exported to another process, which lasts as long as they do. Once they are
    /// idle, the pool avoids starting a block on one that is aligned for a transfer library.
    pub fn note_export(&self, block: Block) -> Result<(), Refusal> {
        let (mut state, id) = self.lock_block(block)?;
        state.note_export(id)
    }

    /// Removes one pin.
    pub fn unpin(&self, block: Block) -> Result<(), Refusal> {
        let (thread, (mut state, id)) = (self.framework_thread(), self.lock_block(block)?);
        if state.unpin(id)? {
            self.free_unless_pinned(state, id, block.addr, thread)?;
            self.tend_quarantine();
        }
        Ok(())
    }

    /// Says that a block is also used on `stream`. Its free then comes after the work queued there by that time.
    pub fn use_on(&self, block: Block, stream: Stream) -> Result<(), Refusal> {
        self.add_use(block, stream, false)
    }

    /// Like [`use_on`](Self::use_on), for a stream that only reads the block. [`user_of`](Self::user_of) can leave it out.
    pub fn read_on(&self, block: Block, stream: Stream) -> Result<(), Refusal> {
        self.add_use(block, stream, true)
    }

    fn add_use(&self, block: Block, stream: Stream, only_reads: bool) -> Result<(), Refusal> {
        let (mut state, id) = self.lock_block(block)?;
        if let Err(refusal) = state.use_on(id, stream, only_reads) {
            // Full tables may hold the records of work that has finished.
            state = tables::make_room(&self.parts, state, &mut self.parts.deadline()).map_err(|_| refusal)?;
            let id = state.resolve(block)?;
            state.use_on(id, stream, only_reads)?;
        }
        self.parts.unlock_and_emit(state, || EventKind::Used { addr: block.addr, stream });
        Ok(())
    }

    /// Withdraws a [use](Self::use_on) of the block at `addr` by `stream`, once `waiter` has been made to wait for all
    /// of that stream's work on it. If `waiter` is the block's own stream, it can then reuse the block as soon as that is
    /// freed.
    ///
    /// The block may have been freed already. Where there is no such use, nothing happens.
    pub fn withdraw_use(&self, addr: u64, stream: Stream, waiter: Stream) -> Result<(), Refusal> {
        let mut state = self.parts.lock_started()?;
        state.withdraw_use(addr, stream, waiter)?;
        self.unlock_after_free(state, None);
        Ok(())
    }

    /// Tells the pool that all the work queued on `stream` so far has finished.
    pub fn stream_finished(&self, stream: Stream) {
        let mut state = self.parts.lock();
        let known = state.streams().find(Name::Stream(stream)).filter(|_| state.ensure_open().is_ok());
        known.inspect(|&index| state.finish_stream(index));
        self.unlock_after_progress(state, None);
    }

    /// Tells the pool that all the work queued so far, on every stream, has finished.
    pub fn all_streams_finished(&self) {
        let mut state = self.parts.lock();
        if state.ensure_open().is_ok() {
            state.finish_all_streams();
            // A set that the tables have no room to release now waits for the next grace period.
            let _ = (state.phase() == Phase::Running && state.may_wait())
                .then(|| state.release_abandoned_sets(u64::MAX));
        }
        self.unlock_after_progress(state, Some(EventKind::AllFinished));
    }

    /// Begins a grace period, ahead of a wait of your own for all the work of the device, and returns its number for
    /// [`grace_ended`](Self::grace_ended). Other threads may go on meanwhile. One that never ends does no harm.
    pub fn grace_begins(&self) -> u64 {
        let (thread, mut state) = (self.parts.platform.thread(), self.parts.lock());
        state.release_latest_of_thread(thread);
        state.streams_mut().begin_grace()
    }

    /// Tells the pool that all the work queued before `grace` began has finished. What had been freed by then with no
    /// stream, or with [undeclared uses](PoolConfig::undeclared_uses), can now serve anybody.
    pub fn grace_ended(&self, grace: u64) -> Result<(), Refusal> {
        let mut state = self.parts.lock();
        if grace > state.streams().graces_begun() {
            return Err(Refusal::Unsupported("ending a grace period that has not begun"));
        }
        if state.phase() == Phase::Running && !state.is_capturing() {
            state.end_grace(grace)?;
            self.unlock_after_progress(state, None);
        }
        Ok(())
    }

    /// Waits for the work queued on `stream`, then forgets the stream. Call it before destroying a stream that the
    /// pool has been told of. After an error the pool still knows the stream.
    pub fn retire_stream(&self, stream: Stream) -> Result<(), Error<B::Error>> {
        // What a framework's stream has freed stays with its owner, until a grace period.
        let is_owner = self.parts.lock().streams().find(Name::Owner(Some(stream))).is_some();
        waits::synchronize(&self.parts, Name::Stream(stream), is_owner, &mut self.parts.deadline())?;
        checks::wait_for_stream(&self.parts, stream)?;
        Ok(fences::forget(&self.parts, stream)?)
    }

    /// Forgets a stream whose work is known to have finished, without touching it.
    pub fn forget_stream(&self, stream: Stream) -> Result<(), Refusal> {
        // The caller knows nothing of our poison. Its fence outlives the stream, so a failure here loses nothing.
        let _ = checks::wait_for_stream(&self.parts, stream);
        fences::forget(&self.parts, stream)
    }

    /// Waits for the work queued so far on a block's own stream and on those it is used on, as the host must
    /// before it reads or writes the block. For a block with no stream on a device, that is all the device's work.
    pub fn wait_for_block(&self, block: Block) -> Result<(), Error<B::Error>> {
        let (mut previous, mut deadline) = (None, self.parts.deadline());
        loop {
            let (state, id) = self.lock_block(block)?;
            previous = state.users(id, true).filter(|&name| Some(name) > previous).min();
            drop(state);
            let Some(name) = previous else { return Ok(()) };
            waits::synchronize(&self.parts, name, false, &mut deadline)?;
        }
    }

    /// Whether a block has been [used](Self::use_on) on a stream other than its own.
    pub fn is_shared(&self, block: Block) -> Result<bool, Refusal> {
        self.lock_block(block).map(|(state, id)| state.is_shared(id))
    }

    /// Whether work of a block's earlier owners may still be queued on streams that the pool cannot name.
    pub fn has_unknown_users(&self, block: Block) -> Result<bool, Refusal> {
        self.lock_block(block).map(|(state, id)| state.has_unknown_users(id))
    }

    /// Waits for the work queued so far on `stream`, which the pool need not know, and does not remember.
    pub fn synchronize(&self, stream: Stream) -> Result<(), Error<B::Error>> {
        waits::synchronize(&self.parts, Name::Stream(stream), true, &mut self.parts.deadline())
    }

    /// Makes an empty private set. Graphs may share one if they never run at the same time.
    pub fn create_private_set(&self) -> Result<PrivateSet, Refusal> {
        let mut state = self.parts.lock_started()?;
        state.ensure_open()?;
        if state.properties().kind == MemoryKind::Fixed {
            return Err(Refusal::Unsupported("a capture in fixed ranges"));
        }
        state.sets_mut().create()
    }

    /// From now on allocations on `stream` come from `set`, and nothing outside a capture into that set gets their
    /// memory, even once they are freed. Call it before the driver's capture begins, and for each stream that joins.
    ///
    /// Until every capture has ended no pool of the device makes a wait, query or unmap. One that stitches can still use its idle
    /// pages whose work is known to have finished. Any other can only grow: [`trim`](Self::trim) it first.
    pub fn begin_capture(&self, stream: Stream, set: PrivateSet) -> Result<(), Error<B::Error>> {
        checks::make_way_for_capture(&self.parts)?;
        capture::begin(&self.parts, stream, set)
    }

    /// Ends the capture on `stream`, whether it succeeded or was abandoned. The set keeps its memory.
    pub fn end_capture(&self, stream: Stream) -> Result<(), Refusal> {
        capture::end(&self.parts, stream)
    }

    /// Tells the pool that a capture is about to begin, for a caller that chooses each block's set itself, with
    /// [`Request::in_set`]. It is otherwise like [`begin_capture`](Self::begin_capture). Calls count, and a suspended
    /// pool takes them too.
    pub fn capture_begins(&self) -> Result<(), Error<B::Error>> {
        checks::make_way_for_capture(&self.parts)?;
        capture::announce(&self.parts)
    }

    /// Undoes one [`capture_begins`](Self::capture_begins).
    pub fn capture_ended(&self) -> Result<(), Refusal> {
        capture::retract(&self.parts)
    }

    /// Whether a capture is under way on the device.
    pub fn is_capturing(&self) -> bool {
        self.parts.lock().is_capturing()
    }

    /// Gives a set's memory to the rest of the pool, once its graphs will never be launched again. Blocks that are live stay
    /// so. It does not wait for launches that are still running, so the memory comes free at the next grace period: at a
    /// trim, when memory runs short, or when you say that [all streams have finished](Self::all_streams_finished).
    pub fn release_private_set(&self, set: PrivateSet) -> Result<(), Refusal> {
        let mut state = self.parts.lock_started()?;
        state.ensure_open()?;
        let abandoned = SetState::Abandoned(state.streams().graces_begun());
        state.sets_mut().change(set, SetState::InUse, abandoned).map(drop)
    }

    /// Lets the requests of one stream have a set's free memory rather than run out, or with `None` stops that. It is for a
    /// set that no graph uses.
    pub fn lend_private_set(&self, set: PrivateSet, to: Option<Stream>) -> Result<(), Refusal> {
        self.parts.lock_started()?.sets_mut().lend(set, to)
    }

    /// Like [`release_private_set`](Self::release_private_set), for a caller that has seen the set's graphs finish.
    pub fn release_finished_set(&self, set: PrivateSet) -> Result<(), Refusal> {
        let mut state = self.parts.lock_started()?;
        state.ensure_running()?;
        state.release_set(set, SetState::InUse)
    }

    /// Never hands out the memory behind `range` again, at any address. What is free goes at once, and what a block has goes
    /// at its free. The pool keeps the pages or segments around it until it closes, through trims and suspends, and goes on
    /// using their other bytes. A block with such memory cannot be [resized](Self::resize) to grow.
    ///
    /// `range` is widened to the alignment. It must lie in one region, which may be a stitched block's, and be
    /// [backed](Refusal::NotBacked). While another call is mapping or releasing any of it, this is
    /// [refused](Refusal::Busy) and can be repeated. It takes O(n).
    pub fn retire_range(&self, range: Range) -> Result<(), Refusal> {
        self.parts.lock_started()?.retire_range(range)
    }

    /// Writes a list of the regions, live blocks and retired ranges to `buffer`, and returns its length: 56 bytes, and 32 for
    /// each of those. It holds the lock for O(n). After a refusal the buffer is as it was.
    ///
    /// A pool that [stitches](PoolConfig::stitch), has private sets or is made of segments is refused.
    pub fn save(&self, buffer: &mut [u8]) -> Result<usize, Refusal> {
        self.save_with(buffer, core::iter::empty).map(Unsealed::seal)
    }

    pub(crate) fn save_with<'b, 'k, I: Iterator<Item = Entry<'k>>>(
        &self,
        buffer: &'b mut [u8],
        keys: impl Fn() -> I,
    ) -> Result<Unsealed<'b>, Refusal> {
        restart::save(&self.parts, buffer, keys)
    }

    /// Puts what a pool with the same settings [saved](Self::save) into this one, which has no regions yet. It waits for the
    /// device's work, and maps, unmaps and writes nothing. After a failure the pool is still empty.
    ///
    /// A paged backend [says](Backend::is_mapped) which pages have survived. A block that has lost one is left out, and its
    /// address is free for [`Request::at`]. The others have their size and tag, no stream, no pin, and a new handle: see
    /// [`walk`](Self::walk) and [`block_at`](Self::block_at). Keys are left to [`Keyed::restore`](crate::Keyed::restore).
    pub fn restore(&self, list: &Inventory<'_>) -> Result<Restored, Error<B::Error>> {
        self.restore_with(list, &mut |_| ())
    }

    /// It shows `found` each block under the lock, and only if it succeeds.
    pub(crate) fn restore_with(
        &self,
        list: &Inventory<'_>,
        found: &mut dyn FnMut(BlockInfo),
    ) -> Result<Restored, Error<B::Error>> {
        restart::restore(&self.parts, list, found)
    }

    /// Waits for all queued work, then gives every page back and keeps the addresses. Only pages with
    /// [retired](Self::retire_range) memory stay. Blocks stay allocated and
    /// can be freed, but nothing may touch them until [`resume`](Self::resume).
    ///
    /// `save` is called before any page in use goes, and can [walk](Self::walk) the pool; contents that it does not keep
    /// are lost. Refused while a block is pinned or a capture is under way.
    ///
    /// After an error the pool is running, unless pages had begun to go. Then it
    /// [is suspended](Self::is_suspended), all has been saved, and it can be resumed.
    pub fn suspend(&self, mut save: impl FnMut() -> Result<(), B::Error>) -> Result<(), Error<B::Error>> {
        sleep::suspend(&self.parts, &mut save)
    }

    /// Puts pages behind every live block and private set again, and then calls `restore`.
    ///
    /// After an error the pool is still suspended, and the call can be repeated.
    pub fn resume(&self, mut restore: impl FnMut() -> Result<(), B::Error>) -> Result<(), Error<B::Error>> {
        sleep::resume(&self.parts, &mut restore)
    }

    /// For a hole of a private set: the addresses through which its first bytes were last used, as far as those run on.
    /// A graph goes on using what it has freed, so a suspend must save those bytes there.
    pub fn last_used_at(&self, hole: Range) -> Range {
        self.parts.lock().last_views().last_used_at(hole)
    }

    /// Whether the pool has given its pages back.
    pub fn is_suspended(&self) -> bool {
        self.parts.lock().phase() == Phase::Suspended
    }

    /// Waits for queued work and returns everything to the backend, live blocks included. Later calls are
    /// refused. It is itself refused while a block is pinned or a capture is under way.
    ///
    /// If the work does not finish the pool is as it was. After a backend error the call can be repeated.
    pub fn close(&self) -> Result<(), Error<B::Error>> {
        sleep::close(&self.parts)
    }

    /// Refuses if the pool is closed, or was lost in a fork.
    pub fn ensure_open(&self) -> Result<(), Refusal> {
        self.parts.lock().ensure_open()
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.parts.backend
    }

    /// The platform.
    pub fn platform(&self) -> &P {
        &self.parts.platform
    }

    /// The settings.
    pub fn config(&self) -> &PoolConfig {
        &self.parts.config
    }

    /// The backend's properties, with the pool's own page size, alignment and padding.
    pub fn properties(&self) -> Result<Properties, Refusal> {
        Ok(*self.parts.lock_started()?.properties())
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        let mut state = self.parts.lock();
        Stats { peak_budget_bytes: self.parts.budgets().own.peak(), ..state.stats() }
    }

    /// Lowers each peak to the present value, that of its budget too.
    pub fn reset_peaks(&self) {
        self.parts.lock().reset_peaks();
        self.parts.budgets().own.reset_peak();
    }

    /// What is known of a live block.
    pub fn info(&self, block: Block) -> Result<BlockInfo, Refusal> {
        self.lock_block(block).map(|(state, id)| state.info(id))
    }

    /// The [addressed](crate::Request::addressed) block that starts at `addr`, in O(1).
    pub fn block_at(&self, addr: u64) -> Result<BlockInfo, Refusal> {
        let mut state = self.parts.lock();
        state.block_at(addr).map(|id| state.info(id))
    }

    /// The live block around `addr`, its padding included, in O(log n); in O(1) from the start of an addressed
    /// block. The first other call, or the first
    /// [hint](crate::Request::hint), builds an index in O(n).
    pub fn block_containing(&self, addr: u64) -> Result<BlockInfo, Refusal> {
        let mut state = self.parts.lock();
        let id = state.node_around(addr)?;
        (state.node(id).role.is_live() && state.extent_of(id).contains(addr))
            .then(|| state.info(id))
            .ok_or(Refusal::NotAllocated(addr))
    }

    /// Whether `addr` lies in one of the pool's ranges, segments or reservations.
    pub fn owns(&self, addr: u64) -> bool {
        self.parts.lock().space().region_at(addr).is_some()
    }

    /// The `index`th stream that may be working on a block: first its own, then those it is used on. Unless it is to
    /// `include_readers`, it leaves out those that [only read](Self::read_on).
    pub fn user_of(
        &self,
        block: Block,
        index: usize,
        include_readers: bool,
    ) -> Result<Option<Stream>, Refusal> {
        self.lock_block(block)
            .map(|(state, id)| state.users(id, include_readers).filter_map(Name::stream).nth(index))
    }

    /// A size that can be allocated now at the backend's alignment, if nothing else takes memory first: the
    /// largest that a bounded search finds. It counts what the pool may still take from the backend, but not its
    /// siblings' idle memory.
    pub fn largest_available(&self) -> u64 {
        let state =
            self.parts.lock_started().ok().filter(|state| state.ensure_running().is_ok() && state.may_wait());
        let Some(Properties { kind, reservation, .. }) = state.map(|state| *state.properties()) else {
            return 0;
        };
        let (budget, info) =
            (self.parts.budgets(), (kind != MemoryKind::Fixed).then(|| self.parts.backend.memory_info()));
        let offered = match (info.flatten(), budget.least_limit()) {
            (Some(info), _) => info.free,
            (None, Some(_)) => u64::MAX,
            (None, None) => reservation,
        };
        self.parts.lock().largest_available(offered.min(budget.room()))
    }

    /// Fills `extents` with the regions, blocks and holes in address order, leaving out the first `skip`.
    ///
    /// It copies rather than calls back, since the lock is held throughout.
    pub fn walk(&self, skip: usize, extents: &mut [Extent]) -> Walk {
        let state = self.parts.lock();
        let mut count = 0_usize;
        for extent in state.ensure_open().into_iter().flat_map(|()| state.walk()) {
            if let Some(place) = count.checked_sub(skip).and_then(|index| extents.get_mut(index)) {
                *place = extent;
            }
            count += 1;
        }
        Walk { extents: count, sequence: state.next_event() }
    }

    /// Checks every invariant, in O(n log n).
    pub fn check(&self) -> Result<(), Corruption> {
        self.parts.lock().check()
    }

    /// How hard the pool looks for memory bugs, as its platform's [inspector](Platform::inspector) says.
    #[inline]
    pub fn check_level(&self) -> Check {
        self.parts.platform.inspector().map_or(Check::Off, |inspector| inspector.level())
    }

    /// How many of the [allocations](Stats::allocations) have had red zones.
    pub fn checked_blocks(&self) -> u64 {
        self.parts.lock().ledger().checked_blocks
    }

    /// Reads the red zones of every checked block, and the quarantine, and [reports](crate::Inspector::report) what has
    /// changed. If it `waits`, it does so after all the device's work. During a capture or a suspension it does nothing.
    pub fn inspect(&self, waits: bool) -> Result<(), Error<B::Error>> {
        checks::sweep(&self.parts, waits)
    }

    /// Tells a pool with checks that the calling thread's operator is about to begin, or `has_ended`. Operands that are not
    /// this pool's are ignored.
    ///
    /// The operator joins their [stories](Story), and their red zones are read if that takes no wait, or at
    /// [`Check::Operators`]. With [undeclared uses](PoolConfig::undeclared_uses), a write to a new block also shows that
    /// the blocks which its stream freed before can be poisoned.
    pub fn note_operator(&self, operands: &[Operand], has_ended: bool) {
        let moment = if has_ended { Moment::AfterOperator } else { Moment::BeforeOperator };
        checks::note_operator(&self.parts, operands, moment);
    }

    /// The checked block, live or freed, that `addr` lies in or beside, such as a fault's address.
    pub fn story_of(&self, addr: u64) -> Option<Story> {
        checks::story_of(&mut self.parts.lock(), addr)
    }

    /// Likewise, for a signal handler: it only tries the lock, and refuses with [`Refusal::WouldBlock`].
    pub fn try_story_of(&self, addr: u64) -> Result<Option<Story>, Refusal> {
        Ok(checks::story_of(&mut *self.parts.state.try_lock().ok_or(Refusal::WouldBlock)?, addr))
    }

    /// The `index`th of the samples that have unmapped addresses: the live ones, then the freed.
    pub fn sample(&self, index: usize) -> Option<Story> {
        checks::sample_stories(&self.parts.lock()).nth(index)
    }

    /// Turns [`Platform::emit`] on or off, and returns the sequence number that the next event will have.
    pub fn observe(&self, on: bool) -> u64 {
        let mut state = self.parts.lock();
        state.observe(on);
        state.next_event()
    }

    /// Starts or stops a journal of the addresses at which memory comes and goes. It grows until it is
    /// [read](Self::next_memory_change).
    pub fn keep_journal(&self, on: bool) {
        self.parts.lock().keep_journal(on);
    }

    /// Takes the oldest entry out of the journal.
    pub fn next_memory_change(&self) -> Option<MemoryChange> {
        self.parts.lock().next_memory_change()
    }

    /// Takes the lock and keeps it, so that a forked child gets a consistent copy.
    pub fn before_fork(&self) {
        core::mem::forget(self.parts.lock());
    }

    /// Undoes [`before_fork`](Self::before_fork). In the child, unless the memory `survives`, or if another thread was
    /// suspending, resuming or closing the pool, it refuses every call from now on and never calls its backend again.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    #[allow(unsafe_code)]
    pub unsafe fn after_fork(&self, in_child: bool, survives: bool) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        let mut state = unsafe { self.parts.state.make_guard_unchecked() };
        if in_child {
            state.enter_child(survives);
        }
    }

    fn lock_block(&self, block: Block) -> Result<(Locked<'_, P>, Id), Refusal> {
        let state = self.parts.lock();
        state.resolve(block).map(|id| (state, id))
    }

    #[inline(always)]
    fn allocate_slowly(&self, state: Locked<'_, P>, request: Request) -> Result<Allocated, Error<B::Error>> {
        if let Some(inspector) = self.parts.platform.inspector() {
            return checks::allocate(&self.parts, inspector, state, request);
        }
        drop(state);
        run::allocate_slowly(&self.parts, request)
    }

    /// For a free that the warm path has refused: frees the block if `find` gives a checked one, and otherwise says why
    /// not. With no `after` it is given up.
    #[cold]
    #[inline(never)]
    fn free_if_checked(
        &self,
        find: impl Fn(&mut State) -> Result<Id, Refusal>,
        after: Option<After>,
    ) -> Result<Freed, Refusal> {
        let site = self.parts.platform.inspector().map(|inspector| inspector.site());
        let (thread, mut state) = (self.framework_thread(), self.parts.lock());
        let id = find(&mut state)?;
        let BlockInfo { block, size, len, .. } = state.info(id);
        // Any other block has been allocated since the free was refused.
        let slot = site.and(state.ledger().slot_of(id)).ok_or(Refusal::NotAllocated(block.addr))?;
        if after.is_some() && state.is_pinned(id) {
            return Err(Refusal::Pinned);
        }
        state.ledger_mut().records[slot].story.freed = site;
        match after {
            Some(after) => {
                let needs_fences = warm::free(&mut state, id, after, thread)?;
                self.finish_free(state, block.addr, needs_fences);
            }
            None => self.free_unless_pinned(state, id, block.addr, thread)?,
        }
        self.tend_quarantine();
        Ok(Freed { size, len })
    }

    /// The calling thread, in a pool that keeps each thread's latest frees.
    #[inline(always)]
    fn framework_thread(&self) -> Option<usize> {
        self.parts.config.undeclared_uses.then(|| self.parts.platform.thread())
    }

    #[inline(always)]
    fn free_unless_pinned(
        &self,
        mut state: Locked<'_, P>,
        id: Id,
        addr: u64,
        thread: Option<usize>,
    ) -> Result<(), Refusal> {
        match warm::free(&mut state, id, After::OwnStream, thread) {
            Ok(needs_fences) => self.finish_free(state, addr, needs_fences),
            Err(Refusal::Pinned) => state.doom(id),
            Err(refusal) => return Err(refusal),
        }
        Ok(())
    }

    #[inline(always)]
    fn finish_free(&self, state: Locked<'_, P>, addr: u64, needs_fences: bool) {
        self.unlock_after_free(state, Some(EventKind::Freed { addr }));
        if needs_fences {
            capture::fence_uses(&self.parts);
        }
    }

    /// Releases the lock after word that work has finished.
    fn unlock_after_progress(&self, mut state: Locked<'_, P>, event: Option<EventKind>) {
        state.auto_trim_mut().reset();
        self.unlock_after_free(state, event);
        self.tend_quarantine();
    }

    /// Moves freed blocks on through the quarantine, if there is one, and keeps the idle budget.
    #[inline(always)]
    fn tend_quarantine(&self) {
        if self.parts.platform.inspector().is_some() {
            checks::tend(&self.parts, None);
            self.parts.config.idle_budget.inspect(|_| self.unlock_after_free(self.parts.lock(), None));
        }
    }

    /// Releases the lock after a call that may have left memory idle, and keeps the idle budget.
    #[inline(always)]
    fn unlock_after_free(&self, mut state: Locked<'_, P>, event: Option<EventKind>) {
        let exceeded = self.parts.config.idle_budget.filter(|&keep| state.idle_bytes() > keep);
        match event {
            Some(event) => self.parts.unlock_and_emit(state, || event),
            None => drop(state),
        }
        if let Some(keep) = exceeded {
            reclaim::auto_trim(&self.parts, keep);
        }
    }
}

impl<B: Backend, P: Platform> Sibling for Pool<B, P> {}

impl<B: Backend, P: Platform> Requests for Pool<B, P> {
    fn budget_address(&self) -> *const () {
        core::ptr::from_ref(self.parts.platform.budget()).cast()
    }

    fn trim_for_sibling(&self, bytes: u64) -> u64 {
        // The sibling cannot take this backend's error.
        let _ = checks::give_way(&self.parts, &mut { Deadline::OVER });
        reclaim::trim_for_sibling(&self.parts, bytes)
    }

    fn wait_for_sibling(&self, stage: Stage, deadline: &mut Deadline) -> Waited {
        // The sibling cannot take this backend's error. It goes on without this pool's memory.
        let mut waited = waits::take_stage(&self.parts, stage, NO_STREAM, deadline).unwrap_or_default();
        waited.has_advanced |=
            stage >= Stage::Device && checks::give_up_all(&self.parts, deadline).unwrap_or(false);
        waited
    }

    fn obey_limit_for_sibling(&self) {
        self.obey_limit(true);
    }

    fn prepare_for_capture(&self, deadline: &mut Deadline) {
        // The capture can do without this pool's pending memory, and its next request reports the error.
        drop(capture::prepare_any_set(&self.parts, deadline));
    }

    fn make_way_for_capture(&self) {
        // The capture can do without this pool's quarantine.
        let _ = checks::make_way_for_capture(&self.parts);
        capture::make_way(&self.parts);
    }

    fn wait_until_quiet(&self, deadline: &mut Deadline) -> Result<(), Refusal> {
        self.parts.lock_when_quiet(deadline).map(drop)
    }

    fn catch_up_after_capture(&self) {
        capture::catch_up(&self.parts);
    }
}

impl<B: Backend, P: Platform> Drop for Pool<B, P> {
    fn drop(&mut self) {
        // If the driver is still capturing, its waits fail.
        let captures = self.parts.state.get_mut().note_drop();
        self.parts.budgets().device.count_captures(0_i32.wrapping_sub_unsigned(captures));
        // A passing fault gets a second try. Memory whose work may still be running is leaked, never unmapped.
        if let Err(Error::Backend(_)) = self.close() {
            let _ = self.close();
        }
    }
}
