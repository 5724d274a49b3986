//! Runs a list of actions, spelt in bytes, on a pool whose every option the same bytes choose. A program of odd length also
//! retires memory, restarts, and allocates without blocking. One whose length leaves 2 over a multiple of 4 has checks on.

use std::collections::BTreeSet;
use std::time::Duration;

use couloir_core::{
    After, Block, Capabilities, Check, Error, Extent, ExtentKind, Fault, Inventory, MemoryKind, Mode,
    Operand, Platform, PoolConfig, PrivateSet, Range, Refusal, Request, Stream,
};

use super::device::{Device, Injected};
use super::rig::{Family, MODES, Rig};

/// Small pages keep the model quick.
const PAGE: u64 = 64 << 10;
const CAPACITY: u64 = 96 * PAGE;
const STREAMS: u64 = 7;
const FIXED: [Range; 2] =
    [Range::new(1 << 32, CAPACITY / 2), Range::new((1 << 32) + CAPACITY / 2, CAPACITY / 2)];

struct Bytes<'a>(&'a [u8]);

impl Bytes<'_> {
    fn below(&mut self, bound: u64) -> u64 {
        let (taken, rest) = self.0.split_at(self.0.len().min(if bound > 256 { 3 } else { 1 }));
        self.0 = rest;
        taken.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)) % bound
    }

    fn one_in(&mut self, odds: u64) -> bool {
        self.below(odds) == odds - 1
    }

    fn size(&mut self) -> u64 {
        match self.below(8) {
            0..3 => 1 + self.below(PAGE / 8),
            3 => (1 + self.below(6)) * PAGE,
            4..7 => 1 + self.below(4 * PAGE),
            _ => 1 + self.below(CAPACITY / 3),
        }
    }
}

struct Live {
    block: Block,
    size: u64,
    /// The most addresses that it may own. Once it has been shared, or if it is checked, it may keep them when it shrinks.
    len: u64,
    is_shared: bool,
    stream: Option<Stream>,
    addressed: bool,
    /// Whether any stream may use it without saying so, and whether one has.
    allows_undeclared: bool,
    has_undeclared: bool,
    /// The number of the set that it came from.
    set: Option<u64>,
}

struct Program<'a> {
    rig: Rig,
    bytes: Bytes<'a>,
    live: Vec<Live>,
    freed: Vec<Block>,
    streams: u64,
    /// Whether the pool promises that whatever fits is served.
    promises: bool,
    /// The private sets that are in use, each with a number of its own.
    sets: Vec<(PrivateSet, u64)>,
    /// The set that requests name.
    named_set: Option<PrivateSet>,
    /// Where runs of memory start and end, by the journal alone.
    edges: BTreeSet<u64>,
    longest_page: u64,
    is_firmware: bool,
    restarts: u64,
}

/// What a run did, so that a test can tell that the interesting paths were reached.
pub(crate) struct Outcome {
    pub(crate) stats: couloir_core::Stats,
    /// Whether it had Ascend's default page policy, and made pages of several units by it.
    pub(crate) has_grown_pages: bool,
    pub(crate) restarts: u64,
    /// The fills that its checks queued, and the samples that they took.
    pub(crate) queued_fills: usize,
    pub(crate) samples: usize,
}

