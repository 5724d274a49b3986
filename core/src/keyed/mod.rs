//! Blocks that are named and counted, so that several users share one copy.

mod map;

mod restart;

use self::map::{Hashed, Map};
use crate::deadline::Deadline;
use crate::handle::ErrorOf;
use crate::lock::{self, Guard, Mutex};
use crate::{After, Block, Platform, PoolHandle, Refusal, Request, TableSource};

type Lock<H> = <<H as PoolHandle>::Platform as Platform>::Lock;
/// A key has no block, but the number of a thread, while that has claimed it to call the pool without the lock.
type Keys = Map<Result<KeyInfo, usize>>;

/// The block under a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyInfo {
    /// Its handle. Leave the freeing to the table.
    pub block: Block,
    /// The size that the first user asked for.
    pub size: u64,
    /// Its users. One, after an acquire, means that the block is new.
    pub count: u64,
    /// The first user's [tag](Request::tag).
    pub tag: u16,
}

impl From<KeyInfo> for crate::Range {
    fn from(known: KeyInfo) -> Self {
        Self::new(known.addr(), known.size)
    }
}

impl KeyInfo {
    /// The block's first address.
    #[inline]
    #[must_use]
    pub const fn addr(&self) -> u64 {
        self.block.addr()
    }
}

/// A thread-safe table of counted blocks in one pool. Any byte string is a key, and every call is O(1) in the
/// number of keys. Dropping the table frees the blocks, whatever their counts.
pub struct Keyed<H: PoolHandle> {
    keys: Mutex<Lock<H>, Keys>,
    pool: H,
}

impl<H: PoolHandle> Keyed<H> {
    /// An empty table. It keeps about 120 bytes for each key in `tables`, and the key too if that is over 46.
    pub const fn new(pool: H, tables: &'static dyn TableSource) -> Self {
        Self { keys: Mutex::new(Map::new(tables)), pool }
    }

    /// Counts one more user of `key`, allocating its block if the key is new.
    ///
    /// A known key is refused if its block is smaller or less aligned than `request` asks, or not [at](Request::at) its
    /// address. If the first request has a stream, the block is ready for any, and the stream of each request is noted as
    /// one that [uses](crate::Pool::use_on) it. Otherwise it is like any block [with no stream](Request::new).
    pub fn acquire(&self, key: impl AsRef<[u8]>, request: impl Into<Request>) -> Result<KeyInfo, ErrorOf<H>> {
        self.acquire_with(key, request, |_| Ok(()))
    }

    /// Like [`acquire`](Self::acquire), and calls `load` to fill a new block before anybody else can have it.
    /// Others wait for that, and `load` itself must not ask for the key. If it fails or panics, the key stays unknown.
    ///
    /// Under [`CriticalSection`](crate::CriticalSection) the caller may be an interrupt handler, which cannot wait, so
    /// others are refused with [`Refusal::Busy`].
    pub fn acquire_with<E: From<ErrorOf<H>>>(
        &self,
        key: impl AsRef<[u8]>,
        request: impl Into<Request>,
        load: impl FnOnce(KeyInfo) -> Result<(), E>,
    ) -> Result<KeyInfo, E> {
        let (key, request, pool) = (Hashed::new(key.as_ref()), request.into(), self.pool.pool());
        let refused = |refusal: Refusal| E::from(refusal.into());
        if let Some(known) = self.share_or_claim(key, &request).map_err(refused)? {
            let noted = request.stream.map_or(Ok(()), |stream| pool.use_on(known.block, stream));
            return noted.map(|()| known).map_err(|refusal| {
                let _ = self.count_down(key, After::Nothing);
                refused(refusal)
            });
        }
        let mut claim = KeyClaim { table: self, key, outcome: None, unused: None };
        let shared = if request.stream.is_some() { request.declared() } else { request };
        let block = pool.allocate(shared.addressed(false))?;
        claim.unused = Some(block);
        request.stream.map_or(Ok(()), |stream| pool.use_on(block, stream)).map_err(refused)?;
        let info = KeyInfo { block, size: request.size, count: 1, tag: request.tag };
        load(info)?;
        (claim.outcome, claim.unused) = (Some(info), None);
        Ok(info)
    }

    /// Counts one user fewer, and returns how many remain. The last one frees the block, after the work queued on
    /// every stream that was named in an acquire or a release.
    pub fn release(&self, key: impl AsRef<[u8]>) -> Result<u64, Refusal> {
        self.release_after(key, After::OwnStream)
    }

    /// Like [`release`](Self::release), for a user whose work on the block is what `after` names.
    pub fn release_after(&self, key: impl AsRef<[u8]>, after: After) -> Result<u64, Refusal> {
        let key = Hashed::new(key.as_ref());
        if let After::Stream(stream) = after {
            let known = self.lock_when_unclaimed(key)?.get_mut(key).and_then(|entry| entry.ok());
            self.pool.pool().use_on(known.ok_or(Refusal::UnknownKey)?.block, stream)?;
        }
        self.count_down(key, after)
    }

