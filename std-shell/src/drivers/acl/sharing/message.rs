//! The bytes of an export: couloir's own format, and torch_npu's.
//!
//! Ours is `couloir`, a version byte, and then little-endian 64-bit words:
//!
//! ```text
//!  machine | device | ticket (5) | offset | len | 1 | count | (name, len) for each page | checksum
//!                                               | 2 | len | key (9)                     |
//! ```
//!
//! `device` has the exporter's physical number above its logical one, in 16 bits each, or is all ones. Version 1 lacks it.

use std::hash::Hasher;
use std::sync::OnceLock;

use siphasher::sip::SipHasher13;

use super::tickets::Ticket;
use crate::drivers::acl::api::Key;
use crate::drivers::acl::numbers::Numbers;
use crate::{Error, Result};

/// torch_npu reads the first byte as a version that is newer than its own, and says so.
const MAGIC: &[u8] = b"couloir";
const VERSION: u8 = 2;
const UNKNOWN_DEVICE: u64 = u64::MAX;
/// A page's name has the logical number of its device above this many bits.
const DEVICE_SHIFT: u32 = 32;
const PAGES: u64 = 1;
const SEGMENT: u64 = 2;
const KEY_WORDS: usize = size_of::<Key>().div_ceil(8);
/// Enough for 2 TiB in pages of 2 MiB.
const LONGEST: usize = 16 << 20;

const TORCH_PAGES: &[u8] = b"\x01e";
const TORCH_SEGMENT: &[u8] = b"\x01c";

const FOREIGN: Error = Error::BadExport("these bytes are not an export");
const DAMAGED: Error = Error::BadExport("it is cut short or damaged");

/// A page, by the name that ACL has given it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedPage {
    pub(crate) name: u64,
    pub(crate) len: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    /// In the order of their addresses. There is at least one.
    Pages(Vec<SharedPage>),
    /// The length is 0 if it is not known.
    Segment { key: Key, len: u64 },
}

