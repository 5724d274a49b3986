//! The settings of a pool, and budgets.

use core::ffi::c_char;
use core::mem::MaybeUninit;
use core::time::Duration;

use couloir::{BackendKind, Budget, Check, Config, HostMemory, HugePages, Mode};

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

/// How hard a pool looks for memory bugs in the code that uses its blocks.
pub type couloir_check = u64;

/// `COULOIR_CHECK` if it is set; otherwise off.
pub const COULOIR_CHECK_DEFAULT: couloir_check = 0;
/// Not at all.
pub const COULOIR_CHECK_OFF: couloir_check = 1;
/// A few blocks at a time lie against an unmapped page, and their addresses stay unmapped after the free.
pub const COULOIR_CHECK_SAMPLE: couloir_check = 2;
/// Every block is poisoned, lies between red zones, and rests in a quarantine after its free. It is `COULOIR_CHECK=1`.
pub const COULOIR_CHECK_BLOCKS: couloir_check = 3;
/// Under PyTorch, the host also waits for each operator and reads its tensors' red zones. It is `COULOIR_CHECK=2`.
pub const COULOIR_CHECK_OPERATORS: couloir_check = 4;

/// The memory that some pools of one device may hold between them. One that runs short takes the others' idle pages.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct couloir_budget {
    /// Opaque; 0 is the null handle.
    pub id: u64,
}

handle!(couloir_budget, Budget, "budget", Budget);

/// In place of a device's number: the block's own device if couloir knows the block, and otherwise the calling
/// thread's.
pub const COULOIR_ANY_DEVICE: i32 = -1;

/// In place of a number of bytes that may be 0: the default.
pub const COULOIR_UNSET: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// Tells this header's `couloir_config` from an older one's, and from one that was only zeroed.
pub const COULOIR_CONFIG_EDITION: u32 = 0x636F_0002;

/// The settings of a pool. Start from `COULOIR_INIT(couloir_config)`. A field that is left as that sets it takes its
/// environment variable, if that is set: `COULOIR_` and the name in capitals, such as `COULOIR_PAGE_SIZE`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct couloir_config {
    /// See `COULOIR_INIT`.
    pub struct_size: usize,
    /// Likewise.
    pub edition: u32,
    /// A backend that is named never falls back.
    pub backend: couloir_backend_kind,
    /// What the pool gives up in order to hold less.
    pub mode: couloir_mode,
    /// The device's number. Default: `COULOIR_ANY_DEVICE`.
    pub device: i32,
    /// The most bytes that the pool may hold. `COULOIR_LIMIT` bounds all the pools of a device together, beside this.
    /// Default: 0, for no limit.
    pub limit: u64,
    /// Device memory that the pool leaves to others for as long as idle memory can serve instead. No request is refused
    /// for it, and it means nothing where the backend cannot tell what is free. Default: `COULOIR_UNSET`, which on an
    /// Ascend device or another shared one is a sixteenth of it, up to 2 GiB, and otherwise none.
    pub headroom: u64,
    /// A budget to share with other pools, in place of `limit`. It has no variable.
    pub budget: couloir_budget,
    /// The one size of all pages: a power of two no smaller than the backend's page. Larger pages take fewer driver
    /// calls and waste more. Default: 0, for the backend's, but a steady pool that stitches takes longer ones as it grows.
    pub page_size: u64,
    /// Every block starts on, and takes, a multiple of this power of two. Default: 0, for the backend's alignment.
    pub alignment: u64,
    /// Eager free: a free that leaves more idle bytes than this gives the excess back, as far as it can without
    /// waiting. Default: `COULOIR_UNSET`, which keeps everything.
    pub idle_budget: u64,
    /// The most seconds that one call waits in all, for queued work and for other threads. A call that runs out of time
    /// loses nothing, and can be repeated. Default: -1, for no deadline.
    pub timeout: f64,
    /// The path of the ACL library, in place of the search.
    pub acl_lib: *const c_char,
    /// Likewise for GMem.
    pub gmem_lib: *const c_char,
    /// Likewise for HCCL.
    pub hccl_lib: *const c_char,
    /// A file to record to, as `couloir_pool_record` does.
    pub trace: *const c_char,
    /// This and the next three are for the host backend.
    pub huge_pages: couloir_huge_pages,
    /// Takes memory only from this NUMA node. Default: -1, for any.
    pub numa_node: i32,
    /// Takes the whole `limit` up front, from the huge pages that are set aside for hugetlbfs.
    pub hugetlb: bool,
    /// Takes the whole `limit` up front, faulted in and locked.
    pub locked: bool,
    /// Whether idle pages are mapped at a second address to make a block, where the backend can. That needs no wait or
    /// unmap, as moving them does. Default: true.
    pub stitch: bool,
    /// Gives each block of a pool that stitches few pages, of up to 1 GiB, so that suspending and resuming take few
    /// driver calls. Freed memory is then reused less well. It gives way to `page_size`.
    pub large_pages: bool,
    /// Whether a block gets the bytes that kernels may touch past its end. Turn it off only under an allocator that pads
    /// its own blocks. Default: true.
    pub tail_padding: bool,
    /// For a framework with PyTorch's rule: any stream may use a block without saying so, provided that the block's own
    /// stream waits for that work before its next use, and a launch may follow the free. A freed block then goes to nothing
    /// but its own stream until the pool has waited for the whole device.
    pub undeclared_uses: bool,
    /// Whether the environment is read at all. Default: true.
    pub use_env: bool,
    /// Takes an Ascend device's pages from its memory for peers. A 310P needs that for another device to reach them.
    pub p2p_pages: bool,
    /// A bug that is found is written to standard error, and ends the process: see `couloir_catch_memory_bugs`.
    pub check: couloir_check,
}

