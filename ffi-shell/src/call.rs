//! The frame around every call: a `Result` becomes a status, and a panic stops here.

use core::fmt::Display;
use core::mem::MaybeUninit;

use crate::status::{COULOIR_BAD_HANDLE, COULOIR_INVALID_ARGUMENT, COULOIR_OK, couloir_status};

/// A failure whose message has already been recorded for the calling thread.
#[derive(Debug)]
pub(crate) struct Failed(pub(crate) couloir_status);

pub(crate) type Outcome<T = ()> = Result<T, Failed>;

impl Failed {
    #[cold]
    #[cfg_attr(not(feature = "std"), allow(unused_variables))]
    pub(crate) fn new(status: couloir_status, message: impl Display) -> Self {
        #[cfg(feature = "std")]
        crate::last_error::record(&message);
        Self(status)
    }

    #[cold]
    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(COULOIR_INVALID_ARGUMENT, message)
    }

    #[cold]
    pub(crate) fn null(argument: &str) -> Self {
        Self::invalid(format_args!("{argument} is NULL"))
    }

    #[cold]
    pub(crate) fn bad_handle(kind: &str, id: u64) -> Self {
        let fault = if id == 0 { "is null" } else { "was destroyed, or never made" };
        Self::new(COULOIR_BAD_HANDLE, format_args!("the {kind} handle {id:#x} {fault}"))
    }
}

/// Runs the body of a call.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Outcome) -> couloir_status {
    #[cfg(not(target_os = "none"))]
    let body = || std::panic::catch_unwind(core::panic::AssertUnwindSafe(body)).unwrap_or_else(panicked);
    body().map_or_else(|failed| failed.0, |()| COULOIR_OK)
}

/// Runs the body of a call that has one result, which is zero after a failure.
#[inline(always)]
pub(crate) fn call_with_out<T: Default>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> couloir_status {
    call(|| {
        let out = out.ok_or_else(|| Failed::null("the pointer for the result"))?.write(T::default());
        *out = body()?;
        Ok(())
    })
}

/// Like [`call_with_out`], for a result that the caller need not ask for.
#[cfg(feature = "std")]
#[inline(always)]
pub(crate) fn call_with_optional_out<T: Default>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> couloir_status {
    call_with_out(Some(out.unwrap_or(&mut MaybeUninit::uninit())), body)
}

#[cold]
#[cfg(not(target_os = "none"))]
fn panicked(payload: std::boxed::Box<dyn core::any::Any + Send>) -> Outcome {
    let formatted = payload.downcast_ref::<std::string::String>().map(|text| text.as_str());
    let text = formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Err(Failed::new(crate::status::COULOIR_INTERNAL_ERROR, format_args!("a bug in couloir: {text}")))
}

#[cfg(all(test, feature = "std"))]
mod tests {
    use core::ffi::CStr;

    use super::*;
    use crate::config::{couloir_budget, couloir_budget_destroy};
    use crate::handle::Handle;
    use crate::last_error::couloir_last_error;
    use crate::status::COULOIR_INTERNAL_ERROR;

    #[test]
    fn a_panic_becomes_a_status_and_lets_go_of_its_handle() {
        let budget = couloir_budget::create(couloir::Budget::new(None)).unwrap();
        let status = call(|| budget.with(|budget| panic!("{}", "é".repeat(5000 + budget.held() as usize))));
        // SAFETY: the message is a C string that lasts until this thread's next failure.
        let message = unsafe { CStr::from_ptr(couloir_last_error()) }.to_str().unwrap();
        assert_eq!(status, COULOIR_INTERNAL_ERROR);
        assert!(message.starts_with("a bug in couloir: éé") && message.len() < 2048);
        assert_eq!(couloir_budget_destroy(budget), COULOIR_OK);
    }
}
