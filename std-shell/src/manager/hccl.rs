//! HCCL's two calls that register memory, as transports. Its headers have no call that deregisters it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use couloir_core::Refusal;
use once_cell::race::OnceBox;

use super::{Region, Transport};
use crate::library::{Search, toolkit_candidates};
use crate::manager::{Error, Result};
use crate::os::lock::ForkLock;
use crate::{DriverError, DriverErrorKind};

const SEARCH: Search = Search { driver: "HCCL", variable: "COULOIR_HCCL_LIB" };
const CALL: &str = "HcomRegRemoteAccessMem";
const COMMUNICATOR_CALL: &str = "HcclCommMemReg";
/// `HCCL_MAX_MEM_REGISTER_NUM`, which counts the ranges of all calls together.
const MOST_RANGES: usize = 32;

/// The ranges that each loaded library has been given, by the address of its function.
static REGISTERED: OnceBox<ForkLock<BTreeMap<usize, usize>>> = OnceBox::new();

#[repr(C)]
struct MemRegisterAddr {
    addr: u64,
    length: u64,
}

#[repr(C)]
struct CommMem {
    /// `COMM_MEM_TYPE_DEVICE` is 0, and `COMM_MEM_TYPE_HOST` 1.
    kind: i32,
    addr: *mut c_void,
    size: u64,
}

/// Loads the HCCL library that RDMA registration would use, and gives the path or name that opened it.
pub fn find_hccl(config: &crate::Config) -> crate::Result<PathBuf> {
    // SAFETY: the function is never called.
    let find = |call| unsafe { locate::<unsafe extern "C" fn()>(config.resolved()?.hccl_lib, call) };
    find(COMMUNICATOR_CALL).or_else(|_| find(CALL)).map(|(_, path)| path)
}

/// # Safety
///
/// `F` must be the type of a pointer to `call`.
unsafe fn locate<F: Copy>(named: Option<PathBuf>, call: &str) -> crate::Result<(F, PathBuf)> {
    Ok(SEARCH.open(
        named,
        || toolkit_candidates(&["libhccl.so"]),
        |symbols, path| {
            // SAFETY: passed on from the caller.
            let function = unsafe { symbols.get(call) }.ok_or_else(|| format!("it has no {call}"))?;
            Ok((function, path.to_owned()))
        },
    )?)
}

fn check(call: &'static str, code: i32) -> Result<()> {
    use DriverErrorKind::{Other, OutOfMemory, TimedOut, Unsupported};
    let (name, kind) = match code {
        0 => return Ok(()),
        1 => ("HCCL_E_PARA", Other),
        2 => ("HCCL_E_PTR", Other),
        3 => ("HCCL_E_MEMORY", Other),
        4 => ("HCCL_E_INTERNAL", Other),
        5 => ("HCCL_E_NOT_SUPPORT", Unsupported),
        9 => ("HCCL_E_TIMEOUT", TimedOut),
        24 => ("HCCL_E_OOM", OutOfMemory),
        _ => ("", Other),
    };
    Err(Error::Transport(DriverError::new(call, code.into(), name).of_kind(kind)))
}

/// Whether success from `HcomRegRemoteAccessMem` means anything. From the 910B on, the call does nothing.
fn registers_on(chip: &str) -> bool {
    // A bare "910B" is a first-generation 910. The second generation's names go on, as in "910B1".
    let first_generation = ["A", "B", "ProA", "ProB", "PremiumA"];
    chip.starts_with("Ascend310P")
        || chip.strip_prefix("Ascend910").is_some_and(|model| first_generation.contains(&model))
}

/// `HcomRegRemoteAccessMem`, which older releases have.
pub(super) struct Hccl(unsafe extern "C" fn(*const MemRegisterAddr, u32) -> i32);

impl Hccl {
    pub(super) fn open(named: Option<PathBuf>, chip: Option<&str>) -> Result<Self> {
        // SAFETY: the field has the function's type.
        let found = unsafe { locate(named, CALL) }.map(|(call, _)| Self(call));
        // A library that lacks the call is current, and its user needs the same advice.
        let lacks_call = matches!(&found, Err(crate::Error::Load(error))
            if error.attempts().any(|(_, reason)| reason.ends_with(CALL)));
        if lacks_call || found.is_ok() && !chip.is_some_and(registers_on) {
            const WHY: &str = "HcomRegRemoteAccessMem registers nothing with this chip or this HCCL: register \
                with a communicator, or set a transport";
            return Err(Refusal::Unsupported(WHY).into());
        }
        Ok(found?)
    }

    /// Changes this library's count of ranges.
    fn count<T>(&self, change: impl FnOnce(&mut usize) -> T) -> T {
        change(REGISTERED.get_or_init(Box::default).lock().entry(self.0 as usize).or_default())
    }
}

impl Transport for Hccl {
    unsafe fn register(&self, regions: &[Region]) -> Result<()> {
        self.count(|count| match *count + regions.len() {
            total if total > MOST_RANGES => Err(Error::TooManyRanges { total, limit: MOST_RANGES }),
            total => {
                *count = total;
                Ok(())
            }
        })?;
        let entry = |region: &Region| MemRegisterAddr { addr: region.range.addr, length: region.range.len };
        let table: Vec<_> = regions.iter().map(entry).collect();
        // SAFETY: the table has that many entries, and the caller vouches for their memory.
        let code = unsafe { (self.0)(table.as_ptr(), table.len() as u32) };
        check(CALL, code).inspect_err(|_| self.count(|count| *count -= regions.len()))
    }
}

/// One call of `HcclCommMemReg`. It takes one region, since a second one's failure could not undo the first.
pub(super) struct CommunicatorCall {
    call: unsafe extern "C" fn(*mut c_void, *const c_char, *const CommMem, *mut *mut c_void) -> i32,
    communicator: usize,
    tag: CString,
    /// The `HcclMemHandle`, once the call has succeeded.
    pub(super) handle: AtomicPtr<c_void>,
}

impl CommunicatorCall {
    /// # Safety
    ///
    /// `communicator` must be a live `HcclComm` whenever `register` is called.
    pub(super) unsafe fn new(named: Option<PathBuf>, communicator: *mut c_void, tag: &CStr) -> Result<Self> {
        // SAFETY: the field has the function's type.
        let (call, _) = unsafe { locate(named, COMMUNICATOR_CALL) }?;
        let communicator = communicator.expose_provenance();
        Ok(Self { call, communicator, tag: tag.to_owned(), handle: AtomicPtr::default() })
    }
}

impl Transport for CommunicatorCall {
    unsafe fn register(&self, regions: &[Region]) -> Result<()> {
        let [Region { range, device }] = *regions else {
            return Err(Error::TooManyRanges { total: regions.len(), limit: 1 });
        };
        let addr = ptr::with_exposed_provenance_mut(range.addr as usize);
        let memory = CommMem { kind: device.is_none().into(), addr, size: range.len };
        let (communicator, mut handle) =
            (ptr::with_exposed_provenance_mut(self.communicator), ptr::null_mut());
        // SAFETY: our maker vouches for the communicator, and the caller for the memory. The rest outlives the call.
        let code =
            unsafe { (self.call)(communicator, self.tag.as_ptr(), &raw const memory, &raw mut handle) };
        check(COMMUNICATOR_CALL, code).map(|()| self.handle.store(handle, Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_chips_before_the_910b_are_believed() {
        let chips = ["Ascend910A", "Ascend910B", "Ascend910B1", "Ascend910_9391", "Ascend950PR", ""];
        assert_eq!(chips.map(super::registers_on), [true, true, false, false, false, false]);
    }
}
