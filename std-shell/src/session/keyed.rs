//! Named, counted blocks.

use std::sync::Arc;

use couloir_core::{After, KeyInfo, Refusal, Request};

use super::block::{BlockMut, CoreHandle, HeapTables};
use crate::os::fork::{Member, Registered};
use crate::{DriverError, Error, Pool, Result};

/// A thread-safe table of named blocks that their users share, such as a model's weights. Any byte string is a
/// key. Clones are the same table, and the last one to be dropped frees the blocks, whatever their counts.
///
/// ```
/// let weights = couloir::Pool::host()?.keyed();
/// let first = weights.acquire_with("bert", 1 << 20, |block| block.write(0, b"loaded once"))?;
/// let second = weights.acquire("bert", 1 << 20)?;
/// assert_eq!((second.addr(), second.count), (first.addr(), 2));
/// assert_eq!(weights.release("bert")?, 1);
/// # Ok::<(), couloir::Error>(())
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Keyed {{ keys: {} }}", _0.len())]
pub struct Keyed(Arc<Registered<couloir_core::Keyed<CoreHandle>>>);

impl Pool {
    /// A new, empty table of keyed blocks on this pool.
    #[must_use]
    pub fn keyed(&self) -> Keyed {
        Keyed(Registered::new(|_| couloir_core::Keyed::new(CoreHandle(self.clone()), &HeapTables)))
    }
}

impl Keyed {
    /// Counts one more user of `key`, allocating its block if the key is new.
    ///
    /// A known key is refused if its block is smaller, or less aligned, than `request` asks. The block is ready for
    /// any stream; the request's stream is noted as one that uses it.
    pub fn acquire(&self, key: impl AsRef<[u8]>, request: impl Into<Request>) -> Result<KeyInfo> {
        self.acquire_with(key, request, |_| Ok(()))
    }

    /// Like [`acquire`](Self::acquire), and calls `load` to fill a new block before anybody else can have it.
    /// Others wait for that, and `load` itself is refused the key. If it fails or panics, the key stays unknown.
    pub fn acquire_with<E: From<Error>>(
        &self,
        key: impl AsRef<[u8]>,
        request: impl Into<Request>,
        load: impl FnOnce(&mut BlockMut<'_>) -> Result<(), E>,
    ) -> Result<KeyInfo, E> {
        let pool = self.pool();
        pool.ensure_not_gone()?;
        let load = |new: KeyInfo| {
            load(&mut BlockMut { pool, addr: new.addr(), size: new.size }).map_err(Failure::Load)
        };
        self.0.acquire_with(key, request, load).map_err(|failure| match failure {
            Failure::Pool(error) => pool.explain(error).into(),
            Failure::Load(error) => error,
        })
    }

    /// Counts one user fewer, and returns how many remain. The last one frees the block, after the work queued on
    /// every stream that was named for it.
    pub fn release(&self, key: impl AsRef<[u8]>) -> Result<u64> {
        self.release_after(key, After::OwnStream)
    }

    /// Like [`release`](Self::release), for a user whose work on the block is what `after` names.
    pub fn release_after(&self, key: impl AsRef<[u8]>, after: After) -> Result<u64> {
        self.pool().ensure_not_gone()?;
        Ok(self.0.release_after(key, after)?)
    }

    /// The block under `key`. The count does not change.
    #[inline]
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<KeyInfo> {
        self.pool().ensure_not_gone()?;
        Ok(self.0.get(key).ok_or(Refusal::UnknownKey)?)
    }

    /// Waits for the work on the block under `key`, then copies from `offset` into `bytes`.
    pub fn read(&self, key: impl AsRef<[u8]>, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let known = self.get(key)?;
        let _pin = self.pool().access(known.block, known.size, offset, bytes.len())?;
        // SAFETY: the range is inside a pinned block, which the CPU can write to only before it has a key.
        Ok(unsafe { self.pool().driver().read(known.addr() + offset, bytes) }?)
    }

    /// Every key with its block, in the order of the keys.
    #[must_use]
    pub fn entries(&self) -> Vec<(Vec<u8>, KeyInfo)> {
        let mut entries = Vec::new();
        if !self.pool().is_gone() {
            self.0.for_each(|key, known| entries.push((key.to_vec(), known)));
        }
        entries.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        entries
    }

    /// The pool that the blocks come from.
    #[inline]
    #[must_use]
    pub fn pool(&self) -> &Pool {
        &self.0.handle().0
    }
}

/// The caller's error type, as one that the core's errors convert into.
enum Failure<E> {
    Pool(couloir_core::Error<DriverError>),
    Load(E),
}

impl<E> From<couloir_core::Error<DriverError>> for Failure<E> {
    fn from(error: couloir_core::Error<DriverError>) -> Self {
        Self::Pool(error)
    }
}

impl Member for couloir_core::Keyed<CoreHandle> {
    fn before_fork(&self) {
        Self::before_fork(self);
    }

    unsafe fn after_fork(&self, in_child: bool) {
        // SAFETY: the caller's promise.
        unsafe { Self::after_fork(self, in_child) };
    }
}