    /// The block under `key`, unless it is still being loaded. The count does not change.
    #[inline]
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<KeyInfo> {
        let key = Hashed::new(key.as_ref());
        self.keys.lock().get_mut(key)?.ok()
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.keys.lock().len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Calls `visit` on each key, in no order. The table is locked meanwhile, so `visit` must not use it.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], KeyInfo)) {
        let keys = self.keys.lock();
        keys.iter()
            .filter_map(|(key, entry)| Some((key, entry.ok()?)))
            .for_each(|(key, info)| visit(key, info));
    }

    /// The handle of the pool.
    #[inline]
    pub fn handle(&self) -> &H {
        &self.pool
    }

    /// Takes the lock and keeps it, so that a forked child gets a consistent copy.
    pub fn before_fork(&self) {
        core::mem::forget(self.keys.lock());
    }

    /// Undoes [`before_fork`](Self::before_fork), in the parent or the child.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    pub unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        let mut keys = unsafe { self.keys.make_guard_unchecked() };
        if in_child {
            // The other threads are gone, so the keys that they had claimed would be waited for without end.
            let thread = self.pool.pool().platform().thread();
            keys.retain(|entry| entry.err().is_none_or(|claimant| claimant == thread));
        }
    }

    /// The lock, at a moment when nobody has claimed `key`.
    fn lock_when_unclaimed(&self, key: Hashed<'_>) -> Result<Guard<'_, Lock<H>, Keys>, Refusal> {
        let (pool, platform) = (self.pool.pool(), self.pool.pool().platform());
        let pause = |time| platform.pause(time) || lock::spin_briefly::<Lock<H>>();
        Deadline::after(pool.config().timeout).wait_with(platform, pause, || {
            let mut keys = self.keys.lock();
            let Some(&mut Err(claimant)) = keys.get_mut(key) else { return Some(Ok(keys)) };
            drop(keys);
            // It would wait for itself.
            (claimant != 0 && claimant == platform.thread()).then_some(Err(Refusal::Busy))
        })?
    }

    fn share_or_claim(&self, key: Hashed<'_>, request: &Request) -> Result<Option<KeyInfo>, Refusal> {
        if !request.align.is_power_of_two() {
            return Err(Refusal::BadAlignment(request.align));
        }
        let thread = self.pool.pool().platform().thread();
        let mut keys = self.lock_when_unclaimed(key)?;
        let Some(Ok(known)) = keys.get_mut(key) else { return keys.insert(key, Err(thread)).map(|()| None) };
        if let Some(requested) = request.hint.filter(|&addr| request.is_exact && addr != known.addr()) {
            return Err(Refusal::KeyElsewhere { addr: known.addr(), requested });
        }
        if request.size > known.size {
            return Err(Refusal::KeyTooSmall { size: known.size, requested: request.size });
        }
        if known.addr() & (request.align - 1) != 0 {
            return Err(Refusal::KeyMisaligned { addr: known.addr(), align: request.align });
        }
        known.count += 1;
        Ok(Some(*known))
    }

    fn count_down(&self, key: Hashed<'_>, after: After) -> Result<u64, Refusal> {
        let thread = self.pool.pool().platform().thread();
        let mut keys = self.lock_when_unclaimed(key)?;
        let entry = keys.get_mut(key).ok_or(Refusal::UnknownKey)?;
        if let Some(shared) = entry.as_mut().ok().filter(|known| known.count > 1) {
            shared.count -= 1;
            return Ok(shared.count);
        }
        let last = core::mem::replace(entry, Err(thread)).map_err(|_| Refusal::UnknownKey)?;
        drop(keys);
        let mut claim = KeyClaim { table: self, key, outcome: Some(last), unused: None };
        self.pool.pool().free_after(last.block, after)?;
        claim.outcome = None;
        Ok(0)
    }
}

impl<H: PoolHandle> Drop for Keyed<H> {
    fn drop(&mut self) {
        // A pinned block stays allocated, and a closed pool has nothing left to free.
        for known in self.keys.get_mut().iter().filter_map(|(_, entry)| entry.ok()) {
            let _ = self.pool.pool().free(known.block);
        }
    }
}

/// Ends a thread's claim on a key, however the thread leaves.
struct KeyClaim<'a, H: PoolHandle> {
    table: &'a Keyed<H>,
    key: Hashed<'a>,
    /// What the key stands for afterwards, if it stays.
    outcome: Option<KeyInfo>,
    unused: Option<Block>,
}

impl<H: PoolHandle> Drop for KeyClaim<'_, H> {
    fn drop(&mut self) {
        if let Some(block) = self.unused {
            let _ = self.table.pool.pool().free(block);
        }
        end_claim(&mut self.table.keys.lock(), self.key, self.outcome);
    }
}

fn end_claim(keys: &mut Keys, key: Hashed<'_>, outcome: Option<KeyInfo>) {
    match (keys.get_mut(key), outcome) {
        (Some(entry), Some(known)) => *entry = Ok(known),
        _ => keys.remove(key),
    }
}
