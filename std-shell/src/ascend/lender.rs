//! Lends a pool to ACL, which takes the workspaces of single operators and dynamic models from it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use super::{Ascend, MemoryType, Stream};
use crate::drivers::acl::{api::Handle, card::Card, code::insist};
use crate::logging::say;
use crate::os::lock::Mutex;
use crate::{DriverError, Error, Pool, Refusal, Request};

const DEFAULT_STREAM: Refusal =
    Refusal::Unsupported("ACL takes no allocator for the default stream: make a stream");

/// For porting code that uses ACL's allocator callbacks: registers the pools of an [`Ascend`] on each stream.
///
/// A workspace is allocated and freed in the order of its stream. Dropping the lender unregisters them all.
#[derive(derive_more::Debug)]
#[debug("Lender {{ ascend: {ascend:?}, .. }}")]
pub struct Lender {
    ascend: Ascend,
    loans: Mutex<BTreeMap<Handle, Loan>>,
}

struct Loan {
    stream: Stream,
    object: Arc<Object>,
}

/// What ACL passes to the callbacks. Each block that ACL holds owns a reference, so it may be freed even
/// after its stream has been unregistered.
struct Object {
    pool: Pool,
    stream: crate::Stream,
    /// The blocks that own a reference. ACL may free one through another object of the same pool.
    lent: Mutex<HashSet<u64>>,
    last_error: Mutex<Option<Error>>,
}

impl Lender {
    /// A lender with no streams yet.
    #[must_use]
    pub fn new(ascend: &Ascend) -> Self {
        Self { ascend: ascend.clone(), loans: Mutex::default() }
    }

    /// The lender of [`Ascend::global`]. It is never dropped, so nothing calls ACL as the process exits.
    pub fn global() -> Result<&'static Self, Error> {
        static GLOBAL: OnceLock<Lender> = OnceLock::new();
        Ascend::global().map(|ascend| GLOBAL.get_or_init(|| Self::new(ascend)))
    }

    /// Registers an allocator for `stream`, and keeps the stream alive until it is unregistered. A repeat
    /// does nothing. The default stream is refused, since ACL takes no allocator for it.
    pub fn register(&self, stream: &Stream) -> Result<(), Error> {
        stream.check_runtime(self.ascend.runtime())?;
        if stream.as_raw().is_null() {
            return Err(DEFAULT_STREAM.into());
        }
        let pool = self.ascend.pool(stream.device(), MemoryType::Hbm)?.clone();
        let handle = stream.as_raw() as Handle;
        let mut loans = self.loans()?;
        if loans.contains_key(&handle) {
            return Ok(());
        }
        let object = Arc::new(Object {
            pool,
            stream: stream.id(),
            lent: Mutex::default(),
            last_error: Mutex::default(),
        });
        // SAFETY: the loan keeps the object alive until it has been unregistered.
        unsafe { describe_and_register(stream.context().device, handle, Arc::as_ptr(&object)) }?;
        stream.registrations().fetch_add(1, Relaxed);
        loans.insert(handle, Loan { stream: stream.clone(), object });
        Ok(())
    }

    /// As [`Lender::register`], for an `aclrtStream` of the calling thread's current context. It is cheap
    /// enough to call before every operator.
    ///
    /// # Safety
    /// The stream must stay alive until it is unregistered, or until another that has taken its address is
    /// registered. Between its end and that call, the pool must not be used.
    pub unsafe fn register_raw(&self, stream: *mut c_void) -> Result<(), Error> {
        if stream.is_null() {
            return Err(DEFAULT_STREAM.into());
        }
        let runtime = self.ascend.runtime();
        let known = self.loans()?.get(&(stream as Handle)).map(|loan| loan.stream.clone());
        if let Some(known) = known {
            // In the same context, a successor can take over: destroying a stream has finished its work.
            if known.context().is_current()? {
                return Ok(());
            }
            known.abandon();
            self.unregister(stream)?;
        }
        // SAFETY: passed on from the caller.
        self.register(&unsafe { runtime.adopt_stream(stream) }?)
    }

    /// Takes back the allocator of an `aclrtStream`, and says whether it had one. No operator may be in the
    /// middle of its launch on that stream; those already queued finish undisturbed.
    pub fn unregister(&self, stream: *mut c_void) -> Result<bool, Error> {
        let mut loans = self.loans()?;
        if !loans.contains_key(&(stream as Handle)) {
            return Ok(false);
        }
        // SAFETY: ACL uses the pointer only as a key.
        unsafe { self.ascend.runtime().api().unregister_allocator(stream as Handle) }?;
        let loan = loans.remove(&(stream as Handle));
        // Dropping the stream may wait for its work.
        drop(loans);
        Ok(loan.is_some())
    }

    /// Why a callback of this stream last failed. ACL itself sees only a null block.
    pub fn take_error(&self, stream: *mut c_void) -> Option<Error> {
        self.loans().ok()?.get(&(stream as Handle))?.object.last_error.lock().take()
    }

    fn loans(&self) -> Result<rustix_futex_sync::MutexGuard<'_, BTreeMap<Handle, Loan>>, Error> {
        self.ascend.runtime().check_process().map(|()| self.loans.lock())
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        let api = self.ascend.runtime().api();
        for (handle, loan) in self.loans().map(|mut loans| mem::take(&mut *loans)).unwrap_or_default() {
            // SAFETY: ACL uses the pointer only as a key.
            let unregister = move || unsafe { api.unregister_allocator(handle) };
            let Err(error) = insist(unregister) else { continue };
            // ACL can still call the object, so the loan must stay.
            if !loan.stream.is_owned() {
                // By the next try, the address might be another stream's.
                say!(Warn, "an allocator stays registered: {error}");
                mem::forget(loan);
                continue;
            }
            let ours = loan.stream.registrations().load(Relaxed);
            loan.stream.context().device.unfinished.keep(&error, move || {
                // Naming the whole loan moves its object in too.
                let loan = &loan;
                // A later registration has replaced ours, and must stay.
                if loan.stream.registrations().load(Relaxed) == ours { unregister() } else { Ok(()) }
            });
        }
    }
}

