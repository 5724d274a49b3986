//! The settings of a pool, and budgets.

use core::ffi::c_char;
use core::mem::MaybeUninit;
use core::time::Duration;

use couloir::{BackendKind, Budget, Config, HostMemory, HugePages, Mode};

use crate::argument::{Versioned, path, read_versioned, unless_zero};
use crate::call::{Failed, Outcome, call, call_with_out};
use crate::handle::{Handle, handle};
use crate::status::{COULOIR_BAD_CONFIG, couloir_status};

/// A source of memory that couloir can open by name.
pub type couloir_backend_kind = u32;

/// `COULOIR_BACKEND` if it is set; otherwise ACL if a device answers, and the host if ACL is not installed.
pub const COULOIR_BACKEND_DEFAULT: couloir_backend_kind = 0;
/// An Ascend device, through ACL.
pub const COULOIR_BACKEND_ACL: couloir_backend_kind = 1;
/// Memory that host and device share, through GMem.
pub const COULOIR_BACKEND_GMEM: couloir_backend_kind = 2;
/// This process's own memory.
pub const COULOIR_BACKEND_HOST: couloir_backend_kind = 3;

/// What a pool gives up in order to hold less.
pub type couloir_mode = u32;

/// `COULOIR_MODE` if it is set; otherwise tight on the host and steady on a device.
pub const COULOIR_MODE_DEFAULT: couloir_mode = 0;
/// Reuses the idle pages whose work has finished before it grows, and keeps its pages small. Holds the least.
pub const COULOIR_MODE_TIGHT: couloir_mode = 1;
/// Stitches if it can, and otherwise grows. It moves pages only when memory is short. A repeating workload
/// makes no driver call.
pub const COULOIR_MODE_STEADY: couloir_mode = 2;

/// When the host's memory is in transparent huge pages. One touch makes all 2 MiB of such a page resident.
pub type couloir_huge_pages = u32;

/// `COULOIR_HUGE_PAGES` if it is set; otherwise auto.
pub const COULOIR_HUGE_PAGES_DEFAULT: couloir_huge_pages = 0;
/// Once the pages before have been used densely.
pub const COULOIR_HUGE_PAGES_AUTO: couloir_huge_pages = 1;
/// Wherever the kernel has them.
pub const COULOIR_HUGE_PAGES_ALWAYS: couloir_huge_pages = 2;
/// Not even where the kernel would use them by itself.
pub const COULOIR_HUGE_PAGES_NEVER: couloir_huge_pages = 3;

/// The memory that the pools of one device may hold between them. One that runs short takes the others' idle pages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_budget {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_budget, Budget, "budget", Budget);

