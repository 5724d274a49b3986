//! How arenas and keyed tables hold their pool.

use core::ops::Deref;

use crate::{Backend, Error, Platform, Pool};

/// Anything that derefs to a [`Pool`]: a reference, an `Arc` or a wrapper of your own.
pub trait PoolHandle {
    /// The pool's backend.
    type Backend: Backend;
    /// The pool's platform.
    type Platform: Platform;

    /// The pool, which must be the same each time.
    fn pool(&self) -> &Pool<Self::Backend, Self::Platform>;
}

impl<B: Backend, P: Platform, T: Deref<Target = Pool<B, P>>> PoolHandle for T {
    type Backend = B;
    type Platform = P;

    #[inline]
    fn pool(&self) -> &Pool<B, P> {
        self
    }
}

pub(crate) type ErrorOf<H> = Error<<<H as PoolHandle>::Backend as Backend>::Error>;
