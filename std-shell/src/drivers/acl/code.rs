//! ACL's error codes.

use std::time::Duration;

use couloir_core::{Fault, Refusal};

use crate::logging::say;
use crate::{DriverError, DriverErrorKind as Kind, Error};

pub(crate) const REPEAT_INITIALIZE: i64 = 100_002;
pub(crate) const CONTEXT_NULL: i64 = 107_002;
pub(crate) const INVALID_HANDLE: i64 = 107_017;
/// Every wait that times out is reported with this one code.
pub(crate) const WAIT_TIMEOUT: i64 = 107_019;
pub(crate) const STREAM_CAPTURED: i64 = 107_027;
const NOT_SUPPORTED: i64 = 207_000;
pub(crate) const NO_DEVICE: i64 = 207_004;
pub(crate) const FAILURE: i64 = 500_001;
pub(crate) const DRIVER_ERROR: i64 = 507_899;
/// Ours, for a call that was withheld from the driver.
pub(crate) const FORKED: i64 = -1;

/// An error that couloir found itself, in the driver's terms.
pub(crate) fn error(call: &'static str, code: i64, message: &str) -> DriverError {
    failure(call, code).with_message(message)
}

/// The error of a `call` that has returned `code`.
pub(crate) fn failure(call: &'static str, code: i64) -> DriverError {
    DriverError::new(call, code, name(code)).of_kind(match code {
        // 300000 is how a container's quota refuses.
        200_000 | 207_001 | 207_018 | 300_000 => Kind::OutOfMemory,
        200_001 | 200_006 | NOT_SUPPORTED => Kind::Unsupported,
        WAIT_TIMEOUT | 507_046 | 507_047 => Kind::TimedOut,
        STREAM_CAPTURED => Kind::Capturing,
        _ => Kind::Other,
    })
}

/// Whether queued work has failed on the device, as at an address that its page tables lack.
pub(crate) fn is_device_fault(error: &DriverError) -> bool {
    matches!(error.code, 507_011 | 507_013 | 507_015 | 507_035)
}

/// Whether a call was refused only because a graph is being captured.
pub(crate) fn is_about_capture(error: &DriverError) -> bool {
    matches!(error.code, STREAM_CAPTURED | 107_030)
}

pub(crate) fn missing(call: &'static str) -> DriverError {
    error(call, NOT_SUPPORTED, "this release of ACL lacks the call")
}

/// Makes an `unmap`, and repeats it while it is busy: a copy that has finished may hold on to a mapping until the runtime has
/// recycled its task. The driver then gives its code for any trouble.
pub(crate) fn unmap_when_idle(mut unmap: impl FnMut() -> Result<(), DriverError>) -> Result<(), DriverError> {
    let as_busy =
        |error: DriverError| if error.code == DRIVER_ERROR { error.of_kind(Kind::Busy) } else { error };
    retry_while(|error| error.kind == Kind::Busy, || unmap().map_err(as_busy))
}

pub(crate) fn timed_out(call: &'static str) -> DriverError {
    error(call, WAIT_TIMEOUT, "the work did not finish in time")
}

pub(crate) fn capturing(call: &'static str) -> DriverError {
    error(call, STREAM_CAPTURED, "waiting would spoil a capture")
}

/// The error of a wait, in the terms that a pool uses for its own.
pub(crate) fn wait_error(error: DriverError) -> Error {
    match error.kind {
        Kind::Capturing => Refusal::Capturing.into(),
        Kind::TimedOut => Refusal::TimedOut.into(),
        _ => error.into(),
    }
}

/// The error of a wait, as a pool takes it from its backend.
pub(crate) fn wait_fault(error: DriverError) -> Fault<DriverError> {
    if error.kind == Kind::Capturing { Fault::Unsupported } else { Fault::Failed(error) }
}

pub(crate) fn sharing_error(error: DriverError) -> Error {
    let refusal = Refusal::Unsupported("sharing memory between processes, on this device or release of ACL");
    if error.kind == Kind::Unsupported { refusal.into() } else { error.into() }
}

/// Tells the pool whether making room could help.
pub(crate) fn allocation_fault(error: DriverError) -> Fault<DriverError> {
    if error.kind == Kind::OutOfMemory { Fault::Exhausted } else { Fault::Failed(error) }
}