/// The settings of a pool. A field that is zero takes the environment variable named beside it, if that is set,
/// and otherwise its default.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_config {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// `COULOIR_BACKEND`. A backend that is named never falls back.
    pub backend: couloir_backend_kind,
    /// `COULOIR_MODE`.
    pub mode: couloir_mode,
    /// The device's number. Default: the calling thread's current device, or 0.
    pub device: u32,
    /// Makes a `device` of 0 mean device 0, not the default.
    pub has_device: bool,
    /// Must be zero.
    pub reserved_3: u8,
    /// Do not read the environment.
    pub ignore_env: bool,
    /// `COULOIR_LIMIT`: the most bytes that the pool may hold. Default: no limit.
    pub limit: u64,
    /// Device memory to leave to others, even if a request is refused for it. It needs a backend that can tell how
    /// much is free.
    pub headroom: u64,
    /// A budget to share with other pools, in place of `limit` and `headroom`.
    pub budget: couloir_budget,
    /// The one size of all pages: a power of two no smaller than the backend's page. Larger pages take fewer driver
    /// calls and waste more. Default: the backend's, but a steady pool that stitches takes longer ones as it grows.
    pub page_size: u64,
    /// Eager free: a free that leaves more idle bytes than this gives the excess back, as far as it can without
    /// waiting. 1 keeps none. Default: keep everything.
    pub idle_budget: u64,
    /// Must be zero.
    pub reserved_4: u64,
    /// The longest that one call waits in all, for queued work and for other threads. A call that runs out of time loses
    /// nothing, and can be repeated. Default: no deadline.
    pub timeout_ms: u64,
    /// `COULOIR_ACL_LIB`: the path of the ACL library, in place of the search.
    pub acl_lib: *const c_char,
    /// `COULOIR_GMEM_LIB`: likewise for GMem.
    pub gmem_lib: *const c_char,
    /// `COULOIR_HCCL_LIB`: likewise for HCCL.
    pub hccl_lib: *const c_char,
    /// `COULOIR_TRACE`: a file to record to, as `couloir_pool_record` does.
    pub trace: *const c_char,
    /// Every block starts on, and takes, a multiple of this power of two. Default: the backend's alignment.
    pub alignment: u64,
    /// Do not add the bytes that kernels may touch past a block: for use under an allocator that pads its own.
    pub no_tail_padding: bool,
    /// Must be zero.
    pub reserved_5: u8,
    /// `COULOIR_STITCH=0`: never map a page at a second address. By default a pool whose backend can do that
    /// stitches blocks from idle pages, which needs no wait or unmap, as moving them does.
    pub no_stitch: bool,
    /// Gives each block of a pool that stitches few pages, of up to 1 GiB, so that suspending and resuming take few
    /// driver calls. Freed memory is then reused less well. It gives way to `page_size`.
    pub large_pages: bool,
    /// Makes a `soft_headroom` of 0 mean none, not the default.
    pub has_soft_headroom: bool,
    /// In a paged pool, a block of more than half a backend's page starts on such a page and takes whole ones, as
    /// engines that register memory for transfers demand.
    pub align_large_blocks: bool,
    /// For a framework with PyTorch's rule: any stream may use a block without saying so, provided that the block's own
    /// stream waits for that work before its next use, and a launch may follow the free. A freed block then goes to nothing
    /// but its own stream until the pool has waited for the whole device.
    pub undeclared_uses: bool,
    /// Must be zero.
    pub reserved: [u8; 1],
    /// `COULOIR_HEADROOM`: device memory that the pool leaves to others for as long as idle memory can serve instead.
    /// No request is refused for it, and it means nothing where the backend cannot tell what is free. Default: on an
    /// Ascend device or another shared one a sixteenth of it, up to 2 GiB; otherwise none.
    pub soft_headroom: u64,
    /// `COULOIR_HUGE_PAGES`. This and the next four are for the host backend.
    pub huge_pages: couloir_huge_pages,
    /// Takes memory only from this NUMA node. Default: from any.
    pub numa_node: u32,
    /// Makes a `numa_node` of 0 mean node 0, not the default.
    pub has_numa_node: bool,
    /// Takes the whole `limit` up front, from the huge pages that are set aside for hugetlbfs.
    pub hugetlb: bool,
    /// Takes the whole `limit` up front, faulted in and locked.
    pub locked: bool,
    /// Must be zero.
    pub reserved_2: [u8; 5],
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_config {
    const FIRST_SIZE: usize = core::mem::offset_of!(Self, alignment);
}