/// # Safety
/// `object` must come from an `Arc` that lives until the stream is unregistered.
unsafe fn describe_and_register(
    device: &Card,
    stream: Handle,
    object: *const Object,
) -> Result<(), DriverError> {
    let api = device.api;
    let descriptor = api.create_descriptor()?;
    // SAFETY: the descriptor is ours, and the callbacks match the object. Registering copies it.
    unsafe {
        let result = (api.set_object(descriptor, object.cast_mut().cast()))
            .and_then(|()| api.set_alloc(descriptor, alloc))
            .and_then(|()| api.set_advise(descriptor, advise))
            .and_then(|()| api.set_free(descriptor, free))
            .and_then(|()| api.set_address(descriptor, address_of))
            .and_then(|()| api.register_allocator(stream, descriptor));
        device.refused.release(move || api.destroy_descriptor(descriptor));
        result
    }
}

impl Object {
    /// Nothing may unwind into ACL, not even from a logger.
    fn attempt<T>(&self, call: impl FnOnce() -> Result<T, Error>) -> Option<T> {
        let keep = |error: Error| {
            say!(Error, "the allocator lent to ACL failed: {error}");
            *self.last_error.lock() = Some(error);
        };
        catch_unwind(AssertUnwindSafe(|| call().map_err(keep).ok())).ok().flatten()
    }
}

/// # Safety
/// As for [`advise`].
unsafe extern "C" fn alloc(object: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: passed on from the caller.
    unsafe { advise(object, size, ptr::null_mut()) }
}

/// # Safety
/// `object` must be registered.
unsafe extern "C" fn advise(object: *mut c_void, size: usize, hint: *mut c_void) -> *mut c_void {
    let object = object.cast_const().cast::<Object>();
    // SAFETY: its loan keeps it alive.
    let this = unsafe { &*object };
    // Null would read as a failure, so an empty workspace gets a byte.
    let request = Request::new(size.max(1) as u64).on(this.stream);
    let request = if hint.is_null() { request } else { request.hint(hint as u64) };
    let Some(addr) = this.attempt(|| this.pool.allocate(request)) else {
        return ptr::null_mut();
    };
    if this.lent.lock().insert(addr) {
        // SAFETY: the pointer comes from a live `Arc`.
        unsafe { Arc::increment_strong_count(object) };
    }
    addr as usize as *mut c_void
}

/// # Safety
/// `object` must be registered, or be the source of `block`.
unsafe extern "C" fn free(object: *mut c_void, block: *mut c_void) {
    let object = object.cast_const().cast::<Object>();
    // SAFETY: its loan or the block keeps it alive.
    let this = unsafe { &*object };
    let owns_reference = this.lent.lock().remove(&(block as u64));
    if !block.is_null() {
        // Its kernel may still be running, so the free is ordered on the block's stream.
        this.attempt(|| this.pool.free(block as u64));
    }
    if owns_reference {
        // SAFETY: this is the reference that the block took.
        unsafe { Arc::decrement_strong_count(object) };
    }
}

/// A block is its address.
extern "C" fn address_of(block: *mut c_void) -> *mut c_void {
    block
}
