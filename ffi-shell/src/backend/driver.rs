//! The callbacks as a [`Driver`].

use core::ffi::c_void;
use core::ptr;
use core::time::Duration;
use std::sync::{Arc, OnceLock};

use couloir::backend::{
    Backend, Capabilities, Driver, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties,
};
use couloir::internal::Process;
use couloir::{DriverError, Range, Stream};

use super::{
    COULOIR_MEMORY_KIND_FIXED, COULOIR_MEMORY_KIND_PAGES, COULOIR_MEMORY_KIND_SEGMENTS, couloir_backend,
};
use crate::argument::{address, pointer, static_text, text, unless_zero};
use crate::call::Outcome;
use crate::config::bad_config;
use crate::errors::answer;
use crate::status::{COULOIR_FAULT_EXHAUSTED, COULOIR_FAULT_UNSUPPORTED};

type Done<T = ()> = Result<T, Fault<DriverError>>;

pub(super) struct Callbacks {
    table: couloir_backend,
    name: &'static str,
    properties: Properties,
    /// The process that opened the pool, once that has succeeded.
    opened: Arc<OnceLock<Process>>,
}

// SAFETY: the header requires that callbacks can be made from any thread, and from several at once.
unsafe impl Send for Callbacks {}
// SAFETY: as above.
unsafe impl Sync for Callbacks {}

/// Makes the callback of this name, if there is one.
macro_rules! callback {
    ($this:ident.$name:ident($($argument:expr),*)) => {
        match $this.table.$name {
            // SAFETY: whoever made the table vouches for it, and the pool keeps the promises made beside each field.
            Some(function) => done(stringify!($name), unsafe { function($this.table.user, $($argument),*) }),
            None => Err(Fault::Unsupported),
        }
    };
}

fn done(name: &'static str, code: i32) -> Done {
    answer(code, |code| DriverError::new(name, code.into(), ""))
}

fn explained(name: &'static str, code: i32, message: &str) -> DriverError {
    let mut error = DriverError::new(name, code.into(), "");
    error.message = Some(message.into());
    error
}

fn granted(name: &'static str, start: *mut c_void) -> Done<u64> {
    unless_zero(address(start)).ok_or_else(|| explained(name, 0, "it reported success and gave NULL").into())
}

fn copied(name: &'static str, result: Done) -> Result<(), DriverError> {
    result.map_err(|fault| match fault {
        Fault::Failed(error) => error,
        Fault::Exhausted => explained(name, COULOIR_FAULT_EXHAUSTED, "out of memory"),
        _ => explained(name, COULOIR_FAULT_UNSUPPORTED, "this backend cannot copy"),
    })
}

fn kind_of(table: &couloir_backend) -> Outcome<MemoryKind> {
    let segments = table.allocate_segment.is_some() && table.free_segment.is_some();
    let pages =
        table.reserve.is_some() && [table.release, table.map, table.unmap].iter().all(Option::is_some);
    match table.kind {
        COULOIR_MEMORY_KIND_FIXED => Ok(MemoryKind::Fixed),
        COULOIR_MEMORY_KIND_SEGMENTS if segments => Ok(MemoryKind::Segments),
        COULOIR_MEMORY_KIND_SEGMENTS => Err(bad_config("segments need allocate_segment and free_segment")),
        COULOIR_MEMORY_KIND_PAGES if pages => Ok(MemoryKind::Pages),
        COULOIR_MEMORY_KIND_PAGES => Err(bad_config("pages need reserve, release, map and unmap")),
        other => Err(bad_config(format_args!("{other} is not a couloir_memory_kind"))),
    }
}

fn properties_of(table: &couloir_backend) -> Outcome<Properties> {
    let fence_calls = [table.record.is_some(), table.query.is_some(), table.wait.is_some()];
    let fences = !fence_calls.contains(&false);
    if !fences && fence_calls.contains(&true) {
        return Err(bad_config("fences need record, query and wait"));
    }
    if table.alias.is_some() != table.unalias.is_some() {
        return Err(bad_config("stitching needs both alias and unalias"));
    }
    if table.is_shared_device && table.memory_info.is_none() {
        return Err(bad_config("a shared device needs memory_info"));
    }
    if table.reserved != [0; 7] || table.reserved_2.is_some() {
        return Err(bad_config(
            "a reserved field is set: this version has no such setting, see CHANGELOG.md",
        ));
    }
    let mut properties = Properties::new(kind_of(table)?);
    if table.alias.is_some() && properties.kind != MemoryKind::Pages {
        return Err(bad_config("alias and unalias need COULOIR_MEMORY_KIND_PAGES"));
    }
    for (capability, present) in [
        (Capabilities::MOVE, table.move_page.is_some()),
        (Capabilities::RUNS, table.maps_runs),
        (Capabilities::FENCES, fences),
        (Capabilities::CPU_ACCESS, table.is_host_memory),
        (Capabilities::ZEROED, table.zeroed),
        (Capabilities::ALIAS, table.alias.is_some()),
        (Capabilities::SHARED, table.is_shared_device),
    ] {
        properties.capabilities.set(capability, present);
    }
    properties.alignment = unless_zero(table.alignment).unwrap_or(properties.alignment);
    properties.tail_padding = table.tail_padding;
    properties.page_size = unless_zero(table.page_size).unwrap_or(properties.page_size);
    properties.reservation = unless_zero(table.reservation).unwrap_or(properties.reservation);
    properties.largest_region = unless_zero(table.largest_region).unwrap_or(properties.largest_region);
    Ok(properties)
}