pub(crate) fn run(kind: MemoryKind, bytes: &[u8]) -> Outcome {
    let (is_firmware, has_checks, mut bytes) = (bytes.len() % 2 == 1, bytes.len() % 4 == 2, Bytes(bytes));
    let limited = bytes.one_in(2) || kind == MemoryKind::Fixed;
    let mut device = Device::new(kind, if limited { u64::MAX } else { CAPACITY });
    let properties = &mut device.properties;
    for (capability, odds) in [(Capabilities::MOVE, 4), (Capabilities::FENCES, 8)] {
        properties.capabilities.set(capability, !bytes.one_in(odds));
    }
    properties.capabilities.set(Capabilities::RUNS, bytes.one_in(3));
    properties.capabilities.set(Capabilities::CPU_ACCESS, bytes.one_in(6));
    properties.capabilities.set(Capabilities::ALIAS, kind == MemoryKind::Pages && !bytes.one_in(3));
    properties.capabilities.set(Capabilities::SHARED, bytes.one_in(2));
    let aliases = properties.capabilities.contains(Capabilities::ALIAS);
    properties.alignment = [64, 512, 1][bytes.below(3) as usize];
    properties.tail_padding = 32 * bytes.below(2);
    properties.page_size = PAGE >> bytes.below(2);
    properties.reservation = [1 << 30, CAPACITY / 4][bytes.below(2) as usize];
    device.page = PAGE;
    if kind == MemoryKind::Segments && bytes.one_in(4) {
        device.machine().skew = 8;
    }

    if has_checks {
        let level = [Check::Sample, Check::Blocks, Check::Blocks, Check::Operators][bytes.below(4) as usize];
        device.check = (level, !bytes.one_in(4));
    }

    let mut config = PoolConfig::new(MODES[bytes.below(2) as usize]);
    config.page_size = Some(PAGE);
    match bytes.below(4) {
        1 if aliases && device.properties.page_size == PAGE => {
            (config.page_size, config.large_pages) = (None, true)
        }
        // Ascend's default. Its pages are a share of the pool, so they grow only in a pool of several hundred units.
        2.. if aliases => {
            (config.mode, config.page_size) = (Mode::Steady, None);
            (device.page, device.properties.page_size) = (PAGE / 16, PAGE / 16);
        }
        _ => {}
    }

    config.headroom = bytes.one_in(4).then_some(CAPACITY / 4);
    config.undeclared_uses = bytes.one_in(3);
    config.timeout = Duration::from_secs(30);
    config.idle_budget = bytes.one_in(5).then_some(8 * PAGE);
    let rig = Rig::on(&device, config, &Family::new(limited.then_some(CAPACITY)));
    rig.pool.start().unwrap();
    rig.pool.keep_journal(true);
    if kind == MemoryKind::Fixed {
        FIXED.into_iter().for_each(|range| rig.pool.add_range(range).unwrap());
    }
    let streams = 1 + bytes.below(STREAMS);
    let mut program = Program {
        rig,
        bytes,
        live: Vec::new(),
        freed: Vec::new(),
        streams,
        promises: kind == MemoryKind::Pages,
        sets: Vec::new(),
        named_set: None,
        edges: BTreeSet::new(),
        longest_page: 0,
        is_firmware,
        restarts: 0,
    };
    while !program.bytes.0.is_empty() {
        program.step();
        program.compare();
    }
    program.finish()
}

/// The value, or `None` for a failure that was injected.
fn unless_injected<T>(result: Result<T, Error<Injected>>) -> Option<T> {
    match result {
        Err(Error::Backend(_)) => None,
        result => Some(result.unwrap()),
    }
}

