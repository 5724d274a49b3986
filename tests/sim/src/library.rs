//! Private copies of the shared libraries.
//!
//! The loader takes a copy for a library of its own. An attached copy only forwards to the test's machine,
//! so it uses no thread-local storage and no pthread key, and a process can load thousands.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use couloir_sim_machine::Machine;
use couloir_sim_machine::export::Attachment;
use libloading::os::unix::{Library, RTLD_LAZY};

const RTLD_NOLOAD: i32 = 4;

// An instrumented library calls the sanitizer's runtime, which is in the test's executable.
#[cfg(sanitized)]
#[link(kind = "link-arg", name = "-rdynamic", modifiers = "+verbatim")]
unsafe extern "C" {}

/// Where cargo put a library when it built this crate's dependencies. It has another name there: `cargo run` puts
/// that folder on the library path, where the real name would pass for the vendor's library.
fn built(file: &str) -> PathBuf {
    let file = &file.replacen("lib", "libsimulated_", 1);
    let beside_the_test = std::env::current_exe().ok().map(|test| test.with_file_name(file));
    let in_deps = Path::new(env!("OUT_DIR")).ancestors().map(|dir| dir.join("deps").join(file));
    let found = in_deps.chain(beside_the_test).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("cargo has not built {file}"))
}

/// Renames a symbol in the table of dynamic names, which comes first in the file, so that a look-up fails.
fn hide(image: &mut [u8], symbol: &str) {
    let entry = format!("\0{symbol}\0");
    let names = &image[..image.len().min(1 << 16)];
    if let Some(at) = names.windows(entry.len()).position(|window| window == entry.as_bytes()) {
        image[at + 1] = b'_';
    }
}

pub(crate) struct PrivateCopy {
    pub(crate) path: PathBuf,
    library: Option<Library>,
    machine: Arc<Machine>,
}

impl PrivateCopy {
    pub(crate) fn new(directory: &Path, file: &str, hidden: &[String], machine: Arc<Machine>) -> Self {
        let mut image = std::fs::read(built(file)).expect("the library can be read");
        hidden.iter().for_each(|symbol| hide(&mut image, symbol));
        let path = directory.join(file);
        std::fs::write(&path, image).expect("the library can be copied");
        // SAFETY: the library is ours and runs nothing as it loads. `drop` keeps the machine alive for as
        // long as the library stays loaded.
        let library = unsafe {
            let library = Library::new(&path).expect("the copy loads");
            let attach = library.get::<unsafe extern "C" fn(Attachment)>(b"couloirSimAttach");
            attach.expect("every library can be attached")(Attachment::to(&machine));
            library
        };
        Self { path, library: Some(library), machine }
    }

    /// # Safety
    /// `F` must be the type of a pointer to the function.
    pub(crate) unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: passed on from our caller.
        unsafe { self.library.as_ref()?.get::<F>(name.as_bytes()).ok().map(|symbol| *symbol) }
    }
}

impl Drop for PrivateCopy {
    fn drop(&mut self) {
        static STILL_ATTACHED: Mutex<Vec<Arc<Machine>>> = Mutex::new(Vec::new());
        // ThreadSanitizer would take the next copy loaded at this address for the same memory.
        if cfg!(sanitized) {
            std::mem::forget(self.library.take());
        }
        self.library = None;
        // SAFETY: this loads nothing; it asks whether the code under test still has the library open.
        if unsafe { Library::open(Some(&self.path), RTLD_LAZY | RTLD_NOLOAD) }.is_ok() {
            STILL_ATTACHED.lock().unwrap_or_else(PoisonError::into_inner).push(self.machine.clone());
        }
    }
}
