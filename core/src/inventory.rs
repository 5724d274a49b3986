//! The saved list of what a placer or a pool has: its format, and the checks that it passes before anything acts on it.
//!
//! ```text
//!  header   magic, checksum of the rest, length, kind of memory, unit, page size, padding     7 words
//!  entry    kind | addressed << 8 | tag << 16 | key's length << 32, address, length, number   4 words, then the key
//! ```
//!
//! A word is 8 bytes, little-endian. Each region comes before its blocks, then come the retired ranges, all in address
//! order, and last the keys.
#![forbid(unsafe_code)]

use core::iter::from_fn;

use crate::{Range, Refusal};

/// Its last byte is the version.
const MAGIC: u64 = u64::from_le_bytes(*b"couloir1");
const WORD: usize = size_of::<u64>();
const HEADER_WORDS: usize = 7;
const ENTRY_WORDS: usize = 4;

/// What the list and whatever is restored from it must agree on: the kind of memory, its unit, page size and padding.
pub(crate) type Layout = [u64; 4];

/// One item of an [`Inventory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entry<'a> {
    /// A fixed range or a reservation, as it was given.
    Region {
        /// Its addresses.
        range: Range,
        /// Which sizes of blocks it is for. The number means something only to the pool.
        zone: u16,
    },
    /// A live block.
    Block {
        /// Its addresses, with rounding and padding.
        range: Range,
        /// The bytes asked for. A placer knows only the rounded size.
        size: u64,
        /// Its [tag](crate::Request::tag).
        tag: u16,
        /// Whether it can be freed by its address alone.
        addressed: bool,
    },
    /// Bad memory, which a block may still have.
    Retired(Range),
    /// A key of a [`Keyed`](crate::Keyed) table. Its block has an entry too.
    Key {
        /// The key.
        key: &'a [u8],
        /// The address of its block, and the size that its first user asked for.
        range: Range,
        /// Its users.
        count: u64,
    },
}

impl<'a> Entry<'a> {
    fn encode(self) -> ([u64; ENTRY_WORDS], &'a [u8]) {
        let (label, range, number, key) = match self {
            Self::Region { range, zone } => (u64::from(zone) << 16, range, 0, &[][..]),
            Self::Block { range, size, tag, addressed } => {
                (1 | u64::from(addressed) << 8 | u64::from(tag) << 16, range, size, &[][..])
            }
            Self::Retired(range) => (2, range, 0, &[][..]),
            Self::Key { key, range, count } => (3 | (key.len() as u64) << 32, range, count, key),
        };
        ([label, range.addr, range.len, number], key)
    }

    /// Takes one entry off the front of `bytes`.
    fn decode(bytes: &mut &'a [u8]) -> Option<Self> {
        let ([label, addr, len, number], rest) = read_words(bytes)?;
        let (key, rest) = rest.split_at_checked(usize::try_from(label >> 32).ok()?)?;
        let (range, tag) = (Range::new(addr, len), (label >> 16) as u16);
        let entry = match label as u8 {
            0 => Self::Region { range, zone: tag },
            1 => Self::Block { range, size: number, tag, addressed: label & 1 << 8 != 0 },
            2 => Self::Retired(range),
            3 => Self::Key { key, range, count: number },
            _ => return None,
        };
        *bytes = rest;
        Some(entry)
    }
}

/// A list that `save` wrote, of a [`Placer`](crate::Placer), a [`Pool`](crate::Pool) or a [`Keyed`](crate::Keyed) table, and
/// that has been found whole. It is the same bytes on every target, and has no pointers.
#[derive(Clone, Copy, Debug)]
pub struct Inventory<'a> {
    layout: Layout,
    body: &'a [u8],
}

/// What restoring a list can take of the tables.
#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) regions: u32,
    pub(crate) blocks: u32,
    pub(crate) retired: u32,
    /// For the regions, the blocks and the holes between.
    pub(crate) nodes: u32,
    pub(crate) index: bool,
}

impl<'a> Inventory<'a> {
    /// Checks the list at the start of `bytes`, or refuses with [`Refusal::BadInventory`].
    pub fn new(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let (header, _) = read_words(bytes).ok_or(Refusal::BadInventory("it is cut short"))?;
        let [magic, sum, len, layout @ ..]: [u64; HEADER_WORDS] = header;
        ensure(magic == MAGIC, "it is not one, or is of another version")?;
        let body = usize::try_from(len).ok().and_then(|len| bytes.get(HEADER_WORDS * WORD..len));
        let body = body.ok_or(Refusal::BadInventory("it is cut short"))?;
        ensure(sum == checksum(bytes, len as usize), "its checksum is wrong")?;
        let mut rest = body;
        while Entry::decode(&mut rest).is_some() {}
        ensure(rest.is_empty(), "an entry cannot be read")?;
        Ok(Self { layout, body })
    }

