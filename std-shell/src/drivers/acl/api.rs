//! The C calls of ACL that couloir uses, each returning a typed error.
//!
//! Pointers that only ACL follows, device addresses among them, are declared as `usize`, which is passed
//! in the same way.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::addresses::AddressCount;
use super::code;
use super::timing::Timer;
use crate::DriverError;
use crate::library::Symbols;
use crate::os::fork::Process;

/// An opaque ACL object: a context, stream, event, physical allocation, descriptor or graph.
pub(crate) type Handle = usize;

/// The name of an exported plain allocation, as a C string.
pub(crate) type Key = [u8; 65];

/// `aclrtMemLocation`
#[repr(C)]
pub(crate) struct Location {
    id: u32,
    kind: u32,
}

const ON_DEVICE: u32 = 1;
/// Old releases read this as "huge pages", and new ones accept it.
pub(crate) const RESERVE_FLAGS: u64 = 1;

/// `aclrtPhysicalMemProp`
#[repr(C)]
pub(crate) struct PhysicalProperties {
    handle_type: u32,
    allocation_type: u32,
    attribute: u32,
    location: Location,
    reserved: u64,
}

impl PhysicalProperties {
    /// Huge pages of a device's main memory, or of the part of it that is `for_peers`.
    pub(crate) fn huge_pages(device: u32, for_peers: bool) -> Self {
        let location = Location { id: device, kind: ON_DEVICE };
        Self {
            handle_type: 0,
            allocation_type: 0,
            attribute: if for_peers { 16 } else { 4 },
            location,
            reserved: 0,
        }
    }
}

/// `aclrtMemAccessDesc`
#[repr(C)]
pub(crate) struct Access {
    flags: u32,
    location: Location,
    reserved: [u8; 12],
}

impl Access {
    pub(crate) fn read_write(device: u32) -> Self {
        Self { flags: 3, location: Location { id: device, kind: ON_DEVICE }, reserved: [0; 12] }
    }
}

const _: () = assert!(size_of::<PhysicalProperties>() == 32 && size_of::<Access>() == 24);

/// `aclrtMemcpyKind`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Direction {
    Upload = 1,
    Download = 2,
    OnDevice = 3,
}

pub(crate) type AllocFn = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;
pub(crate) type AdviseFn = unsafe extern "C" fn(*mut c_void, usize, *mut c_void) -> *mut c_void;
pub(crate) type FreeFn = unsafe extern "C" fn(*mut c_void, *mut c_void);
pub(crate) type AddressFn = extern "C" fn(*mut c_void) -> *mut c_void;

