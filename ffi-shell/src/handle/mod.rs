//! Checked handles. A handle is a number that is looked up, never a pointer that is followed, so any value is
//! safe to pass, even while another thread destroys it.
//!
//! A call puts its handle in a [`hazard`] and then looks it up. Destroying takes the handle out of the
//! [`table`], and then waits until no hazard names it. Neither takes a lock, so `fork` finds none held.

mod hazard;
mod protocol;
mod table;

use core::sync::atomic::AtomicU64;
use std::boxed::Box;

use hazard::HazardGuard;

use crate::call::{Failed, Outcome};
use crate::status::{COULOIR_BUSY, COULOIR_TABLES_FULL};

/// Keeps a handle of one type from being taken for another.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Pool = 1,
    Budget,
    Pin,
    PrivateSet,
    Arena,
    Keyed,
    AclStream,
    Manager,
    Device,
    Export,
    Import,
}

/// A C handle to an `Object`.
///
/// # Safety
///
/// No two implementations have the same `KIND`.
pub(crate) unsafe trait Handle: Copy {
    type Object: Send + Sync + 'static;
    const KIND: Kind;
    const NAME: &'static str;

    fn id(self) -> u64;

    fn from_id(id: u64) -> Self;

    fn create(object: Self::Object) -> Outcome<Self> {
        let vacancy =
            table::claim().ok_or_else(|| Failed::new(COULOIR_TABLES_FULL, "too many handles are open"))?;
        Ok(Self::from_id(vacancy.fill(Self::KIND as u8, Box::into_raw(Box::new(object)).cast())))
    }

    /// Lends the object, which cannot be destroyed meanwhile.
    #[inline(always)]
    fn with<T>(self, body: impl FnOnce(&Self::Object) -> Outcome<T>) -> Outcome<T> {
        let _guard = HazardGuard::of(self.id());
        let object = table::find(Self::KIND as u8, self.id()).ok_or_else(|| self.bad())?;
        // SAFETY: the kind gives the type, and `destroy` waits for the guard to be dropped.
        body(unsafe { object.cast().as_ref() })
    }

    /// Like [`with`](Self::with) in the usual case, and otherwise `None`. It calls nothing, so it needs no frame.
    #[inline(always)]
    fn try_fast<T>(self, body: impl FnOnce(&Self::Object) -> Option<T>) -> Option<T> {
        let _guard = HazardGuard::by_shortcut(self.id())?;
        // SAFETY: as in `with`.
        body(unsafe { table::find(Self::KIND as u8, self.id())?.cast().as_ref() })
    }

    /// Like [`with`](Self::with), for a body that cannot fail.
    #[inline(always)]
    fn visit<T>(self, body: impl FnOnce(&Self::Object) -> T) -> Outcome<T> {
        self.with(|object| Ok(body(object)))
    }

    /// Makes the handle stale and drops the object, once the calls that are using it have returned.
    fn destroy(self) -> Outcome {
        self.destroy_after(|_| Ok(()))
    }

    /// Like [`destroy`](Self::destroy), unless `prepare` fails.
    fn destroy_after(self, prepare: impl FnOnce(&Self::Object) -> Outcome) -> Outcome {
        if hazard::is_used_here(self.id()) {
            return Err(Failed::new(
                COULOIR_BUSY,
                format_args!("a {} cannot be destroyed from inside its own call", Self::NAME),
            ));
        }
        self.with(prepare)?;
        let (object, vacancy) = table::remove(Self::KIND as u8, self.id()).ok_or_else(|| self.bad())?;
        if hazard::wait_for_readers(self.id()) {
            vacancy.give_back();
            // SAFETY: this is the box from `create`. Only this thread removed it, and no call still uses it.
            drop(unsafe { Box::from_raw(object.cast::<Self::Object>().as_ptr()) });
        }
        Ok(())
    }

    #[cold]
    fn bad(self) -> Failed {
        Failed::bad_handle(Self::NAME, self.id())
    }
}

/// Makes a struct with an `id` the handle of an object.
macro_rules! handle {
    ($handle:ty, $kind:ident, $name:literal, $object:ty) => {
        // SAFETY: `Taken` below fails to compile if a kind is used twice.
        unsafe impl $crate::handle::Handle for $handle {
            type Object = $object;
            const KIND: $crate::handle::Kind = $crate::handle::Kind::$kind;
            const NAME: &'static str = $name;

            #[inline]
            fn id(self) -> u64 {
                self.id
            }

            fn from_id(id: u64) -> Self {
                Self { id }
            }
        }

        impl $crate::handle::Taken<{ $crate::handle::Kind::$kind as u8 }> for () {}
    };
}

/// Implemented once for each kind, so that a second use of one is a conflict.
#[allow(dead_code)]
pub(crate) trait Taken<const KIND: u8> {}

pub(crate) use handle;
