//! A backend as the shell needs it: shareable between threads, and able to move bytes.

use couloir_core::{Backend, Fault, MemoryInfo, MoveFault, Properties, Range, Stream};

use crate::{DriverError, DriverErrorKind};

/// The most that one copy takes, where a fill or a scan is made of copies.
const COPY_BYTES: u64 = 4 << 20;

/// A [`Backend`] that a [`Pool`](crate::Pool) can be built on.
///
/// # Safety
///
/// If [`is_host_memory`](Self::is_host_memory), every segment and mapped page must be initialised memory of this
/// process that nothing but the pool uses, until the pool gives it back. The fence calls must be sound for any
/// [`Stream`](crate::Stream) value, since safe code can make one up.
#[allow(unused_variables)]
pub unsafe trait Driver: Backend<Error = DriverError> + std::any::Any + Send + Sync {
    /// A short name for reports, such as `host`.
    fn name(&self) -> &'static str;

    /// Whether the CPU can use the addresses as pointers. Such a pool is `Tight` by default; others are `Steady`.
    fn is_host_memory(&self) -> bool {
        false
    }

    /// Whether the memory and this driver still work in a forked child.
    fn survives_fork(&self) -> bool {
        false
    }

    /// Copies from `addr` into `bytes` at once, without waiting for queued work.
    ///
    /// # Safety
    ///
    /// The source must be backed memory of this driver that the CPU does not write to meanwhile. A queued copy into a
    /// device's memory, which safe code can make at any time, may leave `bytes` partly old and partly new.
    unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        let source = host_pointer(self, "read", addr)?;
        // SAFETY: host memory is readable at its address, and the caller vouches for the range.
        unsafe { std::ptr::copy(source, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Copies `bytes` to `addr` at once, without waiting for queued work.
    ///
    /// # Safety
    ///
    /// The destination must be backed memory of this driver that nothing else uses meanwhile.
    unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), DriverError> {
        let destination = host_pointer(self, "write", addr)?;
        // SAFETY: host memory is writable at its address, and the caller vouches for the range.
        unsafe { std::ptr::copy(bytes.as_ptr(), destination, bytes.len()) };
        Ok(())
    }

    /// For [checks](crate::Check): writes `byte` to all of `range` at once, without waiting for queued work.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    unsafe fn fill(&self, range: Range, byte: u8) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { fill_from_host(self, range, byte) }
    }

    /// For checks: queues the same on `stream`. Without it, a freed block is poisoned only once its work has finished.
    ///
    /// # Safety
    ///
    /// `range` must be backed memory of this driver, which stays so until that work has finished.
    unsafe fn fill_on(&self, range: Range, byte: u8, stream: Stream) -> Result<(), Fault<DriverError>> {
        Err(Fault::Unsupported)
    }

    /// For checks: shows `visit` the bytes of `range` in order, at once, without waiting for queued work.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read).
    unsafe fn scan(&self, range: Range, visit: &mut dyn FnMut(&[u8])) -> Result<(), DriverError> {
        // SAFETY: passed on from the caller.
        unsafe { scan_from_host(self, range, visit) }
    }

    /// `len` bytes of host memory that it can fill faster than by [`read`](Self::read), if it has any.
    fn backup(&self, len: u64) -> Option<Box<dyn Backup>> {
        None
    }
}

/// Some of a pool's addresses, and where their bytes lie in a [`Backup`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Part {
    /// The addresses.
    pub range: Range,
    /// Where their bytes begin in the backup.
    pub offset: u64,
}

/// Host memory for the contents of a suspended pool.
pub trait Backup: Send {
    /// Its length in bytes.
    fn capacity(&self) -> u64;

    /// Copies the parts to the host, and waits for that.
    ///
    /// # Safety
    ///
    /// Each part must lie within the capacity, and be backed memory of the driver that nothing uses meanwhile.
    unsafe fn save(&mut self, parts: &[Part]) -> Result<(), DriverError>;

    /// Copies the parts back, and waits for that.
    ///
    /// # Safety
    ///
    /// As for [`save`](Self::save), which must have covered them.
    unsafe fn restore(&mut self, parts: &[Part]) -> Result<(), DriverError>;
}

