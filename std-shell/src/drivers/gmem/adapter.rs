//! `libgmem.so`, and mappings that host and device share.

use std::ffi::{c_int, c_ulong, c_void};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use couloir_core::{Range, Refusal};

use crate::library::Search;
use crate::logging::say;
use crate::os::{fork::Process, memory};
use crate::{DriverError, Error};

/// The unit in which GMem backs and drops memory.
pub const PAGE_SIZE: u64 = 2 << 20;

/// `size` rounded up to whole pages, or `None` if that overflows.
#[must_use]
pub const fn round_up(size: u64) -> Option<u64> {
    size.checked_next_multiple_of(PAGE_SIZE)
}

/// `size` rounded down to whole pages.
#[must_use]
pub const fn round_down(size: u64) -> u64 {
    size - size % PAGE_SIZE
}

const SEARCH: Search = Search { driver: "GMem", variable: "COULOIR_GMEM_LIB" };
const DEVICE_FILE: &str = "/dev/gmem";
const MAP_PEER_SHARED: c_int = 0x800_0000;

/// `gmemFreeEager`. It returns a status, not the `size_t` that MindSpore declares.
type FreeEager = unsafe extern "C" fn(addr: c_ulong, size: usize, stream: *mut c_void) -> c_int;

/// For porting from MindSpore's `AscendGmemAdapter`: GMem's calls, or the reason that there are none.
#[derive(Clone, Debug)]
pub struct Adapter(Result<Library, Error>);

#[derive(Clone, Debug)]
struct Library {
    path: PathBuf,
    free_eager: FreeEager,
    loaded_by: Process,
}

