//! A bare pool's backend, supplied as C callbacks.

use core::ffi::c_void;

use couloir_core::{Backend, Fault, MemoryKind, Properties, Range, Refusal};

use crate::errors::answer;

/// A device with pages, as callbacks. Start from all zeros, which are the defaults.
///
/// Each callback gets `user` first, and returns 0, a `COULOIR_FAULT_` value, or an error code of its own, which the pool's
/// caller sees as `COULOIR_DRIVER_ERROR`. One that fails must have changed nothing. None may throw or `longjmp`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_mmu {
    /// The size of every page: a power of two. Default: 2 MiB.
    pub page_size: u64,
    /// Every block starts on, and takes, a multiple of this power of two. Default: 64.
    pub alignment: u64,
    /// The most addresses to reserve at a time, and so the largest block. Default: 64 GiB.
    pub reservation: u64,
    /// Must be zero.
    pub reserved: [u64; 4],
    /// Passed to every callback.
    pub user: *mut c_void,
    /// Reserves `len` addresses, starting on a multiple of `page_size`. The pool makes several reservations: small blocks
    /// have their own, of a 64th of `reservation`.
    pub reserve: Option<unsafe extern "C" fn(user: *mut c_void, len: u64, addr: *mut u64) -> i32>,
    /// Releases one whole reservation, in which nothing is mapped.
    pub release: Option<unsafe extern "C" fn(user: *mut c_void, addr: u64, len: u64) -> i32>,
    /// Puts memory behind one page of reserved addresses.
    pub map: Option<unsafe extern "C" fn(user: *mut c_void, addr: u64) -> i32>,
    /// Gives one page's memory back to the device, and keeps the addresses.
    pub unmap: Option<unsafe extern "C" fn(user: *mut c_void, addr: u64) -> i32>,
    /// To restore: takes a reservation from before a restart again, and leaves what is mapped in it as it is. If the
    /// restore fails it is not released, and may be asked for again.
    pub reserve_at: Option<unsafe extern "C" fn(user: *mut c_void, addr: u64, len: u64) -> i32>,
    /// To restore: whether one page of such a reservation still has its memory.
    pub is_mapped: Option<unsafe extern "C" fn(user: *mut c_void, addr: u64, mapped: *mut bool) -> i32>,
    /// Optional: waits for all the device's work. It comes before a restore, and before a destroy with live blocks.
    pub quiesce: Option<unsafe extern "C" fn(user: *mut c_void) -> i32>,
}

pub(super) struct Mmu(couloir_mmu);

type Done<T = ()> = Result<T, Fault<i32>>;

/// Makes the callback of this name, if there is one.
macro_rules! callback {
    ($this:ident.$name:ident($($argument:expr),*)) => {
        match $this.0.$name {
            // SAFETY: whoever made the table vouches for it, and the pool keeps the promises made beside each field.
            Some(function) => answer(unsafe { function($this.0.user, $($argument),*) }, |code| code),
            None => Err(Fault::Unsupported),
        }
    };
}

impl Mmu {
    /// # Safety
    ///
    /// The table must be as the header describes it.
    pub(super) unsafe fn new(table: couloir_mmu) -> Result<Self, Refusal> {
        if table.reserve.is_none() || table.release.is_none() || table.map.is_none() || table.unmap.is_none()
        {
            return Err(Refusal::BadConfig("pages need reserve, release, map and unmap"));
        }
        if table.reserved != [0; 4] {
            return Err(Refusal::BadConfig("a reserved field is set"));
        }
        Ok(Self(table))
    }
}

impl Backend for Mmu {
    type Error = i32;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(MemoryKind::Pages);
        let set = |field: &mut u64, value| *field = if value == 0 { *field } else { value };
        set(&mut properties.page_size, self.0.page_size);
        set(&mut properties.alignment, self.0.alignment);
        set(&mut properties.reservation, self.0.reservation);
        properties.largest_region = properties.reservation;
        properties
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        let mut addr = 0;
        callback!(self.reserve(len, &mut addr)).map(|()| addr)
    }

    fn release(&self, reservation: Range) -> Done {
        callback!(self.release(reservation.addr, reservation.len))
    }

    fn reserve_at(&self, reservation: Range) -> Done {
        callback!(self.reserve_at(reservation.addr, reservation.len))
    }

    fn is_mapped(&self, page: Range) -> Done<bool> {
        let mut mapped = false;
        callback!(self.is_mapped(page.addr, &mut mapped)).map(|()| mapped)
    }

    fn map(&self, page: Range) -> Done {
        callback!(self.map(page.addr))
    }

    fn unmap(&self, page: Range) -> Done {
        callback!(self.unmap(page.addr))
    }

    fn quiesce(&self) -> Done {
        if self.0.quiesce.is_some() { callback!(self.quiesce()) } else { Ok(()) }
    }
}