/// # Safety
///
/// As for [`Driver::fill`].
pub(crate) unsafe fn fill_from_host(
    driver: &(impl Driver + ?Sized),
    range: Range,
    byte: u8,
) -> Result<(), DriverError> {
    if driver.is_host_memory() {
        // SAFETY: host memory is writable at its address, and the caller vouches for the range.
        unsafe { crate::os::memory::fill(range, byte) };
        return Ok(());
    }
    let bytes = vec![byte; range.len.min(COPY_BYTES) as usize];
    // SAFETY: passed on from the caller.
    in_copies(range).try_for_each(|(addr, len)| unsafe { driver.write(addr, &bytes[..len]) })
}

/// # Safety
///
/// As for [`Driver::scan`].
pub(crate) unsafe fn scan_from_host(
    driver: &(impl Driver + ?Sized),
    range: Range,
    visit: &mut dyn FnMut(&[u8]),
) -> Result<(), DriverError> {
    if driver.is_host_memory() {
        let start = host_pointer(driver, "scan", range.addr)?;
        // SAFETY: host memory is readable at its address, and the caller vouches for the range.
        visit(unsafe { std::slice::from_raw_parts(start, range.len as usize) });
        return Ok(());
    }
    let mut bytes = vec![0; range.len.min(COPY_BYTES) as usize];
    in_copies(range).try_for_each(|(addr, len)| {
        // SAFETY: passed on from the caller.
        unsafe { driver.read(addr, &mut bytes[..len]) }.map(|()| visit(&bytes[..len]))
    })
}

/// The address and the length of each copy that it takes to cover `range`.
fn in_copies(range: Range) -> impl Iterator<Item = (u64, usize)> {
    let starts = (range.addr..range.end()).step_by(COPY_BYTES as usize);
    starts.map(move |addr| (addr, (range.end() - addr).min(COPY_BYTES) as usize))
}

fn host_pointer(
    driver: &(impl Driver + ?Sized),
    call: &'static str,
    addr: u64,
) -> Result<*mut u8, DriverError> {
    if driver.is_host_memory() {
        return Ok(std::ptr::with_exposed_provenance_mut(addr as usize));
    }
    let error = DriverError::new(call, libc::ENOTSUP.into(), "ENOTSUP").of_kind(DriverErrorKind::Unsupported);
    Err(error.with_message(format_args!("the {} backend cannot copy", driver.name())))
}

/// Any driver. Only slow paths call it, so the indirection costs nothing.
pub(crate) struct AnyDriver(pub(crate) std::sync::Arc<dyn Driver>);

/// Implements methods of [`Backend`] or [`Driver`] by calling the same ones on a field. `fences` stands for all those about streams.
macro_rules! forward {
    ($field:tt: fences) => {
        $crate::drivers::forward! { $field:
            record(stream: $crate::Stream) -> $crate::drivers::Done<couloir_core::Fence>;
            query(fence: couloir_core::Fence) -> $crate::drivers::Done<bool>;
            wait(fence: couloir_core::Fence, timeout: std::time::Duration) -> $crate::drivers::Done<bool>;
            discard(fence: couloir_core::Fence) -> ();
            quiesce() -> $crate::drivers::Done;
        }
    };
    ($field:tt: $($method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $method(&self, $($argument: $type),*) -> $result {
            self.$field.$method($($argument),*)
        })*
    };
}

pub(crate) use forward;

pub(crate) type Done<T = ()> = Result<T, Fault<DriverError>>;

#[deny(clippy::missing_trait_methods)]
impl Backend for AnyDriver {
    type Error = DriverError;

    forward!(0: fences);
    forward! { 0:
        properties() -> Properties;
        memory_info() -> Option<MemoryInfo>;
        allocate_segment(len: u64) -> Done<u64>;
        free_segment(segment: Range) -> Done;
        reserve(len: u64) -> Done<u64>;
        release(reservation: Range) -> Done;
        reserve_at(reservation: Range) -> Done;
        is_mapped(page: Range) -> Done<bool>;
        is_short_of_addresses() -> bool;
        map(pages: Range) -> Done;
        unmap(pages: Range) -> Done;
        release_stranded() -> u64;
        move_page(from: Range, to: u64) -> Result<(), MoveFault<DriverError>>;
        alias(page: Range, to: u64) -> Done;
        unalias(alias: Range) -> Done;
        resident(os_pages: Range) -> u64;
        purge(os_pages: Range) -> bool;
        advise_huge(pages: Range, is_huge: bool) -> ();
    }
}
