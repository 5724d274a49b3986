//! UCX as a couloir transport.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use couloir::manager::{Error, Region, Result, Transport};
use couloir::{DriverError, Range, Refusal};

type Handle = *mut c_void;

#[repr(C)]
struct Link {
    context: Handle,
    worker: Handle,
}

unsafe extern "C" {
    fn link_open(link: &mut Link, address: &mut *mut u8, address_len: &mut usize) -> c_int;
    fn link_register(
        link: &Link,
        addr: u64,
        len: usize,
        memory: &mut Handle,
        key: &mut *mut u8,
        key_len: &mut usize,
    ) -> c_int;
    fn link_transfer(
        link: &Link,
        address: *const u8,
        key: *const u8,
        remote: u64,
        bytes: *mut u8,
        len: usize,
        write: c_int,
    ) -> c_int;
    fn ucp_rkey_buffer_release(key: *mut u8);
    fn ucp_worker_release_address(worker: Handle, address: *mut u8);
    fn ucp_mem_unmap(context: Handle, memory: Handle) -> i8;
    fn ucp_worker_progress(worker: Handle) -> u32;
}

fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Transport(DriverError::new(call, status.into(), ""))) }
}

/// One UCX worker, which lasts as long as the process.
pub struct Ucx {
    /// What a peer connects to.
    pub address: Vec<u8>,
    state: Mutex<State>,
}

struct State {
    link: Link,
    /// The handle and the remote key of each registered range.
    registered: HashMap<Range, (Handle, Vec<u8>)>,
}

// SAFETY: the worker is in UCX's serialized mode, so any one thread at a time may use it.
unsafe impl Send for State {}

impl Ucx {
    pub fn open() -> Result<Self> {
        let (mut link, mut packed, mut len) =
            (Link { context: null_mut(), worker: null_mut() }, null_mut(), 0);
        // SAFETY: on success `packed` has `len` bytes, which are copied before they are released.
        unsafe {
            check("ucp_init", link_open(&mut link, &mut packed, &mut len))?;
            let address = std::slice::from_raw_parts(packed, len).to_vec();
            ucp_worker_release_address(link.worker, packed);
            Ok(Self { address, state: Mutex::new(State { link, registered: HashMap::new() }) })
        }
    }

    /// What a peer needs to reach a range, if it is registered.
    pub fn key(&self, range: Range) -> Option<Vec<u8>> {
        self.state.lock().unwrap().registered.get(&range).map(|(_, key)| key.clone())
    }

    /// Serves peers. Over TCP nothing happens without it; a network card needs no such help.
    pub fn progress(&self) {
        // SAFETY: the worker is alive, and the lock is held.
        unsafe { ucp_worker_progress(self.state.lock().unwrap().link.worker) };
    }

    /// Reads or writes `bytes` at `remote`.
    ///
    /// # Safety
    ///
    /// `address` and `key` must be a peer's, and the key must cover those bytes.
    pub unsafe fn transfer(
        &self,
        address: &[u8],
        key: &[u8],
        remote: u64,
        bytes: &mut [u8],
        write: bool,
    ) -> Result<()> {
        let (state, len) = (self.state.lock().unwrap(), bytes.len());
        // SAFETY: passed on from the caller.
        let status = unsafe {
            link_transfer(
                &state.link,
                address.as_ptr(),
                key.as_ptr(),
                remote,
                bytes.as_mut_ptr(),
                len,
                write.into(),
            )
        };
        check(if write { "ucp_put_nbx" } else { "ucp_get_nbx" }, status)
    }

    unsafe fn register_one(&self, Region { range, device, .. }: Region) -> Result<()> {
        if device.is_some() {
            return Err(Refusal::Unsupported("UCX cannot reach Ascend memory").into());
        }
        let (mut state, mut memory, mut key, mut len) =
            (self.state.lock().unwrap(), null_mut(), null_mut(), 0);
        // SAFETY: the caller keeps the range mapped. On success `key` has `len` bytes until it is released.
        unsafe {
            let status =
                link_register(&state.link, range.addr, range.len as usize, &mut memory, &mut key, &mut len);
            check("ucp_mem_map", status)?;
            state.registered.insert(range, (memory, std::slice::from_raw_parts(key, len).to_vec()));
            ucp_rkey_buffer_release(key);
        }
        Ok(())
    }
}

impl Transport for Ucx {
    unsafe fn register(&self, regions: &[Region]) -> Result<()> {
        regions.iter().enumerate().try_for_each(|(done, &region)| {
            // SAFETY: passed on from the caller.
            unsafe { self.register_one(region) }.inspect_err(|_| _ = self.deregister(&regions[..done]))
        })
    }

    fn deregister(&self, regions: &[Region]) -> Result<()> {
        let State { link, registered } = &mut *self.state.lock().unwrap();
        regions.iter().filter_map(|region| registered.remove(&region.range)).try_for_each(|(memory, _)| {
            // SAFETY: the handle is this context's, and has just left the table.
            check("ucp_mem_unmap", unsafe { ucp_mem_unmap(link.context, memory) }.into())
        })
    }
}
