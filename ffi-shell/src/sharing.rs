//! Sharing an Ascend device's memory with other processes.

use core::ffi::{c_char, c_void};
use core::mem::MaybeUninit;
use std::vec::Vec;

use couloir::{Export, Import, ProcessId, Range};

use crate::argument::{address, bytes, items};
use crate::blocks::couloir_range;
use crate::call::{call, call_with_out};
use crate::handle::{Handle, handle};
use crate::pool::couloir_pool;
use crate::status::couloir_status;

/// In place of a process's id: every process that can use the device.
pub const COULOIR_ANY_PROCESS: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// Keeps a block where other processes can import it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_export {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_export, Export, "export", Export);

/// Another process's memory, mapped here. It stays valid even if that process dies.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_import {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_import, Import, "import", Import);

/// The id by which an exporter allows this process. It is not `getpid()`.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_pool_process_id(
    pool: couloir_pool,
    id: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(id, || pool.with(|pool| Ok(pool.process_id()?.0)))
}

/// Lets the `count` processes in `to` import the `len` bytes at `addr`, which lie in one live block. Until the export is
/// destroyed the block is pinned. This does not wait for work on the block.
///
/// A device shares whole pages or segments. Those processes can reach whatever else lies on them, now or later, unless the
/// block was allocated with `own_pages`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_export(
    pool: couloir_pool,
    addr: *const c_void,
    len: u64,
    to: *const u64,
    count: usize,
    exported: Option<&mut MaybeUninit<couloir_export>>,
) -> couloir_status {
    call_with_out(exported, || {
        // SAFETY: the caller lends the ids.
        let to: Vec<_> = unsafe { items(to, count) }?.iter().map(|&id| ProcessId(id)).collect();
        pool.with(|pool| couloir_export::create(pool.export(Range::new(address(addr), len), &to)?))
    })
}

/// What `couloir_pool_import` takes, to be sent in any way. The bytes are read-only, and last as long as the export.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_export_bytes(
    exported: couloir_export,
    bytes: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(bytes, || {
        exported.visit(|it| Range::new(address(it.bytes().as_ptr().cast()), it.bytes().len() as u64).into())
    })
}

/// Ends an export. Call it once the importers have destroyed their imports.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_export_destroy(exported: couloir_export) -> couloir_status {
    call(|| exported.destroy())
}

/// Maps the memory of another process's export on the pool's device. It does not count against the pool's limit.
///
/// Bytes that are damaged, stale or not an export give `COULOIR_INVALID_ARGUMENT`, and an export that the device refuses,
/// as when it is not for this process, `COULOIR_DRIVER_ERROR`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_pool_import(
    pool: couloir_pool,
    data: *const c_void,
    len: usize,
    imported: Option<&mut MaybeUninit<couloir_import>>,
) -> couloir_status {
    call_with_out(imported, || {
        // SAFETY: the caller lends the bytes.
        let data = unsafe { bytes(data.cast::<c_char>(), len) }?;
        pool.with(|pool| couloir_import::create(pool.import(data)?))
    })
}

/// The exported bytes, at this process's addresses.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_import_range(
    imported: couloir_import,
    range: Option<&mut MaybeUninit<couloir_range>>,
) -> couloir_status {
    call_with_out(range, || imported.visit(|it| it.range().into()))
}

/// Destroying the last import of a mapping waits for the device's work, and unmaps it. If that work cannot be waited for,
/// as during a capture, the next such call or `couloir_pool_trim` does it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_import_destroy(imported: couloir_import) -> couloir_status {
    call(|| imported.destroy())
}