impl Callbacks {
    /// # Safety
    ///
    /// The table must be as the header describes it.
    pub(super) unsafe fn new(table: couloir_backend) -> Outcome<Self> {
        let properties = properties_of(&table)?;
        // SAFETY: the caller vouches for the string.
        let name = if table.name.is_null() { "callbacks" } else { unsafe { text(table.name, "name") }? };
        let name = static_text(name).to_str().unwrap_or_default();
        Ok(Self { table, name, properties, opened: Arc::default() })
    }

    pub(super) fn opened(&self) -> Arc<OnceLock<Process>> {
        self.opened.clone()
    }
}

impl Backend for Callbacks {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        self.properties
    }

    fn memory_info(&self) -> Option<MemoryInfo> {
        let mut info = MemoryInfo::new(0, 0);
        callback!(self.memory_info(&mut info.free, &mut info.total)).ok().map(|()| info)
    }

    fn allocate_segment(&self, len: u64) -> Done<u64> {
        let mut start = ptr::null_mut();
        callback!(self.allocate_segment(len, &mut start))?;
        granted("allocate_segment", start)
    }

    fn free_segment(&self, segment: Range) -> Done {
        callback!(self.free_segment(pointer(segment.addr), segment.len))
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        let mut start = ptr::null_mut();
        callback!(self.reserve(len, &mut start))?;
        granted("reserve", start)
    }

    fn release(&self, reservation: Range) -> Done {
        callback!(self.release(pointer(reservation.addr), reservation.len))
    }

    fn map(&self, pages: Range) -> Done {
        callback!(self.map(pointer(pages.addr), pages.len))
    }

    fn unmap(&self, pages: Range) -> Done {
        callback!(self.unmap(pointer(pages.addr), pages.len))
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        let mut source_lost = false;
        callback!(self.move_page(pointer(from.addr), pointer(to), from.len, &mut source_lost))
            .map_err(|fault| MoveFault::new(fault, source_lost))
    }

    fn alias(&self, page: Range, to: u64) -> Done {
        callback!(self.alias(pointer(page.addr), pointer(to), page.len))
    }

    fn unalias(&self, alias: Range) -> Done {
        callback!(self.unalias(pointer(alias.addr), alias.len))
    }

    fn record(&self, stream: Stream) -> Done<Fence> {
        let mut fence = 0;
        callback!(self.record(&stream.into(), &mut fence)).map(|()| Fence(fence))
    }

    fn query(&self, fence: Fence) -> Done<bool> {
        let mut passed = false;
        callback!(self.query(fence.0, &mut passed)).map(|()| passed)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Done<bool> {
        let mut passed = false;
        let timeout_ms = timeout.as_micros().div_ceil(1000).try_into().unwrap_or(u64::MAX);
        callback!(self.wait(fence.0, timeout_ms, &mut passed)).map(|()| passed)
    }

    fn discard(&self, fence: Fence) {
        if let Some(discard) = self.table.discard {
            // SAFETY: whoever made the table vouches for it.
            unsafe { discard(self.table.user, fence.0) }
        }
    }

    fn quiesce(&self) -> Done {
        if self.table.quiesce.is_some() { callback!(self.quiesce()) } else { Ok(()) }
    }
}

// SAFETY: whoever made the table vouches for the memory, and every stream comes from an unsafe call of theirs.
unsafe impl Driver for Callbacks {
    fn name(&self) -> &'static str {
        self.name
    }

    fn is_host_memory(&self) -> bool {
        self.table.is_host_memory
    }

    fn survives_fork(&self) -> bool {
        self.table.survives_fork
    }

    unsafe fn read(&self, addr: u64, bytes: &mut [u8]) -> Result<(), DriverError> {
        if self.table.read.is_none() && self.is_host_memory() {
            // SAFETY: host memory is readable at its address, and the caller vouches for the range.
            unsafe { ptr::copy(pointer(addr).cast(), bytes.as_mut_ptr(), bytes.len()) };
            return Ok(());
        }
        copied("read", callback!(self.read(pointer(addr), bytes.as_mut_ptr().cast(), bytes.len())))
    }

    unsafe fn write(&self, addr: u64, bytes: &[u8]) -> Result<(), DriverError> {
        if self.table.write.is_none() && self.is_host_memory() {
            // SAFETY: host memory is writable at its address, and the caller vouches for the range.
            unsafe { ptr::copy(bytes.as_ptr(), pointer(addr).cast(), bytes.len()) };
            return Ok(());
        }
        copied("write", callback!(self.write(pointer(addr), bytes.as_ptr().cast(), bytes.len())))
    }
}

impl Drop for Callbacks {
    fn drop(&mut self) {
        let due = self.opened.get().is_some_and(|&opener| self.survives_fork() || !opener.has_forked());
        if let Some(destroy) = self.table.destroy.filter(|_| due) {
            // SAFETY: whoever made the table vouches for it, and no other callback follows.
            unsafe { destroy(self.table.user) }
        }
    }
}