/// The settings that C passes, or the defaults for NULL.
///
/// # Safety
///
/// `config` is null or as long as it says, and its strings are null or C strings.
pub(crate) unsafe fn read_config(config: *const couloir_config) -> Outcome<Config> {
    let mut ours = Config::default();
    if config.is_null() {
        return Ok(ours);
    }
    // SAFETY: the caller vouches for the struct.
    let theirs = unsafe { read_versioned(config) }?;
    ours.backend = match theirs.backend {
        COULOIR_BACKEND_DEFAULT => None,
        COULOIR_BACKEND_ACL => Some(BackendKind::Acl),
        COULOIR_BACKEND_GMEM => Some(BackendKind::Gmem),
        COULOIR_BACKEND_HOST => Some(BackendKind::Host),
        other => return Err(bad_config(format_args!("{other} is not a couloir_backend_kind"))),
    };
    ours.mode = match theirs.mode {
        COULOIR_MODE_DEFAULT => None,
        COULOIR_MODE_TIGHT => Some(Mode::Tight),
        COULOIR_MODE_STEADY => Some(Mode::Steady),
        other => return Err(bad_config(format_args!("{other} is not a couloir_mode"))),
    };
    ours.device = (theirs.has_device || theirs.device != 0).then_some(theirs.device);
    ours.use_env = !theirs.ignore_env;
    ours.limit = unless_zero(theirs.limit);
    ours.headroom = theirs.headroom;
    ours.budget = unless_zero(theirs.budget.id).map(|_| theirs.budget.visit(Budget::clone)).transpose()?;
    ours.page_size = unless_zero(theirs.page_size);
    ours.idle_budget = unless_zero(theirs.idle_budget);
    ours.alignment = unless_zero(theirs.alignment);
    (ours.tail_padding, ours.undeclared_uses) = (!theirs.no_tail_padding, theirs.undeclared_uses);
    (ours.stitch, ours.large_pages) = (theirs.no_stitch.then_some(false), theirs.large_pages);
    ours.align_large_blocks = theirs.align_large_blocks;
    ours.soft_headroom = unless_zero(theirs.soft_headroom).or(theirs.has_soft_headroom.then_some(0));
    ours.host_memory = host_memory(&theirs)?;
    ensure_unset(&theirs.reserved).and(ensure_unset(&theirs.reserved_2))?;
    ensure_unset(&[theirs.reserved_3, theirs.reserved_5])
        .and(ensure_unset(&theirs.reserved_4.to_ne_bytes()))?;
    ours.timeout = unless_zero(theirs.timeout_ms).map_or(ours.timeout, Duration::from_millis);
    // SAFETY: the caller vouches for the strings.
    unsafe {
        ours.acl_lib = path(theirs.acl_lib);
        ours.gmem_lib = path(theirs.gmem_lib);
        ours.hccl_lib = path(theirs.hccl_lib);
        ours.trace = path(theirs.trace);
    }
    Ok(ours)
}

fn host_memory(config: &couloir_config) -> Outcome<HostMemory> {
    let any = HostMemory::new();
    let memory = match config.huge_pages {
        COULOIR_HUGE_PAGES_DEFAULT => any,
        COULOIR_HUGE_PAGES_AUTO => any.huge_pages(HugePages::Auto),
        COULOIR_HUGE_PAGES_ALWAYS => any.huge_pages(HugePages::Always),
        COULOIR_HUGE_PAGES_NEVER => any.huge_pages(HugePages::Never),
        other => return Err(bad_config(format_args!("{other} is not a couloir_huge_pages"))),
    };
    let memory =
        if config.has_numa_node || config.numa_node != 0 { memory.on_node(config.numa_node) } else { memory };
    let memory = if config.hugetlb { memory.hugetlb() } else { memory };
    Ok(if config.locked { memory.locked() } else { memory })
}

pub(crate) fn ensure_unset(reserved: &[u8]) -> Outcome {
    if reserved.iter().any(|&byte| byte != 0) {
        return Err(bad_config(
            "a reserved field is set: this version has no such setting, see CHANGELOG.md",
        ));
    }
    Ok(())
}

pub(crate) fn bad_config(reason: impl core::fmt::Display) -> Failed {
    Failed::new(COULOIR_BAD_CONFIG, format_args!("bad configuration: {reason}"))
}

/// Makes a budget of `limit` bytes (0 for no limit), whose pools also stop growing when the device has only
/// `headroom` bytes free.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_budget_create(
    limit: u64,
    headroom: u64,
    budget: Option<&mut MaybeUninit<couloir_budget>>,
) -> couloir_status {
    call_with_out(budget, || couloir_budget::create(Budget::new(unless_zero(limit), headroom)))
}

/// What the budget's pools hold now.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_budget_held(
    budget: couloir_budget,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(bytes, || budget.visit(Budget::held))
}

/// Destroys the handle. Pools that share the budget go on sharing it.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_budget_destroy(budget: couloir_budget) -> couloir_status {
    call(|| budget.destroy())
}