/// The vendor's name for `code`.
pub(crate) fn name(code: i64) -> &'static str {
    macro_rules! names {
        ($($prefix:literal { $($name:ident $value:literal)* })*) => {
            match code {
                $($($value => concat!($prefix, stringify!($name)),)*)*
                FORKED => "FORKED_CHILD",
                _ => "",
            }
        };
    }
    names! {
        "ACL_ERROR_" {
            INVALID_PARAM 100_000  UNINITIALIZE 100_001  REPEAT_INITIALIZE 100_002  INVALID_FILE 100_003
            REPEAT_FINALIZE 100_037  COMPILING_STUB_MODE 100_039
            BAD_ALLOC 200_000  API_NOT_SUPPORT 200_001  INVALID_DEVICE 200_002
            MEMORY_ADDRESS_UNALIGNED 200_003  RESOURCE_NOT_MATCH 200_004  INVALID_RESOURCE_HANDLE 200_005
            FEATURE_UNSUPPORTED 200_006  STORAGE_OVER_LIMIT 300_000
            INTERNAL_ERROR 500_000  FAILURE 500_001  GE_FAILURE 500_002  RT_FAILURE 500_003
            DRV_FAILURE 500_004  HOST_MEMORY_ALREADY_REGISTERED 507_910  HOST_MEMORY_NOT_REGISTERED 507_911
        }
        "ACL_ERROR_RT_" {
            PARAM_INVALID 107_000  INVALID_DEVICEID 107_001  CONTEXT_NULL 107_002  STREAM_CONTEXT 107_003
            ADDR_UNALIGNED 107_008  INVALID_MEMORY_TYPE 107_016  INVALID_HANDLE 107_017
            INVALID_MALLOC_TYPE 107_018  WAIT_TIMEOUT 107_019  DEVICE_TASK_ABORT 107_022
            STREAM_CAPTURED 107_027  EVENT_CAPTURED 107_028  CAPTURE_MODE_NOT_SUPPORT 107_030
            FEATURE_NOT_SUPPORT 207_000  MEMORY_ALLOCATION 207_001  MEMORY_FREE 207_002  NO_DEVICE 207_004
            RESOURCE_ALLOC_FAIL 207_005  NO_PERMISSION 207_006  NO_EVENT_RESOURCE 207_007
            NO_STREAM_RESOURCE 207_008  OVER_LIMIT 207_012  REPEATED_INIT 207_015  DEVICE_OOM 207_018
            INTERNAL_ERROR 507_000  STREAM_NOT_COMPLETE 507_004  EVENT_NOT_COMPLETE 507_006
            LOST_HEARTBEAT 507_010  SYS_DMA 507_013  AICORE_EXCEPTION 507_015  DEV_SETUP_ERROR 507_033
            VECTOR_CORE_EXCEPTION 507_035  STREAM_SYNC_TIMEOUT 507_046  EVENT_SYNC_TIMEOUT 507_047
            DEVICE_MEM_ERROR 507_053  HBM_MULTI_BIT_ECC_ERROR 507_054  DRV_INTERNAL_ERROR 507_899
        }
    }
}

/// Gives a call three tries, with no pause.
pub(crate) fn retry_thrice<T>(mut call: impl FnMut() -> Result<T, DriverError>) -> Result<T, DriverError> {
    call().or_else(|_| call()).or_else(|_| call())
}

/// Repeats a call for as long as its error `may_pass`: at most twelve tries, in about 50 ms.
pub(crate) fn retry_while<T>(
    may_pass: impl Fn(&DriverError) -> bool,
    mut call: impl FnMut() -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    for doublings in 0..11 {
        match call() {
            Err(error) if may_pass(&error) => std::thread::sleep(Duration::from_micros(25 << doublings)),
            result => return result,
        }
    }
    call()
}

/// Repeats, for a short while, a call that can be neither rolled back nor put off.
pub(crate) fn insist<T>(call: impl FnMut() -> Result<T, DriverError>) -> Result<T, DriverError> {
    let is_final = |error: &DriverError| {
        matches!(error.code, FORKED | STREAM_CAPTURED)
            || error.kind == Kind::Unsupported
            || error.kind == Kind::TimedOut
    };
    retry_while(|error| !is_final(error), call)
}

/// Like [`insist`], where a failure has nobody to go to.
pub(crate) fn insist_or_warn(call: impl FnMut() -> Result<(), DriverError>) {
    insist(call).err().filter(|error| error.code != FORKED).inspect(|error| say!(Warn, "{error}"));
}

/// A timeout as ACL takes it: never 0, and -1 for none.
pub(crate) fn milliseconds(timeout: Duration) -> i32 {
    timeout.as_millis().max(1).try_into().unwrap_or(-1)
}
