//! The library's constructor, which runs before all others, the C library's included.

use std::ffi::{c_char, c_int};

use couloir::internal::AddressHeap;

type Strings = *mut *mut c_char;

unsafe extern "C" {
    static mut environ: Strings;
    fn _IO_list_lock();
    fn _IO_list_unlock();
    fn _IO_list_resetlock();
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn(c_int, Strings, Strings) = start;

extern "C" fn start(_count: c_int, _arguments: Strings, environment: Strings) {
    // SAFETY: the C library's constructor is about to store the same, and there is no other thread before it.
    unsafe {
        if environ.is_null() {
            environ = environment;
        }
    }
    // This registers the fork handlers. A heap that started inside another's handler would find the registry locked. If it has no
    // memory, the first allocation says why.
    let _ = AddressHeap::heap().start();
    // `fork` locks the list of streams after all handlers, and stdio allocates under its locks. So that one comes first.
    // SAFETY: the lock is recursive, and these are the calls that `fork` itself makes.
    unsafe { libc::pthread_atfork(Some(_IO_list_lock), Some(_IO_list_unlock), Some(_IO_list_resetlock)) };
    if std::env::var_os("COULOIR_DECAY_THREAD").is_some_and(|value| value == "1")
        && let Err(error) = AddressHeap::heap().decay_in_background()
    {
        couloir::internal::complain(format_args!("COULOIR_DECAY_THREAD is ignored: {error}"));
    }
}
