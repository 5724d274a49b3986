//! Hearing of a segmentation fault before whoever handled it so far.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

static HANDLERS: OnceLock<(fn(usize), libc::sigaction)> = OnceLock::new();

/// From now on `listener` gets the address of each fault, inside the signal's handler. The fault then takes its course as it
/// would have. Only the first call counts.
pub(crate) fn listen_for_faults(listener: fn(usize)) {
    let mut is_first = false;
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        HANDLERS.get_or_init(|| {
            let mut previous = std::mem::zeroed();
            is_first = libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut previous) == 0;
            (listener, previous)
        });
        if is_first {
            let mut ours: libc::sigaction = std::mem::zeroed();
            ours.sa_sigaction = handle as Handler as usize;
            // The earlier handler may be there for stack overflows.
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
            libc::sigaction(libc::SIGSEGV, &ours, std::ptr::null_mut());
        }
    }
}

/// Whether the listener is sure to hear of a fault. A later handler may not pass it on.
pub(crate) fn is_listening() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and the call only reads the current one.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut current);
        current.sa_sigaction == handle as Handler as usize
    }
}

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some((listener, previous)) = HANDLERS.get() else { return };
    // SAFETY: the kernel passes a valid `info`, and `previous` has a handler of the kind that its flags say.
    unsafe {
        let is_fault = (*info).si_code > 0;
        // A later handler, such as Python's, may have passed the fault on by raising the signal again.
        let addr = if is_fault { Some((*info).si_addr().addr()) } else { last_fault(&*context.cast()) };
        addr.into_iter().for_each(listener);
        match previous.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                // A fault happens again as this returns, where a core dump should show it.
                (!is_fault).then(|| libc::raise(signal));
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => std::mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// The address of the thread's last fault, where the kernel tells it.
#[allow(unused_variables)]
fn last_fault(context: &libc::ucontext_t) -> Option<usize> {
    cfg_if::cfg_if! {
        if #[cfg(target_arch = "x86_64")] {
            Some(context.uc_mcontext.gregs[libc::REG_CR2 as usize] as usize)
        } else if #[cfg(target_arch = "aarch64")] {
            Some(context.uc_mcontext.fault_address as usize)
        } else {
            None
        }
    }
}
