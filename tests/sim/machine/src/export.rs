//! What each shared library is made of. A library has a machine of its own, set up from the environment,
//! unless the harness attaches it to one in the test's process.

use std::fmt::Write as _;
use std::io::Write as _;
use std::sync::OnceLock;

use crate::{Caller, Config, Machine};

type Entry = unsafe extern "C" fn(*const Machine, *const u8, usize, *const [u64; 7]) -> u64;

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
            args: *const [u64; 7],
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

static ATTACHMENT: OnceLock<Attachment> = OnceLock::new();
static OWN_MACHINE: OnceLock<Machine> = OnceLock::new();

/// # Safety
/// The machine must outlive every call into this library.
pub unsafe fn attach(attachment: Attachment) {
    let _ = ATTACHMENT.set(attachment);
}

/// # Safety
/// As for [`Machine::call`].
pub unsafe fn forward(name: &str, args: &[u64]) -> u64 {
    let Attachment { machine, entry } = *ATTACHMENT.get_or_init(|| Attachment::to(own_machine()));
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
            unsafe { $crate::export::forward(stringify!($name), &[$($arg as u64),*]) as _ }
        }
    )*};
    ($($functions:tt)*) => {
        /// Any C pointer or handle.
        type Ptr = *mut ::std::ffi::c_void;

        /// # Safety
        /// The machine must outlive every call into this library.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn couloirSimAttach(attachment: $crate::export::Attachment) {
            // SAFETY: passed on from our caller.
            unsafe { $crate::export::attach(attachment) }
        }

        $crate::export! { @functions
            couloirSimSet(name: Ptr, value: Ptr);
            couloirSimGet(name: Ptr, device: i32, value: Ptr);
            couloirSimFail(name: Ptr, skip: u64, times: u64, code: i32);
            $($functions)*
        }
    };
}