    /// Its entries: each region and then its blocks, the retired ranges, and the keys.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let mut rest = self.body;
        from_fn(move || Entry::decode(&mut rest))
    }

    /// Checks that it was saved with `layout`, and that its ranges fit together. Of a region, whole `step`s can be used.
    pub(crate) fn plan(&self, layout: Layout, step: u64) -> Result<Needs, Refusal> {
        ensure(
            self.layout == layout,
            "it was saved with another kind of memory, unit, page size or padding",
        )?;
        let [_, unit, _, padding] = layout;
        let usable =
            |range: Range| range.addr.checked_add(range.len.checked_sub(1)?).and(range.shrink_to(step));
        let fits = |range: Range, within: Range| {
            range.len > 0 && (range.addr | range.len) & (unit - 1) == 0 && within.covers(range)
        };
        let mut regions = self.entries().filter_map(|entry| match entry {
            Entry::Region { range, .. } => usable(range),
            _ => None,
        });
        // What is left of the latest region for blocks, and of the region that the retired ranges have reached.
        let (mut needs, mut free, mut sound) = (Needs::default(), Range::default(), Range::default());
        for entry in self.entries() {
            match entry {
                Entry::Region { range, .. } => {
                    let range = usable(range).filter(|range| range.addr >= free.end() && needs.retired == 0);
                    free =
                        range.ok_or(Refusal::BadInventory("a region is empty, wraps or overlaps another"))?;
                    needs.regions += 1;
                    needs.nodes += 2;
                }
                Entry::Block { range, size, addressed, .. } => {
                    ensure(
                        fits(range, free) && needs.retired == 0,
                        "a block overlaps another, or is outside its region",
                    )?;
                    ensure(
                        size > 0 && size.saturating_add(padding) <= range.len,
                        "a block is shorter than its size",
                    )?;
                    needs.blocks += 1;
                    needs.nodes += 1 + u32::from(range.addr > free.addr);
                    needs.index |= addressed;
                    free = Range::between(range.end(), free.end());
                }
                Entry::Retired(range) => {
                    if range.addr >= sound.end() {
                        sound = regions.find(|region| region.end() > range.addr).unwrap_or_default();
                    }
                    ensure(
                        fits(range, sound),
                        "a retired range overlaps another, or is outside the regions",
                    )?;
                    needs.retired += 1;
                    sound = Range::between(range.end(), sound.end());
                }
                Entry::Key { .. } => {}
            }
            if needs.nodes.max(needs.retired) > u32::MAX / 4 {
                return Err(Refusal::TablesFull);
            }
        }
        Ok(needs)
    }
}

/// What [`Pool::restore`](crate::Pool::restore) found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// The blocks that are back at their addresses, with their memory as it was.
    pub blocks: u64,
    /// The blocks that were left out, because a page of theirs is no longer mapped.
    pub lost_blocks: u64,
    /// The retired ranges that were left out, wholly or in part, for the same reason. The backend has their pages.
    pub lost_retired_ranges: u64,
}

/// A list that lacks only its checksum, which need not be worked out under a lock.
pub(crate) struct Unsealed<'a>(&'a mut [u8]);

impl<'a> Unsealed<'a> {
    /// Writes a list to the start of `buffer`, or leaves that as it is. `entries` must give the same twice.
    pub(crate) fn write<'k, I: Iterator<Item = Entry<'k>>>(
        buffer: &'a mut [u8],
        layout: Layout,
        entries: impl Fn() -> I,
    ) -> Result<Self, Refusal> {
        let mut needed = HEADER_WORDS * WORD;
        for (_, key) in entries().map(Entry::encode) {
            u32::try_from(key.len()).map_err(|_| Refusal::TooLarge(key.len() as u64))?;
            needed = needed.saturating_add(ENTRY_WORDS * WORD + key.len());
        }
        let list = buffer.get_mut(..needed).ok_or(Refusal::BufferTooSmall { needed: needed as u64 })?;
        let mut places = list.iter_mut();
        let mut put = |words: &[u64], key: &[u8]| {
            let bytes = words.iter().flat_map(|word| word.to_le_bytes()).chain(key.iter().copied());
            bytes.zip(&mut places).for_each(|(byte, place)| *place = byte);
        };
        put(&[MAGIC, 0, needed as u64], &[]);
        put(&layout, &[]);
        entries().map(Entry::encode).for_each(|(words, key)| put(&words, key));
        Ok(Self(list))
    }

    /// Returns the length of the list.
    pub(crate) fn seal(self) -> usize {
        let sum = checksum(self.0, self.0.len()).to_le_bytes();
        self.0.iter_mut().skip(WORD).zip(sum).for_each(|(place, byte)| *place = byte);
        self.0.len()
    }
}

pub(crate) fn ensure(holds: bool, fault: &'static str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::BadInventory(fault)) }
}

fn read_words<const N: usize>(mut bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let mut words = [0; N];
    for word in &mut words {
        let (first, rest) = bytes.split_first_chunk()?;
        (*word, bytes) = (u64::from_le_bytes(*first), rest);
    }
    Some((words, bytes))
}

/// 64-bit FNV-1a of a list of `len` bytes, from its third word on. It needs no table, and any one wrong byte changes it.
fn checksum(list: &[u8], len: usize) -> u64 {
    let covered = list.iter().take(len).skip(2 * WORD);
    covered.fold(0xcbf2_9ce4_8422_2325, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
