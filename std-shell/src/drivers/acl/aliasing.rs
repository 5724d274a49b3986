//! Finding out whether a device can map a page at two addresses, which no document promises.

use std::time::Duration;

use super::api::{Api, Direction, Handle};
use super::captures::beside_captures;
use super::card::{self, Card};
use super::code::{self, insist, retry_while};
use super::pages::Stranded;
use crate::logging::say;
use crate::{DriverError, DriverErrorKind};

/// Whether a second mapping works, or why not.
type Verdict = Result<(), DriverError>;

/// The trial uses a page in blocks of this size, which is what a pool keeps to one address at a time.
const BLOCK: usize = 4096;
const THROUGH_VIEW: u8 = 0x5a;
const AT_HOME: u8 = 0xc3;

/// Tries pages of `size` bytes, once for each device. `None` if the trial could not be made just now, as on a full one.
pub(super) fn verdict(device: &'static Card, size: u64) -> Option<&'static Verdict> {
    if let Some(known) = device.aliasing.get() {
        return Some(known);
    }
    let may_pass = |error: &DriverError| error.kind != DriverErrorKind::OutOfMemory;
    let verdict = match retry_while(may_pass, || try_two_addresses(device, size)) {
        Err(error) if !may_pass(&error) || code::is_about_capture(&error) => return None,
        tried => tried.and_then(|verdict| verdict),
    };
    if device.aliasing.set(verdict.clone()).is_ok()
        && let Err(why) = verdict
    {
        say!(
            Warn,
            "device {} cannot map a page twice, so stitching is off and its pools move pages: {why}",
            device.id
        );
    }
    device.aliasing.get()
}

/// Maps one page in two reservations, as a pool does, and has the device use both.
fn try_two_addresses(device: &'static Card, size: u64) -> Result<Verdict, DriverError> {
    let (home, view) = (device.pages.reserve_for_trial(size)?, device.pages.reserve_for_trial(size)?);
    device.pages.map(home.range, false, &Stranded::default())?;
    let may_pass = |error: &DriverError| error.kind != DriverErrorKind::Unsupported;
    if let Err(refusal) = retry_while(may_pass, || device.pages.alias(home.range, view.range.addr)) {
        return Ok(Err(refusal));
    }
    let agree = beside_captures(device.api, || {
        addresses_agree(device, home.range.addr as usize, view.range.addr as usize)
    });
    // The alias goes before its page.
    drop(view);
    match agree {
        Ok(true) => Ok(Ok(())),
        Ok(false) => Ok(Err(code::error("aclrtMapMem", code::FAILURE, "a second mapping reads stale data"))),
        Err(error) if code::is_device_fault(&error) => Ok(Err(error)),
        Err(error) => Err(error),
    }
}

/// Whether what is written through each address of a page is read through the other. The work is queued, since a blocking copy
/// finds its memory without the device's page tables.
fn addresses_agree(device: &'static Card, home: usize, view: usize) -> Result<bool, DriverError> {
    // SAFETY: the page is the trial's own, has at least four blocks, and stays mapped until the stream has finished.
    on_new_stream(device, |api, stream| unsafe {
        let fill =
            |to, blocks, byte: u8| api.fill_async(to, blocks * BLOCK, byte.into(), blocks * BLOCK, stream);
        let copy = |from, to| api.copy_async(to, BLOCK, from, BLOCK, Direction::OnDevice, stream);
        fill(home, 4, 0)?;
        fill(view, 1, THROUGH_VIEW)?;
        fill(home + BLOCK, 1, AT_HOME)?;
        copy(home, view + 2 * BLOCK)?;
        copy(view + BLOCK, home + 3 * BLOCK)
    })?;
    let expected = [THROUGH_VIEW, AT_HOME, THROUGH_VIEW, AT_HOME].map(|byte| [byte; BLOCK]).concat();
    let holds = |addr: usize| {
        let mut found = vec![0_u8; expected.len()];
        // SAFETY: as above, and the vector has that many bytes.
        unsafe {
            device.copy(addr as u64, found.as_mut_ptr() as u64, found.len() as u64, Direction::Download)
        }
        .map(|()| found == expected)
    };
    Ok(holds(home)? && holds(view)?)
}

/// Waits for what `queue` puts on a stream that nobody else knows, even if that fails half way.
fn on_new_stream(
    device: &'static Card,
    queue: impl FnOnce(&Api, Handle) -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    let (context, mut stream) = (device.default_context()?, 0);
    context.run(|api| {
        api.create_stream(&mut stream)?;
        let queued = queue(api, stream);
        // SAFETY: the stream is alive.
        let wait = || unsafe { card::wait(api, stream, Duration::MAX) };
        // A fault is reported only once.
        let waited =
            wait().or_else(|error| if code::is_device_fault(&error) { Err(error) } else { insist(wait) });
        // SAFETY: nothing uses the stream any more.
        context.release(move || context.run(|api| unsafe { api.destroy_stream(stream) }));
        queued.and(waited)
    })
}
