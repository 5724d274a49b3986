//! Finding out whether a device can map a page at two addresses, which no document promises.

use couloir_core::Range;

use super::api::Direction;
use super::card::Card;
use super::code::{self, insist_or_warn, retry_while};
use super::pages::Stranded;
use crate::{DriverError, DriverErrorKind};

/// Whether a second mapping works, or why not.
type Verdict = Result<(), DriverError>;

/// Lets a thread make blocking copies while a capture is under way.
const RELAXED_CAPTURE: u32 = 2;

/// Tries pages of `size` bytes, once for each device. `None` if the trial could not be made just now, as on a full one.
pub(super) fn verdict(device: &'static Card, size: u64) -> Option<&'static Verdict> {
    if let Some(known) = device.aliasing.get() {
        return Some(known);
    }
    let may_pass = |error: &DriverError| error.kind != DriverErrorKind::OutOfMemory;
    let verdict = retry_while(may_pass, || try_two_addresses(device, size)).ok()?;
    if let Err(why) = &verdict {
        log::warn!("device {} cannot map a page twice, so its pools move pages: {why}", device.id);
    }
    Some(device.aliasing.get_or_init(|| verdict))
}

/// Maps one page in two reservations, as a pool does, and passes it back and forth.
fn try_two_addresses(device: &'static Card, size: u64) -> Result<Verdict, DriverError> {
    let (home, view) = (device.pages.reserve_for_trial(size)?, device.pages.reserve_for_trial(size)?);
    device.pages.map(home.range, &Stranded::default())?;
    let may_pass = |error: &DriverError| error.kind != DriverErrorKind::Unsupported;
    if let Err(refusal) = retry_while(may_pass, || device.pages.alias(home.range, view.range.addr)) {
        return Ok(Err(refusal));
    }
    let mut mode = RELAXED_CAPTURE;
    let is_relaxed = device.api.swap_capture_mode(&mut mode).is_ok();
    let turns = [home.range, view.range, home.range].into_iter().zip(1..);
    let kept: Result<Vec<bool>, _> = turns.map(|(page, byte)| keeps(device, page, byte)).collect();
    if is_relaxed {
        insist_or_warn(|| device.api.swap_capture_mode(&mut mode));
    }
    // The alias goes before its page.
    drop(view);
    let stale = || code::error("aclrtMapMem", code::FAILURE, "a second mapping reads stale data");
    Ok(if kept?.contains(&false) { Err(stale()) } else { Ok(()) })
}

/// Writes `byte` at the start of `page`, and says whether that is what it then reads there.
fn keeps(device: &'static Card, page: Range, byte: u8) -> Result<bool, DriverError> {
    let (written, mut read) = ([byte; 1024], [0_u8; 1024]);
    let len = page.len.min(written.len() as u64);
    // SAFETY: the page is the trial's own, and both arrays have `len` bytes.
    unsafe {
        device.copy(written.as_ptr() as u64, page.addr, len, Direction::Upload)?;
        device.copy(page.addr, read.as_mut_ptr() as u64, len, Direction::Download)?;
    }
    Ok(read[..len as usize] == written[..len as usize])
}
