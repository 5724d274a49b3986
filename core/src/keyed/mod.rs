//! Blocks that are named and counted, so that several users share one copy.

mod map;

use self::map::{Hashed, Map};
use crate::handle::ErrorOf;
use crate::lock::{Guard, Mutex};
use crate::platform::Deadline;
use crate::{After, Block, Platform, PoolHandle, Refusal, Request, TableSource};

type Lock<H> = <<H as PoolHandle>::Platform as Platform>::Lock;
/// A key has no block while one thread has claimed it, to call the pool without the lock.
type Keys = Map<Option<KeyInfo>>;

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
    /// A known key is refused if its block is smaller, or less aligned, than `request` asks. The block is ready for
    /// any stream; the request's stream is noted as one that [uses](crate::Pool::use_on) it.
    pub fn acquire(&self, key: impl AsRef<[u8]>, request: impl Into<Request>) -> Result<KeyInfo, ErrorOf<H>> {
        self.acquire_with(key, request, |_| Ok(()))
    }

    /// Like [`acquire`](Self::acquire), and calls `load` to fill a new block before anybody else can have it.
    /// Others wait for that, up to the pool's timeout. If it fails or panics, the key stays unknown.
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
        let block = pool.allocate(request.on(None).addressed(false))?;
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
            let known = self.lock_when_unclaimed(key)?.get_mut(key).and_then(|entry| *entry);
            self.pool.pool().use_on(known.ok_or(Refusal::UnknownKey)?.block, stream)?;
        }
        self.count_down(key, after)
    }

    /// The block under `key`, unless it is still being loaded. The count does not change.
    #[inline]
    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<KeyInfo> {
        let key = Hashed::new(key.as_ref());
        *self.keys.lock().get_mut(key)?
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
    #[doc(hidden)]
    pub fn for_each(&self, mut visit: impl FnMut(&[u8], KeyInfo)) {
        let keys = self.keys.lock();
        keys.iter()
            .filter_map(|(key, entry)| Some((key, (*entry)?)))
            .for_each(|(key, info)| visit(key, info));
    }

    /// The handle of the pool.
    #[inline]
    #[doc(hidden)]
    pub fn handle(&self) -> &H {
        &self.pool
    }

    /// Takes the lock and keeps it, so that a forked child gets a consistent copy.
    #[doc(hidden)]
    pub fn before_fork(&self) {
        core::mem::forget(self.keys.lock());
    }

    /// Undoes [`before_fork`](Self::before_fork), in the parent or the child.
    ///
    /// # Safety
    ///
    /// This thread must have called `before_fork`, and not yet undone it.
    #[doc(hidden)]
    pub unsafe fn after_fork(&self) {
        // SAFETY: the caller holds the lock, and its guard was forgotten.
        unsafe { self.keys.force_unlock() }
    }

    /// The lock, at a moment when nobody has claimed `key`.
    fn lock_when_unclaimed(&self, key: Hashed<'_>) -> Result<Guard<'_, Lock<H>, Keys>, Refusal> {
        let pool = self.pool.pool();
        Deadline::after(pool.config().timeout).wait_until(pool.platform(), || {
            let mut keys = self.keys.lock();
            keys.get_mut(key).is_none_or(|entry| entry.is_some()).then_some(keys)
        })
    }

    fn share_or_claim(&self, key: Hashed<'_>, request: &Request) -> Result<Option<KeyInfo>, Refusal> {
        if !request.align.is_power_of_two() {
            return Err(Refusal::BadAlignment(request.align));
        }
        let mut keys = self.lock_when_unclaimed(key)?;
        let Some(Some(known)) = keys.get_mut(key) else { return keys.insert(key, None).map(|()| None) };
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
        let mut keys = self.lock_when_unclaimed(key)?;
        let entry = keys.get_mut(key).ok_or(Refusal::UnknownKey)?;
        if let Some(shared) = entry.as_mut().filter(|known| known.count > 1) {
            shared.count -= 1;
            return Ok(shared.count);
        }
        let last = entry.take().ok_or(Refusal::UnknownKey)?;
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
        for known in self.keys.get_mut().iter().filter_map(|(_, entry)| *entry) {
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
        let mut keys = self.table.keys.lock();
        match keys.get_mut(self.key) {
            Some(entry) if self.outcome.is_some() => *entry = self.outcome,
            _ => keys.remove(self.key),
        }
    }
}