/// Declares calls that return an `aclError`. Those marked `unsafe` have the C call's contract; the others
/// take no pointer that could be wrong.
macro_rules! calls {
    ($($need:ident { $($([$unsafety:tt])? $method:ident = $symbol:ident($($arg:ident: $type:ty),*);)* })*) => {
        struct Functions {
            $($($method: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*)*
        }

        impl Functions {
            /// Also lists the symbols that are missing, each with whether it is required.
            fn bind(symbols: &Symbols) -> (Self, Vec<(&'static str, bool)>) {
                // SAFETY: each field's type is the vendor's signature of its symbol.
                let found = unsafe { Self { $($($method: symbols.get(stringify!($symbol)),)*)* } };
                let mut missing = Vec::new();
                $($(if found.$method.is_none() {
                    missing.push((stringify!($symbol), stringify!($need) == "required"));
                })*)*
                (found, missing)
            }
        }

        impl Api {
            $($(pub(crate) $($unsafety)? fn $method(&self, $($arg: $type),*) -> Result<(), DriverError> {
                // SAFETY: the arguments are references and plain values, or the caller vouches for them.
                self.call(stringify!($symbol), self.functions.$method.map(|f| move || unsafe { f($($arg),*) }))
            })*)*
        }
    };
}

calls! {
    required {
        init = aclInit(config: Option<&c_char>);
        device_count = aclrtGetDeviceCount(count: &mut u32);
        set_device = aclrtSetDevice(device: i32);
        get_device = aclrtGetDevice(device: &mut i32);
        get_context = aclrtGetCurrentContext(context: &mut Handle);
        [unsafe] set_context = aclrtSetCurrentContext(context: Handle);
        synchronize_device = aclrtSynchronizeDevice();
        memory_info = aclrtGetMemInfo(attribute: u32, free: &mut usize, total: &mut usize);

        malloc = aclrtMalloc(addr: &mut usize, size: usize, policy: u32);
        [unsafe] free = aclrtFree(addr: usize);
        malloc_host = aclrtMallocHost(addr: &mut usize, size: usize);
        [unsafe] free_host = aclrtFreeHost(addr: usize);
        [unsafe] copy = aclrtMemcpy(to: usize, room: usize, from: usize, len: usize, kind: Direction);
        [unsafe] copy_async =
            aclrtMemcpyAsync(to: usize, room: usize, from: usize, len: usize, kind: Direction, stream: Handle);
        [unsafe] fill_async = aclrtMemsetAsync(to: usize, room: usize, byte: i32, len: usize, stream: Handle);

        create_stream = aclrtCreateStream(stream: &mut Handle);
        [unsafe] destroy_stream = aclrtDestroyStream(stream: Handle);
        [unsafe] synchronize_stream = aclrtSynchronizeStream(stream: Handle);
        [unsafe] stream_wait = aclrtStreamWaitEvent(stream: Handle, event: Handle);
        create_event = aclrtCreateEvent(event: &mut Handle);
        [unsafe] destroy_event = aclrtDestroyEvent(event: Handle);
        [unsafe] record_event = aclrtRecordEvent(event: Handle, stream: Handle);
        [unsafe] query_event = aclrtQueryEventStatus(event: Handle, status: &mut u32);
    }
    optional {
        version = aclrtGetVersion(major: &mut i32, minor: &mut i32, patch: &mut i32);
        [unsafe] fill = aclrtMemset(to: usize, room: usize, byte: i32, len: usize);
        malloc_exact = aclrtMallocAlign32(addr: &mut usize, size: usize, policy: u32);
        [unsafe] register_host = aclrtHostRegister(addr: usize, size: u64, kind: u32, on_device: &mut usize);
        [unsafe] unregister_host = aclrtHostUnregister(addr: usize);
        can_access_peer = aclrtDeviceCanAccessPeer(answer: &mut i32, device: i32, peer: i32);
        enable_peer = aclrtDeviceEnablePeerAccess(peer: i32, flags: u32);
        logical_device = aclrtGetLogicDevIdByUserDevId(device: i32, logical: &mut i32);
        physical_device = aclrtGetPhyDevIdByLogicDevId(device: i32, physical: &mut i32);

        create_reusable_event = aclrtCreateEventExWithFlag(event: &mut Handle, flags: u32);
        [unsafe] wait_event = aclrtSynchronizeEventWithTimeout(event: Handle, milliseconds: i32);
        [unsafe] wait_stream = aclrtSynchronizeStreamWithTimeout(stream: Handle, milliseconds: i32);
        wait_device = aclrtSynchronizeDeviceWithTimeout(milliseconds: i32);

        granularity =
            aclrtMemGetAllocationGranularity(kind: &mut PhysicalProperties, option: u32, size: &mut usize);
        reserve = aclrtReserveMemAddress(addr: &mut usize, size: usize, align: usize, at: usize, flags: u64);
        [unsafe] release = aclrtReleaseMemAddress(addr: usize);
        malloc_physical =
            aclrtMallocPhysical(page: &mut Handle, size: usize, kind: &PhysicalProperties, flags: u64);
        [unsafe] free_physical = aclrtFreePhysical(page: Handle);
        [unsafe] map = aclrtMapMem(addr: usize, size: usize, offset: usize, page: Handle, flags: u64);
        [unsafe] unmap = aclrtUnmapMem(addr: usize);
        [unsafe] set_access = aclrtMemSetAccess(addr: usize, size: usize, access: &mut Access, count: usize);

        bare_process_id = aclrtDeviceGetBareTgid(id: &mut i32);
        [unsafe] export_page = aclrtMemExportToShareableHandle(page: Handle, kind: u32, flags: u64, name: &mut u64);
        [unsafe] allow_page = aclrtMemSetPidToShareableHandle(name: u64, ids: *mut i32, count: usize);
        import_page = aclrtMemImportFromShareableHandle(name: u64, device: i32, page: &mut Handle);
        [unsafe] export_segment =
            aclrtIpcMemGetExportKey(addr: usize, size: usize, key: &mut Key, room: usize, flags: u64);
        [unsafe] allow_segment = aclrtIpcMemSetImportPid(key: &Key, ids: *mut i32, count: usize);
        [unsafe] import_segment = aclrtIpcMemImportByKey(addr: &mut usize, key: &Key, flags: u64);
        [unsafe] close_key = aclrtIpcMemClose(key: &Key);

        [unsafe] destroy_descriptor = aclrtAllocatorDestroyDesc(descriptor: Handle);
        [unsafe] set_object = aclrtAllocatorSetObjToDesc(descriptor: Handle, object: *mut c_void);
        [unsafe] set_alloc = aclrtAllocatorSetAllocFuncToDesc(descriptor: Handle, callback: AllocFn);
        [unsafe] set_advise = aclrtAllocatorSetAllocAdviseFuncToDesc(descriptor: Handle, callback: AdviseFn);
        [unsafe] set_free = aclrtAllocatorSetFreeFuncToDesc(descriptor: Handle, callback: FreeFn);
        [unsafe] set_address = aclrtAllocatorSetGetAddrFromBlockFuncToDesc(descriptor: Handle, callback: AddressFn);
        [unsafe] register_allocator = aclrtAllocatorRegister(stream: Handle, descriptor: Handle);
        [unsafe] unregister_allocator = aclrtAllocatorUnregister(stream: Handle);

        [unsafe] begin_capture = aclmdlRICaptureBegin(stream: Handle, mode: u32);
        [unsafe] end_capture = aclmdlRICaptureEnd(stream: Handle, graph: &mut Handle);
        [unsafe] capture_status = aclmdlRICaptureGetInfo(stream: Handle, status: &mut u32, graph: &mut Handle);
        swap_capture_mode = aclmdlRICaptureThreadExchangeMode(mode: &mut u32);
        [unsafe] execute_graph = aclmdlRIExecuteAsync(graph: Handle, stream: Handle);
        [unsafe] destroy_graph = aclmdlRIDestroy(graph: Handle);
    }
}

type TextFn = unsafe extern "C" fn() -> *const c_char;

/// The functions of one loaded library.
pub(crate) struct Api {
    functions: Functions,
    recent_error: Option<TextFn>,
    chip_name: Option<TextFn>,
    create_descriptor: Option<unsafe extern "C" fn() -> Handle>,
    /// The optional symbols that this release lacks.
    pub(crate) missing: Vec<&'static str>,
    pub(crate) timer: Timer,
    pub(crate) addresses: AddressCount,
    loaded_by: Process,
}

impl Api {
    pub(crate) fn bind(symbols: &Symbols) -> Result<Self, String> {
        let (functions, missing) = Functions::bind(symbols);
        if let Some((name, _)) = missing.iter().find(|(_, required)| *required) {
            return Err(format!("it has no {name}"));
        }
        // SAFETY: each field's type is the vendor's signature of its symbol.
        Ok(unsafe {
            Self {
                functions,
                recent_error: symbols.get("aclGetRecentErrMsg"),
                chip_name: symbols.get("aclrtGetSocName"),
                create_descriptor: symbols.get("aclrtAllocatorCreateDesc"),
                missing: missing.into_iter().map(|(name, _)| name).collect(),
                timer: Timer::default(),
                addresses: AddressCount::default(),
                loaded_by: Process::current(),
            }
        })
    }

    /// The same for every path that leads to the same loaded library.
    pub(crate) fn identity(&self) -> usize {
        self.functions.set_device.map_or(0, |function| function as usize)
    }

    /// Whether this is a child of the process that loaded the library. The driver does not survive `fork`.
    pub(crate) fn is_forked(&self) -> bool {
        self.loaded_by.has_forked()
    }

    pub(crate) fn chip_name(&self) -> Option<Box<str>> {
        self.chip_name.filter(|_| !self.is_forked()).and_then(text)
    }

    pub(crate) fn create_descriptor(&self) -> Result<Handle, DriverError> {
        const BAD_ALLOC: c_int = 200_000;
        let mut descriptor = 0;
        let call = self.create_descriptor.map(|create| {
            let descriptor = &mut descriptor;
            move || {
                // SAFETY: the call takes no arguments.
                *descriptor = unsafe { create() };
                if *descriptor == 0 { BAD_ALLOC } else { 0 }
            }
        });
        self.call("aclrtAllocatorCreateDesc", call).map(|()| descriptor)
    }

    fn call(&self, call: &'static str, function: Option<impl FnOnce() -> c_int>) -> Result<(), DriverError> {
        if self.is_forked() {
            return Err(code::error(call, code::FORKED, "ACL cannot be used in a forked child"));
        }
        let Some(function) = function else {
            return Err(code::missing(call));
        };
        match self.timer.time(call, function).into() {
            0 => Ok(()),
            // Fetching the text also clears it, so an error that we expect never shows up in the host's.
            code => {
                Err(DriverError { message: self.recent_error.and_then(text), ..code::failure(call, code) })
            }
        }
    }
}

fn text(function: TextFn) -> Option<Box<str>> {
    // SAFETY: the call takes no arguments, and gives null or a string that lasts until this thread's next call.
    let text = unsafe { Some(function()).filter(|text| !text.is_null()).map(|text| CStr::from_ptr(text)) }?;
    let text = text.to_string_lossy();
    Some(text.trim()).filter(|text| !text.is_empty()).map(Into::into)
}
