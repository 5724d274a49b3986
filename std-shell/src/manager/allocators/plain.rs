//! Plain and keyed blocks.

use couloir_core::{After, KeyInfo, Refusal, Request};

use crate::manager::Result;
use crate::manager::instance::Handle;
use crate::{BlockMut, Keyed, Pool};

/// The plain and keyed blocks of one type.
#[derive(Clone, Debug)]
pub struct MemoryAllocator(pub(in crate::manager) Handle);

impl MemoryAllocator {
    /// Allocates a block on `device`.
    pub fn malloc(&self, purpose: &str, request: impl Into<Request>, device: u32) -> Result<u64> {
        self.0.malloc(purpose, request.into(), device)
    }

    /// Frees a plain or caching block, after the work on its stream. Any other address is refused.
    pub fn free(&self, addr: u64, device: u32) -> Result<()> {
        self.0.free(addr, After::OwnStream, device)
    }

    /// Counts one more user of `key`, allocating its block if the key is new; see [`Keyed::acquire`].
    pub fn malloc_keyed(
        &self,
        purpose: &str,
        key: impl AsRef<[u8]>,
        request: impl Into<Request>,
        device: u32,
    ) -> Result<KeyInfo> {
        self.malloc_keyed_with(purpose, key, request, device, |_| Ok(()))
    }

    /// Like [`malloc_keyed`](Self::malloc_keyed), and calls `load` to fill a new block before anybody else can have
    /// it; see [`Keyed::acquire_with`].
    pub fn malloc_keyed_with<E: From<crate::manager::Error>>(
        &self,
        purpose: &str,
        key: impl AsRef<[u8]>,
        request: impl Into<Request>,
        device: u32,
        load: impl FnOnce(&mut BlockMut<'_>) -> Result<(), E>,
    ) -> Result<KeyInfo, E> {
        let pools = self.0.pools(device)?;
        let request = request.into().tag(pools.purposes.tag(purpose));
        let acquired = pools.keyed.acquire_with(key, request, |block| load(block).map_err(Failure::Load));
        acquired.map_err(|failure| match failure {
            Failure::Load(error) => error,
            Failure::Pool(error) => self.0.explain(error, purpose, device).into(),
        })
    }

    /// Counts one user of `key` fewer, and returns how many remain. The last one frees the block.
    pub fn free_keyed(&self, key: impl AsRef<[u8]>, device: u32) -> Result<u64> {
        self.free_keyed_after(key, After::OwnStream, device)
    }

    /// Like [`free_keyed`](Self::free_keyed), for a user whose work on the block is what `after` names.
    pub fn free_keyed_after(&self, key: impl AsRef<[u8]>, after: After, device: u32) -> Result<u64> {
        self.with_keys(device, |keyed| keyed.release_after(key, after))
    }

    /// The block under `key`. The count does not change.
    pub fn get_keyed(&self, key: impl AsRef<[u8]>, device: u32) -> Result<KeyInfo> {
        self.with_keys(device, |keyed| keyed.get(key))
    }

    /// Waits for the work on the block under `key`, then copies from `offset` into `bytes`.
    pub fn read_keyed(
        &self,
        key: impl AsRef<[u8]>,
        offset: u64,
        bytes: &mut [u8],
        device: u32,
    ) -> Result<()> {
        self.with_keys(device, |keyed| keyed.read(key, offset, bytes))
    }

    /// The pool that this type's allocators share on `device`, for its counters, copies, buffers and arenas.
    /// Finalizing the manager closes it.
    pub fn pool(&self, device: u32) -> Result<Pool> {
        Ok(self.0.pools(device)?.pool.clone())
    }

    #[inline]
    fn with_keys<T>(&self, device: u32, act: impl FnOnce(&Keyed) -> crate::Result<T>) -> Result<T> {
        let pools = self.0.existing(device)?.ok_or(Refusal::UnknownKey)?;
        act(&pools.keyed).map_err(|error| self.0.instance().unless_closed(error))
    }
}

enum Failure<E> {
    Load(E),
    Pool(crate::Error),
}

impl<E> From<crate::Error> for Failure<E> {
    fn from(error: crate::Error) -> Self {
        Self::Pool(error)
    }
}