impl Memory {
    /// `None` if it cannot be real memory.
    pub(crate) fn len(&self) -> Option<u64> {
        match self {
            Self::Pages(pages) => {
                let add = |sum: u64, page: &SharedPage| sum.checked_add(page.len).filter(|_| page.len > 0);
                pages.iter().try_fold(0, add).filter(|&len| len > 0)
            }
            Self::Segment { key, len } => key.contains(&0).then_some(*len),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub(crate) memory: Memory,
    /// Where in that memory the exported bytes lie.
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// torch_npu's format has neither.
    pub(crate) ticket: Option<Ticket>,
    pub(crate) device: Option<Numbers>,
}

impl Message {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let Ticket { process, file, register, slot, serial } = self.ticket.unwrap_or_default();
        let mut bytes = [MAGIC, &[VERSION]].concat();
        let device =
            self.device.map_or(UNKNOWN_DEVICE, |it| u64::from(it.physical) << 16 | u64::from(it.logical));
        put(&mut bytes, [machine(), device, process, file, register, slot, serial, self.offset, self.len]);
        match &self.memory {
            Memory::Pages(pages) => {
                put(&mut bytes, [PAGES, pages.len() as u64]);
                put(&mut bytes, pages.iter().flat_map(|page| [page.name, page.len]));
            }
            Memory::Segment { key, len } => {
                put(&mut bytes, [SEGMENT, *len]);
                bytes.extend(key.iter().copied().chain([0; 8]).take(8 * KEY_WORDS));
            }
        }
        let checksum = hash(&bytes);
        put(&mut bytes, [checksum]);
        bytes
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > LONGEST {
            return Err(Error::BadExport("no export is longer than 16 MiB"));
        }
        let rest =
            bytes.strip_prefix(MAGIC).ok_or(if MAGIC.starts_with(bytes) { DAMAGED } else { FOREIGN })?;
        let (&version, rest) = rest.split_first().ok_or(DAMAGED)?;
        if version > VERSION {
            return Err(Error::BadExport("it comes from a newer couloir"));
        }
        let (body, checksum) = rest.split_last_chunk().ok_or(DAMAGED)?;
        if u64::from_le_bytes(*checksum) != hash(&bytes[..bytes.len() - checksum.len()]) {
            return Err(DAMAGED);
        }
        let (origin, message) = Self::parse_body(body, version).ok_or(DAMAGED)?;
        // The names of another machine's pages could be those of some other memory here.
        if origin != machine() && origin != 0 && machine() != 0 {
            return Err(Error::BadExport("it comes from another machine, or from before a restart"));
        }
        Ok(message)
    }

    fn parse_body(mut body: &[u8], version: u8) -> Option<(u64, Self)> {
        let [origin] = take(&mut body)?;
        let [device] = if version == 1 { [UNKNOWN_DEVICE] } else { take(&mut body)? };
        let device =
            u32::try_from(device).ok().map(|it| Numbers { logical: it as u16, physical: (it >> 16) as u16 });
        let [process, file, register, slot, serial, offset, len, kind, amount] = take(&mut body)?;
        let memory = match kind {
            PAGES if amount.checked_mul(16)? == body.len() as u64 => {
                let pages =
                    std::iter::from_fn(|| take(&mut body).map(|[name, len]| SharedPage { name, len }));
                Memory::Pages(pages.collect())
            }
            SEGMENT if body.len() == 8 * KEY_WORDS => {
                Memory::Segment { key: *body.first_chunk()?, len: amount }
            }
            _ => return None,
        };
        let ticket = Some(Ticket { process, file, register, slot, serial });
        (len > 0 && offset.checked_add(len)? <= memory.len()?)
            .then_some((origin, Self { memory, offset, len, ticket, device }))
    }

    /// Gives the pages the names that they have in a container with these `devices`. The driver reads the number in a name as
    /// the importer's own.
    pub(crate) fn renumber(&mut self, devices: &[Numbers]) -> Result<()> {
        let (Some(theirs), Memory::Pages(pages)) = (self.device, &mut self.memory) else { return Ok(()) };
        let Some(ours) = devices.iter().find(|it| it.physical == theirs.physical) else {
            let is_mistaken = devices.iter().any(|it| it.logical == theirs.logical);
            return if is_mistaken {
                Err(Error::BadExport("its device is not visible to this process"))
            } else {
                Ok(())
            };
        };
        let change = u64::from(theirs.logical ^ ours.logical) << DEVICE_SHIFT;
        // Another driver may lay its names out otherwise.
        let has_number = |page: &&mut SharedPage| page.name >> DEVICE_SHIFT == theirs.logical.into();
        pages.iter_mut().filter(has_number).for_each(|page| page.name ^= change);
        Ok(())
    }

    /// The string that torch_npu's own allocator would give for the whole memory. Its pages must have one length.
    pub(crate) fn to_torch_npu(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        match &self.memory {
            Memory::Pages(pages) => {
                let len = pages
                    .first()
                    .map(|first| first.len)
                    .filter(|&len| pages.iter().all(|it| it.len == len))?;
                bytes.extend(TORCH_PAGES);
                put(
                    &mut bytes,
                    [len, pages.len() as u64].into_iter().chain(pages.iter().map(|page| page.name)),
                );
            }
            // torch_npu reads no further than the key.
            Memory::Segment { key, len } => bytes.extend([TORCH_SEGMENT, key, &len.to_le_bytes()].concat()),
        }
        Some(bytes)
    }

    /// Reads either format. With torch_npu's, the message is of the whole memory.
    pub(crate) fn parse_from_torch_npu(bytes: &[u8]) -> Result<Self> {
        let segment = |key: &[u8]| {
            let (key, mut rest) = key.split_first_chunk()?;
            Some(Memory::Segment { key: *key, len: take(&mut rest).map_or(0, |[len]| len) })
        };
        let pages = |mut rest: &[u8]| {
            let [len, count] = take(&mut rest)?;
            let is_whole = count.checked_mul(8)? == rest.len() as u64 && rest.len() <= LONGEST;
            let pages = std::iter::from_fn(|| take(&mut rest).map(|[name]| SharedPage { name, len }));
            is_whole.then(|| Memory::Pages(pages.collect()))
        };
        let memory = match bytes.split_at_checked(2) {
            Some((TORCH_PAGES, rest)) => pages(rest),
            Some((TORCH_SEGMENT, rest)) => segment(rest),
            // Old releases send the bare key.
            _ if bytes.len() == size_of::<Key>() && !bytes.starts_with(MAGIC) => segment(bytes),
            _ => return Self::parse(bytes),
        };
        let whole =
            |memory: Memory| Some(Self { offset: 0, len: memory.len()?, memory, ticket: None, device: None });
        memory.and_then(whole).ok_or(DAMAGED)
    }
}

fn put(bytes: &mut Vec<u8>, words: impl IntoIterator<Item = u64>) {
    bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let words = bytes.split_off(..8 * N)?.as_chunks().0;
    Some(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(bytes);
    hasher.finish()
}

/// The same in all of a machine's containers until it restarts. It is 0 if it cannot be known.
fn machine() -> u64 {
    static MACHINE: OnceLock<u64> = OnceLock::new();
    *MACHINE.get_or_init(|| std::fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| hash(&id)))
}

/// Reads `bytes` in each way, as they are and with a right checksum, and panics unless what is accepted is sound.
#[cfg(any(test, feature = "fuzzing"))]
#[cfg_attr(not(feature = "fuzzing"), allow(unreachable_pub))]
pub fn check_export_parser(bytes: &[u8]) {
    let mut sealed = [MAGIC, &[VERSION], &machine().to_le_bytes(), bytes].concat();
    let checksum = hash(&sealed);
    put(&mut sealed, [checksum]);
    for message in [bytes, &sealed].into_iter().flat_map(Message::parse_from_torch_npu) {
        assert!(message.offset + message.len <= message.memory.len().unwrap());
        let again = match message.ticket {
            Some(_) => message.to_bytes(),
            None => message.to_torch_npu().unwrap(),
        };
        assert_eq!(Message::parse_from_torch_npu(&again), Ok(message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> [Message; 2] {
        let pages = Memory::Pages(vec![SharedPage { name: 7, len: 4096 }, SharedPage { name: 9, len: 4096 }]);
        let segment = Memory::Segment { key: std::array::from_fn(|index| 64 - index as u8), len: 8192 };
        [pages, segment].map(|memory| Message {
            memory,
            offset: 4000,
            len: 100,
            ticket: Some(Ticket::default()),
            device: Some(Numbers { logical: 1, physical: 6 }),
        })
    }

    #[test]
    fn every_cut_and_every_changed_bit_is_refused() {
        for message in samples() {
            let bytes = message.to_bytes();
            assert_eq!(Message::parse(&bytes), Ok(message));
            (0..bytes.len()).for_each(|len| assert_eq!(Message::parse(&bytes[..len]), Err(DAMAGED)));
            for bit in 0..8 * bytes.len() {
                let mut changed = bytes.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert!(Message::parse(&changed).is_err());
            }
        }
    }

    #[test]
    fn another_machines_and_a_newer_one_are_named() {
        let resealed = |at: usize| {
            let mut bytes = samples()[0].to_bytes();
            bytes[at] ^= 4;
            bytes.truncate(bytes.len() - 8);
            let checksum = hash(&bytes);
            put(&mut bytes, [checksum]);
            Message::parse(&bytes).unwrap_err().to_string()
        };
        assert!(resealed(7).contains("newer couloir") && resealed(8).contains("another machine"));
    }

    #[test]
    fn version_1_is_read() {
        for message in samples() {
            let mut bytes = message.to_bytes();
            bytes.truncate(bytes.len() - 8);
            bytes.drain(16..24);
            bytes[7] = 1;
            let checksum = hash(&bytes);
            put(&mut bytes, [checksum]);
            assert_eq!(Message::parse(&bytes), Ok(Message { device: None, ..message }));
        }
    }

    #[test]
    fn mutations_that_are_accepted_are_sound() {
        let mut random = fastrand::Rng::with_seed(1);
        let bodies = samples().map(|message| message.to_bytes()).map(|all| all[16..all.len() - 8].to_vec());
        for seed in bodies.into_iter().chain(samples().map(|message| message.to_torch_npu().unwrap())) {
            for _ in 0..5000 {
                let mut bytes = seed.clone();
                (0..random.usize(..4))
                    .for_each(|_| bytes[random.usize(..seed.len())] = [0, 1, 2, 255][random.usize(..4)]);
                bytes.truncate(random.usize(..4 * seed.len()));
                check_export_parser(&bytes);
            }
        }
    }
}