impl Adapter {
    /// The process's adapter. It is enabled if, at the first call, `MS_ENABLE_GMEM` is `1` or `COULOIR_BACKEND`
    /// is `gmem`, and GMem works. Otherwise each of its calls says why it is not.
    pub fn global() -> &'static Self {
        static GLOBAL: OnceLock<Adapter> = OnceLock::new();
        GLOBAL.get_or_init(|| {
            let is = |name, value| std::env::var(name).is_ok_and(|set| set.eq_ignore_ascii_case(value));
            if is("MS_ENABLE_GMEM", "1") || is("COULOIR_BACKEND", "gmem") {
                Self::load(None).unwrap_or_else(|error| Self(Err(error)))
            } else {
                Self(Err(Refusal::Unsupported("GMem is off: set MS_ENABLE_GMEM=1").into()))
            }
        })
    }

    /// Loads the library at `path`, or else at `COULOIR_GMEM_LIB`, or else `libgmem.so`, and proves it with
    /// one eager free. The library's code is trusted, as if it were linked.
    ///
    /// # Errors
    /// [`Error::Load`] says what was tried.
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        Self::open(SEARCH.named(path))
    }

    pub(crate) fn open(named: Option<PathBuf>) -> Result<Self, Error> {
        // Without its device the real library still loads, then prints from each call and may crash at exit.
        if named.is_none() && !Path::new(DEVICE_FILE).exists() {
            return Err(SEARCH
                .absent(Path::new(DEVICE_FILE), "not found: the kernel has no GMem".into())
                .into());
        }
        let adapter = SEARCH.open(
            named,
            || vec!["libgmem.so".into()],
            |symbols, path| {
                // SAFETY: the type is the function's signature.
                let free_eager = unsafe { symbols.get("gmemFreeEager") }.ok_or("it has no gmemFreeEager")?;
                let adapter =
                    Self(Ok(Library { path: path.to_owned(), free_eager, loaded_by: Process::current() }));
                // Any kernel accepts the mapping's flag, so only the call shows that GMem is there.
                let probe = adapter.allocate(PAGE_SIZE).and_then(|mut page| page.eager_free(0, PAGE_SIZE));
                probe.map(|_| adapter).map_err(|error| format!("it loads, but {error}"))
            },
        )?;
        Ok(adapter)
    }

    /// Whether GMem was loaded and answered.
    #[must_use]
    pub fn is_eager_free_enabled(&self) -> bool {
        self.0.is_ok()
    }

    /// The path or name by which the library was opened.
    #[must_use]
    pub fn path(&self) -> Option<&Path> {
        self.0.as_ref().ok().map(|library| library.path.as_path())
    }

    /// Maps `size` bytes, rounded up to whole pages. They take no memory until they are touched.
    pub fn allocate(&self, size: u64) -> Result<Mapping, Error> {
        self.map(size, None)
    }

    /// As [`Adapter::allocate`], at `hint` if that is vacant and starts a page. Nothing is ever mapped over.
    pub fn map(&self, size: u64, hint: Option<u64>) -> Result<Mapping, Error> {
        self.library()?;
        if size == 0 {
            return Err(Refusal::ZeroSize.into());
        }
        let len = round_up(size).filter(|&len| len <= isize::MAX as u64).ok_or(Refusal::TooLarge(size))?;
        let mapping = |range| Mapping { adapter: self.clone(), range };
        let first = mapping(memory::map_anonymous(hint.unwrap_or(0), len, MAP_PEER_SHARED)?);
        if first.range.addr.is_multiple_of(PAGE_SIZE) {
            return Ok(first);
        }
        // GMem aligns its mappings. Should a kernel not, take more and trim.
        drop(first);
        Ok(mapping(memory::map_aligned(len, PAGE_SIZE, memory::READ_WRITE, MAP_PEER_SHARED)?))
    }

    /// Unmaps what [`Mapping::into_raw`] gave up, or whole pages of it.
    ///
    /// # Safety
    /// The pages that the range touches must be the caller's, and nothing may use them any more.
    pub unsafe fn unmap(&self, addr: u64, size: u64) -> Result<(), Error> {
        if size == 0 || !addr.is_multiple_of(PAGE_SIZE) {
            return Err(Refusal::BadRange(Range::new(addr, size)).into());
        }
        let len = round_up(size).ok_or(Refusal::TooLarge(size))?;
        // SAFETY: passed on from the caller.
        Ok(unsafe { memory::unmap(Range::new(addr, len)) }?)
    }

    /// Drops the memory behind the whole pages inside a range, and keeps their addresses. Returns the bytes
    /// dropped, which are 0 only if the range holds no whole page. It waits for no device work.
    ///
    /// # Safety
    /// The range must be mapped and the caller's, and nothing may be using its contents.
    pub unsafe fn eager_free(&self, addr: u64, size: u64) -> Result<u64, Error> {
        let library = self.library()?;
        let range = Range::new(addr, size);
        addr.checked_add(size).ok_or(Refusal::BadRange(range))?;
        let Some(pages) = range.shrink_to(PAGE_SIZE) else { return Ok(0) };
        // SAFETY: passed on from the caller. With no stream, the call acts at once.
        match unsafe { (library.free_eager)(pages.addr as c_ulong, pages.len as usize, std::ptr::null_mut()) }
        {
            0 => Ok(pages.len),
            code => {
                // -1 says nothing more; the other codes are negated `errno`s.
                let cause = (code < -1).then(|| io::Error::from_raw_os_error(code.saturating_neg()));
                let message = cause.map(|cause| cause.to_string().into());
                Err(DriverError { message, ..DriverError::new("gmemFreeEager", code.into(), "") }.into())
            }
        }
    }

    fn library(&self) -> Result<&Library, Error> {
        let library = self.0.as_ref().map_err(Clone::clone)?;
        if library.loaded_by.has_forked() { Err(Refusal::Forked.into()) } else { Ok(library) }
    }
}

/// Addresses that host and device share, backed on demand. Dropping it unmaps them, so wait for the device
/// work that uses them first.
#[derive(Debug)]
pub struct Mapping {
    adapter: Adapter,
    range: Range,
}

impl Mapping {
    /// The first byte, for host and device alike.
    #[must_use]
    pub fn as_ptr(&self) -> *mut u8 {
        memory::pointer(self.range.addr).cast()
    }

    /// The addresses, a whole number of pages.
    #[must_use]
    pub fn range(&self) -> Range {
        self.range
    }

    /// [`Adapter::eager_free`] for `size` bytes from `offset`, which must lie inside the mapping.
    pub fn eager_free(&mut self, offset: u64, size: u64) -> Result<u64, Error> {
        crate::error::check_bounds(offset, size, self.range.len)?;
        // SAFETY: the part is ours, and the borrow is exclusive.
        unsafe { self.adapter.eager_free(self.range.addr + offset, size) }
    }

    /// Keeps the addresses mapped, until [`Adapter::unmap`].
    #[must_use]
    pub fn into_raw(mut self) -> Range {
        std::mem::take(&mut self.range)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        if let Err(error) = unsafe { memory::unmap(self.range()) } {
            say!(Warn, "a GMem mapping was not released: {error}");
        }
    }
}