impl Program<'_> {
    fn stream(&mut self) -> Stream {
        Stream::new(self.bytes.below(self.streams))
    }

    fn pick(&mut self) -> Option<usize> {
        (!self.live.is_empty()).then(|| self.bytes.below(self.live.len() as u64) as usize)
    }

    fn len_for(&self, size: u64) -> u64 {
        let properties = &self.rig.device.properties;
        let unit = if self.is_large(size) { properties.page_size } else { properties.alignment };
        (size + properties.tail_padding).next_multiple_of(unit)
    }

    /// Whether a block of `size` bytes must have whole pages.
    fn is_large(&self, size: u64) -> bool {
        let properties = &self.rig.device.properties;
        let config = self.rig.pool.config();
        config.large_pages
            && config.stitch
            && self.rig.can(Capabilities::ALIAS)
            && size > 36 * properties.page_size
    }

    fn launch(&self, stream: Stream, live: &Live) {
        if self.rig.can(Capabilities::FENCES) {
            self.rig.device.machine().launch(stream.handle, live.block.addr(), live.size);
        }
    }

    fn step(&mut self) {
        let (pool, stream) = (self.rig.pool.clone(), self.stream());
        self.rig.device.machine().thread = self.bytes.below(3) as usize;
        if pool.check_level() == Check::Sample {
            self.rig.device.machine().clock += Duration::from_secs(1);
        }
        match (self.bytes.below(64), self.pick()) {
            (53..58, Some(index)) if pool.check_level() != Check::Off => self.operate(index),
            (58, _) if pool.check_level() != Check::Off => {
                _ = unless_injected(pool.inspect(self.bytes.one_in(4)))
            }
            (49..53, Some(index)) if self.live[index].allows_undeclared => {
                self.rig.use_undeclared(self.live[index].block, stream);
                self.live[index].has_undeclared = true;
            }
            (0..20, Some(index)) => self.free(index),
            (20..25, Some(index)) => {
                pool.use_on(self.live[index].block, stream).unwrap();
                self.live[index].is_shared = true;
                self.launch(stream, &self.live[index]);
            }
            (25..28, Some(index)) => self.resize(index),
            (28, Some(index)) => {
                let Live { block, size, stream, .. } = self.live[index];
                let info = pool.block_containing(block.addr() + self.bytes.below(size)).unwrap();
                let stream = stream.filter(|_| self.rig.can(Capabilities::FENCES));
                assert_eq!((info.block, info.size, info.stream), (block, size, stream));
            }
            (29, _) => self
                .freed
                .iter()
                .for_each(|&stale| assert_eq!(pool.free(stale), Err(Refusal::StaleHandle(stale.addr())))),
            (30..33, _) => self.rig.device.machine().run(stream.handle),
            (33, _) => {
                self.rig.device.machine().synchronize(stream.handle);
                pool.stream_finished(stream);
            }
            (34, _) if self.bytes.one_in(2) => {
                (0..STREAMS).for_each(|stream| self.rig.device.machine().synchronize(stream));
                pool.all_streams_finished();
                assert!(
                    pool.stats().pending_bytes == 0
                        || pool.config().undeclared_uses
                        || pool.check_level() != Check::Off
                );
            }
            (35, _) => {
                let keep = self.bytes.below(8) * PAGE;
                if unless_injected(pool.trim(keep)).is_some() {
                    assert!(pool.stats().idle_bytes <= keep);
                }
            }
            (36, _) => {
                let failing = self.rig.calls() + self.bytes.below(12) as usize;
                let machine = &mut *self.rig.device.machine();
                (machine.failing_call, machine.burst) =
                    (Some(failing), [0, 0, 2, 9][self.bytes.below(4) as usize]);
            }
            (37, _)
                if unless_injected(pool.retire_stream(stream)).is_some()
                    && !pool.config().undeclared_uses =>
            {
                // The handle now stands for a new stream, which has nothing to do with the old one's blocks.
                self.live.iter_mut().for_each(|live| live.stream = live.stream.filter(|&own| own != stream));
            }
            (38, _) if self.promises && self.bytes.one_in(2) => self.sleep(),
            (39, _) if self.rig.device.machine().skew == 0 => {
                let largest = pool.largest_available();
                let block = (largest > 0).then(|| unless_injected(self.rig.try_allocate(largest))).flatten();
                block.into_iter().for_each(|block| self.rig.free(block));
            }
            (40, _) => self.stall(stream),
            (41, _) if self.bytes.one_in(2) => self.capture(stream),
            (41..43, _) if !self.sets.is_empty() => self.release_set(),
            (44, _) => {
                let size = u64::MAX - self.bytes.below(8 * PAGE);
                assert!(pool.allocate(Request::new(size).on(stream)).is_err());
            }
            (43, _) if self.bytes.one_in(4) => {
                self.rig.device.machine().alias_refusal =
                    Some(if self.bytes.one_in(8) { Fault::Unsupported } else { Fault::Exhausted });
                self.allocate(stream);
                self.rig.device.machine().alias_refusal = None;
            }
            (45..47, Some(index)) => self.withdraw(index, stream),
            (47, _) if !self.sets.is_empty() => self.allocate_in_set(stream),
            (48, _) if !self.sets.is_empty() => self.bring_back(stream),
            (53, _) if self.is_firmware => self.retire(),
            (54, _) if self.is_firmware && self.bytes.one_in(2) => self.restart(),
            _ => self.allocate(stream),
        }
    }

    /// Has an operator write to a block on its own stream, which first waits for the others, as a framework's rule demands.
    fn operate(&mut self, index: usize) {
        let live = &self.live[index];
        let Some(own) = live.stream else { return };
        (0..STREAMS).for_each(|other| self.rig.device.machine().order(own.handle, other));
        let operands = [Operand { addr: live.block.addr(), stream: Some(own), is_written: true }];
        self.rig.pool.note_operator(&operands, false);
        self.launch(own, live);
        self.rig.pool.note_operator(&operands, true);
    }

    /// Retires some bytes of any extent, which may run on into the next.
    fn retire(&mut self) {
        let extents = self.rig.extents();
        let Some(extent) = extents.get(self.bytes.below(extents.len().max(1) as u64) as usize) else {
            return;
        };
        let addr = extent.range.addr + self.bytes.below(extent.range.len);
        let most = if self.bytes.one_in(4) { 2 * PAGE } else { 200 };
        let range = Range::new(addr, 1 + self.bytes.below(most));
        let is_inside = |it: &Extent| it.kind == ExtentKind::Region && it.range.covers(range);
        let is_backed = self.rig.device.properties.kind == MemoryKind::Fixed
            || self.rig.device.machine().is_backed(addr, range.end());
        match self.rig.retire(range) {
            Ok(()) => assert!(is_backed),
            Err(Refusal::NotBacked(_)) => assert!(!is_backed),
            refused => assert!(refused == Err(Refusal::BadRange(range)) && !extents.iter().any(is_inside)),
        }
    }

    /// Saves the list, perhaps gives idle pages back, and goes on with a new pool that is restored from it.
    fn restart(&mut self) {
        let mut list = vec![0; 1 << 16];
        if let Err(refusal) = self.rig.pool.save(&mut list) {
            assert!(matches!(refusal, Refusal::Unsupported(_)));
            return;
        }
        if self.bytes.one_in(2) {
            unless_injected(self.rig.pool.trim(0));
        }
        let info = |rig: &Rig, addr| rig.pool.block_containing(addr).unwrap();
        let before: Vec<_> = self.live.iter().map(|live| info(&self.rig, live.block.addr())).collect();
        self.rig = self.rig.restart(self.rig.pool.platform().budget().limit());
        self.rig.pool.start().unwrap();
        self.rig.pool.keep_journal(true);
        let list = Inventory::new(&list).unwrap();
        let restored =
            std::iter::repeat_with(|| self.rig.pool.restore(&list)).find_map(unless_injected).unwrap();
        assert_eq!(
            (restored.blocks, restored.lost_blocks, restored.lost_retired_ranges),
            (before.len() as u64, 0, 0)
        );
        for (live, old) in self.live.iter_mut().zip(before) {
            let new = info(&self.rig, old.block.addr());
            assert_eq!((new.size, new.len, new.addressed), (old.size, old.len, old.addressed));
            (live.block, live.stream, live.set) = (new.block, None, None);
            (live.allows_undeclared, live.has_undeclared) = (false, false);
        }
        self.freed.clear();
        self.edges.clear();
        self.restarts += 1;
    }

    /// A block for `request`, if the pool has one ready. Either way it must call nothing.
    fn allocate_at_once(&mut self, request: Request) -> Option<Block> {
        let costs = |rig: &Rig| (rig.calls(), rig.pool.stats().table_bytes);
        let (before, served) = (costs(&self.rig), self.rig.pool.try_allocate(request));
        assert_eq!(costs(&self.rig), before);
        assert!(matches!(served, Ok(_) | Err(Refusal::WouldBlock | Refusal::Unsupported(_))), "{served:?}");
        served.ok().map(|block| self.rig.accept(block, request))
    }

    /// The bytes of the pages or segments that have bad memory.
    fn bad_pages(&self) -> u64 {
        let machine = self.rig.device.machine();
        machine.touched(machine.bad.iter().copied())
    }

    /// Uses a block on `stream`, has another stream wait for that, and withdraws the use: before the free or after it.
    fn withdraw(&mut self, index: usize, stream: Stream) {
        let (block, other) = (self.live[index].block, self.stream());
        let waiter = self.live[index].stream.filter(|_| !self.bytes.one_in(4)).unwrap_or(other);
        self.rig.pool.use_on(block, stream).unwrap();
        self.live[index].is_shared = true;
        self.launch(stream, &self.live[index]);
        if self.bytes.one_in(2) {
            self.free(index);
            self.rig.try_allocate(1).into_iter().for_each(|small| self.rig.free(small));
        }
        self.rig.device.machine().order(waiter.handle, stream.handle);
        let withdrawn = self.rig.pool.withdraw_use(block.addr(), stream, waiter);
        assert!(withdrawn.is_ok() || !self.rig.pool.owns(block.addr()));
    }

    /// Allocates in a set while nothing is being captured.
    fn allocate_in_set(&mut self, stream: Stream) {
        let (set, number) = self.sets[self.bytes.below(self.sets.len() as u64) as usize];
        self.rig.device.machine().capturing = Some(number);
        self.named_set = Some(set);
        self.allocate(stream);
        (self.named_set, self.rig.device.machine().capturing) = (None, None);
    }

    /// Frees all the blocks of a set, lets another block have their memory, and asks for them again at their addresses.
    fn bring_back(&mut self, stream: Stream) {
        let (set, number) = self.sets[self.bytes.below(self.sets.len() as u64) as usize];
        let mut blocks = Vec::new();
        while let Some(index) = self.live.iter().position(|live| live.set == Some(number)) {
            blocks.push((self.live[index].block.addr(), self.live[index].size));
            self.free(index);
        }
        (self.named_set, self.rig.device.machine().capturing) = (Some(set), Some(number));
        let count = self.live.len();
        self.allocate(stream);
        (self.live.len() > count).then(|| self.free(count));
        for (addr, size) in blocks {
            let stream = Some(self.stream());
            let request = Request::new(size).on(stream).in_set(set).at(addr);
            let block = match self.rig.try_allocate(request) {
                Err(Error::Refused(Refusal::NoRoom)) if self.bad_pages() > 0 => continue,
                result => unless_injected(result),
            };
            let Some(block) = block else { continue };
            assert_eq!(block.addr(), addr);
            let (len, set) = (self.len_for(size), Some(number));
            let (allows_undeclared, has_undeclared) = (false, false);
            self.live.push(Live {
                block,
                size,
                len,
                is_shared: false,
                stream,
                addressed: false,
                allows_undeclared,
                has_undeclared,
                set,
            });
            let again = self.rig.pool.allocate(request);
            assert!(matches!(again, Err(Error::Refused(Refusal::NoRoom) | Error::Backend(_))), "{again:?}");
        }
        (self.named_set, self.rig.device.machine().capturing) = (None, None);
    }

    /// Captures a graph on `stream`, into a new set or an old one. It keeps some of its blocks, and frees the others.
    fn capture(&mut self, stream: Stream) {
        let pool = self.rig.pool.clone();
        if self.rig.device.properties.kind == MemoryKind::Fixed || !self.rig.can(Capabilities::FENCES) {
            return;
        }
        if self.sets.is_empty() || self.bytes.one_in(2) {
            self.sets.push((
                pool.create_private_set().unwrap(),
                self.rig.calls() as u64 + (self.bytes.0.len() << 32) as u64,
            ));
        }
        let (set, number) = self.sets[self.bytes.below(self.sets.len() as u64) as usize];
        let is_named = self.bytes.one_in(2);
        let begun = if is_named { pool.capture_begins() } else { pool.begin_capture(stream, set) };
        if unless_injected(begun).is_none() {
            return;
        }
        self.named_set = is_named.then_some(set);
        let (first, calls) = (self.live.len(), self.rig.calls());
        self.rig.device.machine().capturing = Some(number);
        for _ in 0..self.bytes.below(12) {
            if self.live.len() > first && self.bytes.one_in(2) {
                let index = first + self.bytes.below((self.live.len() - first) as u64) as usize;
                let block = self.live.swap_remove(index).block;
                self.rig.free(block);
            } else {
                self.allocate(stream);
            }
            self.compare();
        }
        (self.named_set, self.rig.device.machine().capturing) = (None, None);
        let machine = self.rig.device.machine();
        let disturbs = |call: &&str| {
            [
                "record",
                "query",
                "wait",
                "quiesce",
                "unmap",
                "move_page",
                "free_segment",
                "fill",
                "fill_on",
                "read",
            ]
            .contains(call)
        };
        assert!(!machine.calls[calls..].iter().any(disturbs), "{:?}", &machine.calls[calls..]);
        drop(machine);
        if is_named { pool.capture_ended() } else { pool.end_capture(stream) }.unwrap();
    }

    fn release_set(&mut self) {
        let (set, number) = self.sets.remove(0);
        self.rig.pool.release_private_set(set).unwrap();
        self.rig.device.machine().captured.retain(|&(_, owner)| owner != number);
        if self.bytes.one_in(2) {
            (0..STREAMS).for_each(|stream| self.rig.device.machine().synchronize(stream));
            return self.rig.pool.all_streams_finished();
        }
        while unless_injected(self.rig.pool.trim(u64::MAX)).is_none() {}
    }

    /// Allocates twice while `stream` is stalled, and so may be refused.
    fn stall(&mut self, stream: Stream) {
        let promises = std::mem::replace(&mut self.promises, false);
        self.rig.device.machine().stalled.insert(stream.handle);
        for _ in 0..2 {
            let other = self.stream();
            self.allocate(other);
        }
        self.rig.device.machine().stalled.clear();
        self.promises = promises;
    }

    fn allocate(&mut self, stream: Stream) {
        let (size, addressed) = (self.bytes.size(), self.bytes.one_in(2));
        let set = self.rig.device.machine().capturing;
        let stream = (set.is_some() || !self.bytes.one_in(6)).then_some(stream);
        let align = if self.bytes.one_in(5) { 1 << self.bytes.below(19) } else { 1 };
        let mut request =
            Request::new(size).on(stream).align(align).addressed(addressed).in_set(self.named_set);
        if let Some(old) = self.freed.last().filter(|_| self.bytes.one_in(8)) {
            request = request.hint(old.addr());
        }
        let is_own =
            set.is_none() && self.rig.device.properties.kind != MemoryKind::Fixed && self.bytes.one_in(12);
        let is_declared = stream.is_none() && self.bytes.one_in(3);
        let request = if is_declared { request.declared() } else { request }.own_pages(is_own);
        let allows_undeclared = self.rig.can(Capabilities::FENCES)
            && !self.rig.can(Capabilities::CPU_ACCESS)
            && !is_declared
            && set.is_none()
            && (stream.is_none() || self.rig.pool.config().undeclared_uses);
        let started = self.rig.device.machine().clock;
        let at_once = (self.is_firmware && self.bytes.one_in(3)).then(|| self.allocate_at_once(request));
        let allocated = at_once.flatten().map_or_else(|| self.rig.try_allocate(request), Ok);
        assert!(self.rig.device.machine().clock - started <= self.rig.pool.config().timeout);
        match allocated {
            Err(Error::OutOfMemory(_)) => {
                let spans = self.live.iter().map(|live| (live.block.addr(), live.block.addr() + live.len));
                // What a set has freed is still its own.
                let is_kept = |it: &Extent| {
                    it.set.is_some() && matches!(it.kind, ExtentKind::Free | ExtentKind::Pending)
                };
                // So are a live block's red zones.
                let is_zone = |it: &Extent| {
                    let story = self.rig.pool.story_of(it.range.addr);
                    it.kind == ExtentKind::Pending && story.is_some_and(|story| story.freed.is_none())
                };
                let kept = self
                    .rig
                    .extents()
                    .into_iter()
                    .filter(|it| is_kept(it) || is_zone(it))
                    .map(|it| (it.range.addr, it.range.end()))
                    .collect::<Vec<_>>();
                let bad = self.rig.device.machine().bad.clone();
                let touched = self.rig.device.machine().touched(spans.chain(kept).chain(bad));
                let needed = touched + self.len_for(size).next_multiple_of(PAGE);
                assert!(
                    !self.promises || set.is_some() || needed > CAPACITY,
                    "{size} bytes would have fitted"
                );
            }
            result => {
                let Some(block) = unless_injected(result) else { return };
                assert_eq!(block.addr() % align, 0);
                assert!(!self.is_large(size) || block.addr() % self.rig.device.properties.page_size == 0);
                let len = self.len_for(size).next_multiple_of(if is_own { PAGE } else { 1 });
                let live = Live {
                    block,
                    size,
                    len,
                    is_shared: false,
                    stream,
                    addressed,
                    allows_undeclared,
                    has_undeclared: false,
                    set,
                };
                // A block that is never worked on must still not let go of its earlier owners' work.
                stream
                    .filter(|_| !self.bytes.one_in(4))
                    .into_iter()
                    .for_each(|stream| self.launch(stream, &live));
                self.live.push(live);
            }
        }
    }

    fn free(&mut self, index: usize) {
        let live = self.live.swap_remove(index);
        let mut after = After::OwnStream;
        if self.bytes.one_in(4) && !live.has_undeclared {
            let (other, own) = (self.stream(), live.stream.map(|own| own.handle));
            let mut machine = self.rig.device.machine();
            let worked_on = own.filter(|&own| machine.has_worked_on(own, live.block.addr()));
            if self.bytes.one_in(2) {
                worked_on.into_iter().for_each(|own| machine.synchronize(own));
                after = After::Nothing;
            } else {
                worked_on.into_iter().for_each(|own| machine.order(other.handle, own));
                drop(machine);
                self.launch(other, &live);
                after = After::Stream(other);
            }
        }
        self.rig.disown(live.block);
        match live.addressed {
            true => self.rig.pool.free_address(live.block.addr(), after).unwrap(),
            false => self.rig.pool.free_after(live.block, after).unwrap(),
        }
        self.freed.push(live.block);
        self.freed.drain(..self.freed.len().saturating_sub(8));
    }

    fn resize(&mut self, index: usize) {
        let Live { block, size: old, len, is_shared, stream, set, .. } = self.live[index];
        if set.is_some() && !self.sets.is_empty() {
            return;
        }
        let (size, start) = (self.bytes.size(), block.addr());
        let (old_end, end) =
            [old, size].map(|size| start + size + self.rig.device.properties.tail_padding).into();
        self.rig.device.machine().live.insert(start, end.min(old_end));
        let slack_end = start + len;
        let resized = match self.rig.pool.resize(block, size) {
            Err(Error::OutOfMemory(_) | Error::Refused(Refusal::NoRoom)) if size > old => false,
            result => unless_injected(result).is_some(),
        };
        if resized && end > slack_end {
            self.rig.hand_out(slack_end, end, Request::new(size).on(stream));
            self.rig.device.machine().live.remove(&slack_end);
        }
        self.rig.device.machine().live.insert(start, if resized { end } else { old_end });
        if resized {
            let is_stitched =
                self.rig.device.machine().aliases.iter().any(|(&from, &(to, _))| (from..to).contains(&start));
            let kept = match self.len_for(size) {
                _ if is_shared || self.rig.pool.story_of(start).is_some() => len,
                needed if is_stitched => needed.next_multiple_of(4096).min(len),
                _ => 0,
            };
            let len = self.len_for(size).max(kept);
            (self.live[index].size, self.live[index].len) = (size, len);
        }
    }

    fn sleep(&mut self) {
        let live = std::mem::take(&mut self.rig.device.machine().live);
        let captured = std::mem::take(&mut self.rig.device.machine().captured);
        if unless_injected(self.rig.pool.suspend(|| Ok(()))).is_some() {
            self.follow_journal();
            let used = self.rig.device.machine().used;
            assert_eq!((used, self.edges.len()), (self.bad_pages(), 0));
        }
        let freed =
            self.pick().filter(|_| self.rig.pool.is_suspended()).map(|index| self.live.swap_remove(index));
        freed.iter().for_each(|live| self.rig.pool.free(live.block).unwrap());
        self.rig.pool.check().unwrap();
        while self.rig.pool.is_suspended() {
            unless_injected(self.rig.pool.resume(|| Ok(())));
        }
        self.rig.device.machine().live = live;
        self.rig.device.machine().captured = captured;
        freed.iter().for_each(|live| self.rig.disown(live.block));
    }

    fn follow_journal(&mut self) {
        while let Some(change) = self.rig.pool.next_memory_change() {
            let (start, end) = (change.range.addr, change.range.end());
            assert_eq!(self.edges.range(..=start).count().is_multiple_of(2), change.has_come, "{change:?}");
            assert_eq!(self.edges.range(start + 1..end).next(), None, "{change:?}");
            for edge in [start, end] {
                _ = self.edges.remove(&edge) || self.edges.insert(edge);
            }
        }
    }

    fn compare(&mut self) {
        self.follow_journal();
        assert!(
            self.rig.memory().iter().flat_map(|run| [run.addr, run.end()]).eq(self.edges.iter().copied())
        );
        self.longest_page =
            self.rig.device.machine().page_lengths().into_iter().fold(self.longest_page, u64::max);
        self.rig.pool.check().unwrap();
        let (stats, extents) = (self.rig.pool.stats(), self.rig.extents());
        assert_eq!(stats.live_bytes, self.live.iter().map(|live| live.size).sum::<u64>());
        assert_eq!(stats.live_blocks, self.live.len() as u64);
        for live in &self.live {
            let set = self.sets.iter().find(|&&(_, number)| Some(number) == live.set).map(|&(set, _)| set);
            let extent = extents.iter().rfind(|extent| extent.range.addr == live.block.addr());
            assert_eq!(extent.map(|extent| extent.set), Some(set));
        }
        let bytes = |kind| {
            extents.iter().filter(|extent| extent.kind == kind).map(|extent| extent.range.len).sum::<u64>()
        };
        let in_blocks =
            extents.iter().filter(|it| matches!(it.kind, ExtentKind::Live(_))).map(|it| it.range.len);
        let red_zones = stats.block_bytes - in_blocks.sum::<u64>();
        assert!(red_zones == 0 || self.rig.pool.check_level() != Check::Off);
        assert_eq!(bytes(ExtentKind::Pending), stats.pending_bytes + red_zones);
        assert_eq!(self.rig.findings(), []);
        assert_eq!(bytes(ExtentKind::Retired), stats.retired_bytes);
        let bad = self.rig.device.machine().bad.iter().map(|(start, end)| end - start).sum::<u64>();
        assert_eq!(stats.retired_bytes + stats.retiring_bytes, bad);
        let backed = bytes(ExtentKind::Free) + stats.pending_bytes + stats.block_bytes + stats.retired_bytes;
        assert_eq!(
            backed + bytes(ExtentKind::Unbacked) + bytes(ExtentKind::Aliased),
            bytes(ExtentKind::Region)
        );
        assert!(
            stats.peak_held_bytes <= CAPACITY && stats.held_bytes == self.rig.pool.platform().budget().held()
        );
        let machine = self.rig.device.machine();
        assert!(machine.skew != 0 || backed == stats.held_bytes);
        if self.rig.device.properties.kind != MemoryKind::Fixed {
            assert_eq!(stats.held_bytes, machine.used);
            assert_eq!(stats.pages_taken - stats.pages_returned, machine.page_lengths().len() as u64);
            assert_eq!(stats.peak_budget_bytes, stats.peak_held_bytes);
            assert!(machine.live.iter().all(|(&start, &end)| machine.is_backed(start, end)));
            assert!(machine.captured.iter().all(|&((start, end), _)| machine.is_backed(start, end)));
            assert_eq!(stats.view_bytes, machine.aliases.iter().map(|(start, (end, _))| end - start).sum());
        }
    }

    fn finish(mut self) -> Outcome {
        self.rig.device.machine().failing_call = None;
        while !self.live.is_empty() {
            self.free(0);
        }
        while !self.sets.is_empty() {
            self.release_set();
        }
        let stats = self.rig.pool.stats();
        if stats.retired_bytes + stats.retiring_bytes > 0 {
            self.rig.pool.trim(0).unwrap();
            let is_fixed = self.rig.device.properties.kind == MemoryKind::Fixed;
            assert_eq!(self.rig.held(), if is_fixed { CAPACITY } else { self.bad_pages() });
            assert_eq!(self.rig.pool.stats().retiring_bytes, 0);
        } else if self.rig.device.properties.kind == MemoryKind::Fixed {
            let whole = FIXED
                .map(|range| self.rig.allocate(range.len - self.rig.device.properties.tail_padding).addr());
            assert_eq!(BTreeSet::from(whole), FIXED.iter().map(|range| range.addr).collect());
        } else {
            self.rig.pool.trim(0).unwrap();
            assert_eq!((self.rig.held(), self.rig.pool.stats().view_bytes), (0, 0));
        }
        let config = self.rig.pool.config();
        let is_default = config.page_size.is_none() && !config.large_pages;
        let has_grown_pages = is_default && self.longest_page > self.rig.device.page;
        let queued_fills = self.rig.device.machine().count("fill_on");
        let samples = (0..).map_while(|index| self.rig.pool.sample(index)).count();
        self.rig.finish();
        Outcome { stats, has_grown_pages, restarts: self.restarts, queued_fills, samples }
    }
}
