//! HCCL as a transport. It has no call to deregister memory.

use std::collections::BTreeMap;
use std::path::PathBuf;

use once_cell::race::OnceBox;

use super::{Region, Transport};
use crate::DriverError;
use crate::library::{Search, toolkit_candidates};
use crate::manager::{Error, Result};
use crate::os::lock::ForkLock;

const SEARCH: Search = Search { driver: "HCCL", variable: "COULOIR_HCCL_LIB" };
const CALL: &str = "HcomRegRemoteAccessMem";
/// `HCCL_MAX_MEM_REGISTER_NUM`, which counts the ranges of all calls together.
const MOST_RANGES: usize = 32;

/// The ranges that each loaded library has been given, by the address of its function.
static REGISTERED: OnceBox<ForkLock<BTreeMap<usize, usize>>> = OnceBox::new();

#[repr(C)]
struct MemRegisterAddr {
    addr: u64,
    length: u64,
}

pub(super) struct Hccl(unsafe extern "C" fn(*const MemRegisterAddr, u32) -> i32);

/// Loads the HCCL library that RDMA registration would use, and gives the path or name that opened it.
pub fn find_hccl(config: &crate::Config) -> crate::Result<PathBuf> {
    Hccl::locate(config.resolved()?.hccl_lib).map(|(_, path)| path)
}

impl Hccl {
    pub(super) fn locate(named: Option<PathBuf>) -> crate::Result<(Self, PathBuf)> {
        Ok(SEARCH.open(
            named,
            || toolkit_candidates(&["libhccl.so"]),
            |symbols, path| {
                // SAFETY: that is the function's type.
                let call = unsafe { symbols.get(CALL) }.ok_or_else(|| format!("it has no {CALL}"))?;
                Ok((Self(call), path.to_owned()))
            },
        )?)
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
        let name = match code {
            0 => return Ok(()),
            1 => "HCCL_E_PARA",
            2 => "HCCL_E_PTR",
            3 => "HCCL_E_MEMORY",
            4 => "HCCL_E_INTERNAL",
            5 => "HCCL_E_NOT_SUPPORT",
            _ => "",
        };
        self.count(|count| *count -= regions.len());
        Err(Error::Transport(DriverError::new(CALL, code.into(), name)))
    }
}
