//! A small ACL client, which the tests use well and badly.

use couloir_sim::{Config, Sim};

pub(crate) const PAGE: u64 = 2 << 20;

/// Calls an exported function with arguments widened to 64 bits, and gives its code.
macro_rules! call {
    ($sim:expr, $name:ident($($arg:expr),*)) => {
        $crate::client::invoke(&$sim, stringify!($name), &[$($arg as u64),*]) as i32
    };
}

/// As `call!`, for a call that must succeed.
macro_rules! ok {
    ($sim:expr, $name:ident($($arg:expr),*)) => {
        assert_eq!($crate::client::call!($sim, $name($($arg),*)), 0, stringify!($name))
    };
}

/// As `ok!`, for a call whose first argument is an output, which it gives.
macro_rules! make {
    ($sim:expr, $name:ident($($arg:expr),*)) => {{
        let mut out = 0u64;
        $crate::client::ok!($sim, $name(&raw mut out $(, $arg)*));
        out
    }};
}
pub(crate) use {call, make, ok};

pub(crate) fn invoke(sim: &Sim, name: &str, args: &[u64]) -> u64 {
    let [a, b, c, d, e, f, g, h, i] = std::array::from_fn(|i| args.get(i).copied().unwrap_or(0));
    // SAFETY: on 64-bit Linux every integer and pointer argument takes one register or slot, and spare ones
    // are ignored. The tests pass host pointers only to their own live memory.
    unsafe {
        let function: unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, u64, u64, u64) -> u64 =
            sim.symbol(name).expect(name);
        function(a, b, c, d, e, f, g, h, i)
    }
}

/// A machine with device 0 current.
pub(crate) fn opened(config: Config) -> Sim {
    let sim = Sim::new(config);
    sim.set_device(0);
    sim
}

/// Processes on one new card, each with device 0 current.
pub(crate) fn on_one_card<const N: usize>(config: Config) -> [Sim; N] {
    let first = Sim::on_new_card(config);
    let all = std::array::from_fn(|index| if index == 0 { first.clone() } else { first.other_process() });
    all.iter().for_each(|sim| sim.set_device(0));
    all
}

/// `aclrtPhysicalMemProp` for huge pages of a device.
pub(crate) fn properties(device: u32) -> [u32; 8] {
    [0, 0, 4, device, 1, 0, 0, 0]
}

pub(crate) fn reserve(sim: &Sim, pages: u64) -> u64 {
    make!(sim, aclrtReserveMemAddress(pages * PAGE, 0, 0, 1))
}

/// Maps a new page of device 0, and gives its handle.
pub(crate) fn map_page(sim: &Sim, address: u64) -> u64 {
    let properties = properties(0);
    let handle = make!(sim, aclrtMallocPhysical(PAGE, properties.as_ptr(), 0));
    ok!(sim, aclrtMapMem(address, PAGE, 0, handle, 0));
    handle
}

pub(crate) fn record(sim: &Sim, stream: u64) -> u64 {
    let event = make!(sim, aclrtCreateEventExWithFlag(3));
    ok!(sim, aclrtRecordEvent(event, stream));
    event
}

pub(crate) fn has_passed(sim: &Sim, event: u64) -> bool {
    let mut status = 9u32;
    ok!(sim, aclrtQueryEventStatus(event, &raw mut status));
    status == 1
}

/// The size of a plain allocation that fills this many pages once `aclrtMalloc` has padded it.
pub(crate) fn pages(count: u64) -> u64 {
    count * PAGE - 32
}

pub(crate) fn free_bytes(sim: &Sim) -> u64 {
    let (mut free, mut total) = (0u64, 0u64);
    ok!(sim, aclrtGetMemInfo(1, &raw mut free, &raw mut total));
    free
}

pub(crate) fn bare_tgid(sim: &Sim) -> u32 {
    make!(sim, aclrtDeviceGetBareTgid()) as u32
}

/// Makes a call whose last argument is an output, and gives that or the error.
fn output(sim: &Sim, name: &str, args: &[u64]) -> Result<u64, i32> {
    let mut out = 0u64;
    match invoke(sim, name, &[args, &[&raw mut out as u64]].concat()) as i32 {
        0 => Ok(out),
        code => Err(code),
    }
}

pub(crate) fn export(sim: &Sim, handle: u64, flags: u64) -> Result<u64, i32> {
    output(sim, "aclrtMemExportToShareableHandle", &[handle, 0, flags])
}

pub(crate) fn import(sim: &Sim, shared: u64, device: u64) -> Result<u64, i32> {
    output(sim, "aclrtMemImportFromShareableHandle", &[shared, device])
}

/// Imports a page for device 0 and maps it. Gives the handle and the address.
pub(crate) fn map_import(sim: &Sim, shared: u64) -> (u64, u64) {
    let (handle, address) = (import(sim, shared, 0).unwrap(), reserve(sim, 1));
    ok!(sim, aclrtMapMem(address, PAGE, 0, handle, 0));
    (handle, address)
}

/// Gives back a mapped page with its reservation.
pub(crate) fn drop_page(sim: &Sim, handle: u64, address: u64) {
    ok!(sim, aclrtUnmapMem(address));
    ok!(sim, aclrtFreePhysical(handle));
    ok!(sim, aclrtReleaseMemAddress(address));
}

/// `aclrtIpcEventHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct EventHandle(pub(crate) [u64; 8]);

pub(crate) fn open_event(sim: &Sim, handle: EventHandle) -> Result<u64, i32> {
    let mut event = 0u64;
    // SAFETY: the type is the call's.
    let code = unsafe {
        let open: unsafe extern "C" fn(EventHandle, &mut u64) -> i32 =
            sim.symbol("aclrtIpcOpenEventHandle").unwrap();
        open(handle, &mut event)
    };
    if code == 0 { Ok(event) } else { Err(code) }
}
