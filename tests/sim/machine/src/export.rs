//! What each shared library is made of. A library finds its machine on its first call, as its `HOME` says,
//! unless the harness has attached it to one in the test's process.

use std::ffi::{CStr, CString, OsStr};
use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::OnceLock;

use crate::args::MAX_ARGS;
use crate::{Caller, Config, Machine};

type Entry = unsafe extern "C" fn(*const Machine, *const u8, usize, *const [u64; MAX_ARGS]) -> u64;

/// A machine, and the code in the same binary that calls it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attachment {
    machine: usize,
    entry: Entry,
}

impl Attachment {
    pub fn to(machine: &Machine) -> Self {
        unsafe extern "C" fn entry(
            machine: *const Machine,
            name: *const u8,
            len: usize,
            args: *const [u64; MAX_ARGS],
        ) -> u64 {
            // SAFETY: `forward` passes a `str` and an array, and an attached machine outlives its library.
            unsafe {
                let name = str::from_utf8_unchecked(std::slice::from_raw_parts(name, len));
                (*machine).call(Caller::Client, name, &*args)
            }
        }
        Self { machine: std::ptr::from_ref(machine) as usize, entry }
    }
}

/// Where a library that nobody has attached finds its machine.
#[derive(Clone, Copy)]
pub enum Home {
    /// It makes one, set up from the environment.
    Own,
    /// It shares that of the `libascendcl.so` in its folder, and makes one only if there is none.
    BesideAcl,
}

static ATTACHMENT: OnceLock<Attachment> = OnceLock::new();
static OWN_MACHINE: OnceLock<Machine> = OnceLock::new();

/// # Safety
/// The machine must outlive every call into this library.
pub unsafe fn attach(attachment: Attachment) {
    let _ = ATTACHMENT.set(attachment);
}

pub fn attachment(home: Home) -> Attachment {
    *ATTACHMENT.get_or_init(|| {
        let shared = match home {
            Home::Own => None,
            Home::BesideAcl => attachment_of_acl(),
        };
        shared.unwrap_or_else(|| Attachment::to(own_machine()))
    })
}

fn attachment_of_acl() -> Option<Attachment> {
    // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` gives a name that lasts while we are loaded.
    let own_path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr((&raw const ATTACHMENT).cast(), &mut info) != 0;
        found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    let path = Path::new(OsStr::from_bytes(own_path.to_bytes())).with_file_name("libascendcl.so");
    let path = CString::new(path.into_os_string().into_vec()).ok()?;
    // SAFETY: only a simulated library has this symbol, with this type. The library is never closed, so its
    // machine outlives ours.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        let symbol = (!library.is_null()).then(|| libc::dlsym(library, c"couloirSimAttachment".as_ptr()))?;
        Some(std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn() -> Attachment>>(symbol)?())
    }
}

/// # Safety
/// As for [`Machine::call`].
pub unsafe fn forward(home: Home, name: &str, args: &[u64]) -> u64 {
    let Attachment { machine, entry } = attachment(home);
    let args = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
    // SAFETY: our caller vouches for the arguments, and the caller of `attach` for the machine.
    unsafe { entry(machine as *const Machine, name.as_ptr(), name.len(), &args) }
}

fn own_machine() -> &'static Machine {
    let config = Config::from_environment().unwrap_or_else(|why| {
        eprintln!("simulator: {why}");
        std::process::exit(2)
    });
    // SAFETY: the C library runs a library's exit handlers before it unloads the library.
    unsafe { libc::atexit(report) };
    OWN_MACHINE.get_or_init(|| Machine::new(config))
}

/// Prints the violations, and appends `name value` lines to the file that `COULOIR_SIM_REPORT` names.
extern "C" fn report() {
    let Some(machine) = OWN_MACHINE.get().filter(|machine| !machine.is_forked_child()) else { return };
    machine.stop_serving();
    let violations = machine.violations();
    for violation in violations.iter().take(10) {
        let _ = writeln!(std::io::stderr(), "simulator: {:?}: {}", violation.rule, violation.detail);
    }
    let Some(path) = std::env::var_os("COULOIR_SIM_REPORT") else { return };
    let (leaks, calls) = (machine.leaks().len(), machine.calls());
    let mut text = format!("violations {}\nleaks {leaks}\ncalls {calls}\n", violations.len());
    for device in 0..machine.change(|state| state.device_count()) as u32 {
        let _ = writeln!(text, "peak_physical.{device} {}", machine.physical(device).peak);
    }
    for (name, usage) in
        [("reserved_addresses", machine.reserved_addresses()), ("mappings", machine.mappings())]
    {
        let _ = writeln!(text, "{name} {}\npeak_{name} {}", usage.now, usage.peak);
    }
    for (name, count) in machine.counts() {
        let _ = writeln!(text, "{name} {count}");
    }
    let file = std::fs::File::options().create(true).append(true).open(&path);
    if let Err(error) = file.and_then(|mut file| file.write_all(text.as_bytes())) {
        let _ = writeln!(std::io::stderr(), "simulator: cannot write {}: {error}", path.display());
    }
}

/// Exports C functions that forward to the machine, and the calls that every library has. A function
/// returns an `int` unless it shows another type.
#[macro_export]
macro_rules! export {
    (@returns) => { i32 };
    (@returns $type:ty) => { $type };
    (@functions $($name:ident($($arg:ident: $type:ty),*) $(-> $returns:ty)?;)*) => {$(
        /// # Safety
        /// The arguments must meet the call's C contract.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($arg: $type),*) -> $crate::export!(@returns $($returns)?) {
            // SAFETY: passed on from our caller.
            unsafe { $crate::export::forward(HOME, stringify!($name), &[$($arg as u64),*]) as _ }
        }
    )*};
    (home: $home:ident; $($functions:tt)*) => {
        const HOME: $crate::export::Home = $crate::export::Home::$home;

        /// Any C pointer or handle.
        type Ptr = *mut ::std::ffi::c_void;

        /// # Safety
        /// The machine must outlive every call into this library.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn couloirSimAttach(attachment: $crate::export::Attachment) {
            // SAFETY: passed on from our caller.
            unsafe { $crate::export::attach(attachment) }
        }

        /// Lets another simulated library share this one's machine.
        #[unsafe(no_mangle)]
        pub extern "C" fn couloirSimAttachment() -> $crate::export::Attachment {
            $crate::export::attachment(HOME)
        }

        $crate::export! { @functions
            couloirSimSet(name: Ptr, value: Ptr);
            couloirSimGet(name: Ptr, device: i32, value: Ptr);
            couloirSimFail(name: Ptr, skip: u64, times: u64, code: i32);
            $($functions)*
        }
    };
}
