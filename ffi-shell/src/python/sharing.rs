//! torch_npu's format for shared tensors.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use couloir::Range;

use crate::argument::{address, bytes};
use crate::call::{Failed, call_with_out};
use crate::handle::Handle;
use crate::pool::couloir_pool;
use crate::sharing::{couloir_export, couloir_import};
use crate::status::couloir_status;

/// Like `couloir_pool_export` to any process, in torch_npu's format if that can hold it.
/// `offset` gets the place of `addr` in what an import gives.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_torch_npu_export(
    pool: couloir_pool,
    addr: *const c_void,
    len: u64,
    offset: Option<&mut MaybeUninit<u64>>,
    exported: Option<&mut MaybeUninit<couloir_export>>,
) -> couloir_status {
    call_with_out(exported, || {
        let offset = offset.ok_or_else(|| Failed::null("offset"))?.write(0);
        let export;
        (export, *offset) =
            pool.with(|pool| Ok(pool.export_for_torch_npu(Range::new(address(addr), len))?))?;
        couloir_export::create(export)
    })
}

/// Like `couloir_pool_import`, and also takes torch_npu's format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_torch_npu_import(
    pool: couloir_pool,
    data: *const c_void,
    len: usize,
    imported: Option<&mut MaybeUninit<couloir_import>>,
) -> couloir_status {
    call_with_out(imported, || {
        // SAFETY: the caller lends the bytes.
        let data = unsafe { bytes(data.cast(), len) }?;
        pool.with(|pool| couloir_import::create(pool.import_from_torch_npu(data)?))
    })
}