// SAFETY: it is plain data that starts with its size.
unsafe impl Versioned for couloir_config {}

/// What `COULOIR_INIT` gives.
impl Default for couloir_config {
    fn default() -> Self {
        Self {
            struct_size: size_of::<Self>(),
            edition: COULOIR_CONFIG_EDITION,
            device: COULOIR_ANY_DEVICE,
            headroom: COULOIR_UNSET,
            idle_budget: COULOIR_UNSET,
            timeout: -1.0,
            numa_node: -1,
            stitch: true,
            tail_padding: true,
            use_env: true,
            // SAFETY: zeros are a valid value of every field.
            ..unsafe { core::mem::zeroed() }
        }
    }
}

#[inline]
pub(crate) fn named_device(device: i32) -> Outcome<Option<u32>> {
    match device {
        COULOIR_ANY_DEVICE => Ok(None),
        0.. => Ok(Some(device.unsigned_abs())),
        _ => Err(Failed::invalid(format_args!("{device} is not a device's number"))),
    }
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
    // SAFETY: the struct of every header has been this long.
    if unsafe { (&raw const (*config).edition).read() } != COULOIR_CONFIG_EDITION {
        return Err(bad_config(
            "this couloir_config is from another version's couloir.h, or did not start from COULOIR_INIT: see CHANGELOG.md",
        ));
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
    ours.check = match theirs.check {
        COULOIR_CHECK_DEFAULT => None,
        COULOIR_CHECK_OFF => Some(Check::Off),
        COULOIR_CHECK_SAMPLE => Some(Check::Sample),
        COULOIR_CHECK_BLOCKS => Some(Check::Blocks),
        COULOIR_CHECK_OPERATORS => Some(Check::Operators),
        other => return Err(bad_config(format_args!("{other} is not a couloir_check"))),
    };
    let unless_unset = |bytes| (bytes != COULOIR_UNSET).then_some(bytes);
    (ours.device, ours.use_env) = (named_device(theirs.device)?, theirs.use_env);
    (ours.limit, ours.headroom) = (unless_zero(theirs.limit), unless_unset(theirs.headroom));
    ours.budget = unless_zero(theirs.budget.id).map(|_| theirs.budget.visit(Budget::clone)).transpose()?;
    (ours.page_size, ours.alignment) = (unless_zero(theirs.page_size), unless_zero(theirs.alignment));
    ours.idle_budget = unless_unset(theirs.idle_budget);
    ours.timeout = Duration::try_from_secs_f64(theirs.timeout).unwrap_or(ours.timeout);
    (ours.tail_padding, ours.undeclared_uses) = (theirs.tail_padding, theirs.undeclared_uses);
    (ours.large_pages, ours.p2p_pages) = (theirs.large_pages, theirs.p2p_pages);
    (ours.stitch, ours.host_memory) = ((!theirs.stitch).then_some(false), host_memory(&theirs)?);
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
    let memory = u32::try_from(config.numa_node).map_or(memory, |node| memory.on_node(node));
    let memory = if config.hugetlb { memory.hugetlb() } else { memory };
    Ok(if config.locked { memory.locked() } else { memory })
}

pub(crate) fn bad_config(reason: impl core::fmt::Display) -> Failed {
    Failed::new(COULOIR_BAD_CONFIG, format_args!("bad configuration: {reason}"))
}

/// Makes a budget of `limit` bytes (0 for no limit).
#[unsafe(no_mangle)]
pub extern "C" fn couloir_budget_with_limit(
    limit: u64,
    budget: Option<&mut MaybeUninit<couloir_budget>>,
) -> couloir_status {
    call_with_out(budget, || couloir_budget::create(Budget::new(unless_zero(limit))))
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
