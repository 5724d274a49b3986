//! The shell's lock: a bare futex, which never allocates and which a forked child can unlock.

pub(crate) use rustix_futex_sync::RawMutex as OsLock;

pub(crate) type Mutex<T> = lock_api::Mutex<OsLock, T>;
