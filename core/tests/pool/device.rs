//! A device that keeps vector clocks, and panics as soon as it is used in a way that could corrupt data.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use couloir_core::{
    Backend, Capabilities, Check, Fault, Fence, MemoryInfo, MemoryKind, MoveFault, Properties, Range, Stream,
};

/// For each stream, how many of its pieces of work are covered.
type Clock = BTreeMap<u64, u64>;
/// A start and an end.
type Span = (u64, u64);
type Hook = Arc<dyn Fn(&'static str) + Send + Sync>;
type Done<T = ()> = Result<T, Fault<Injected>>;

const LONGEST_STALL: Duration = Duration::from_secs(1 << 30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Injected(pub(crate) &'static str);

struct Work {
    span: Span,
    /// The same bytes, by the first addresses of their pages.
    homes: Vec<Span>,
    stream: u64,
    tick: u64,
    /// If the pool was not told of it: who may have its bytes all the same, since the program orders that itself.
    heir: Option<Heir>,
}

/// The blocks of one stream, or those that have none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Heir(pub(crate) Option<u64>);

#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) capacity: u64,
    pub(crate) used: u64,
    pub(crate) address_space: u64,
    pub(crate) largest_reservation: u64,
    /// Added to the base of each segment.
    pub(crate) skew: u64,
    pub(crate) calls: Vec<&'static str>,
    /// The index in `calls` of the one that is to fail.
    pub(crate) failing_call: Option<usize>,
    /// How many calls after that one fail too.
    pub(crate) burst: usize,
    /// How long a wait that succeeds takes, and how long all waits have taken.
    pub(crate) wait_time: Duration,
    pub(crate) clock: Duration,
    /// What has been spent of the wait that is to succeed next.
    waited: Duration,
    /// While this is set, unmapped memory is not given back, but counted in `stranded`.
    pub(crate) strands: bool,
    pub(crate) stranded: u64,
    pub(crate) stalled: BTreeSet<u64>,
    pub(crate) destroyed: BTreeSet<u64>,
    pub(crate) hook: Option<Hook>,
    pub(crate) most_fences: usize,
    /// The number of the thread that the test is playing.
    pub(crate) thread: usize,
    /// Start to end, of everything that must stay backed.
    pub(crate) live: BTreeMap<u64, u64>,
    /// What graphs go on using, freed or not, each with the number of its set; and the set that is capturing.
    pub(crate) captured: Vec<(Span, u64)>,
    pub(crate) capturing: Option<u64>,
    /// The answer to every second mapping, if they are refused.
    pub(crate) alias_refusal: Option<Fault<Injected>>,
    /// By start: the end of each second mapping, and the start of its page.
    pub(crate) aliases: BTreeMap<u64, (u64, u64)>,
    /// Memory that has been retired, by the first addresses of its pages.
    pub(crate) bad: Vec<Span>,
    /// Start to end of the bytes that are poison, or will be once queued work has run, likewise.
    poison: BTreeMap<u64, u64>,
    next_address: u64,
    regions: BTreeMap<u64, u64>,
    pages: BTreeMap<u64, u64>,
    fences: BTreeMap<u64, Clock>,
    clocks: BTreeMap<u64, Clock>,
    /// What has run, and what the host has been told has run.
    ran: Clock,
    seen: Clock,
    works: Vec<Work>,
}

fn raise(clock: &mut Clock, to: &Clock) {
    for (&stream, &tick) in to {
        let entry = clock.entry(stream).or_default();
        *entry = tick.max(*entry);
    }
}

fn covers(clock: &Clock, stream: u64, tick: u64) -> bool {
    clock.get(&stream).is_some_and(|&reached| reached >= tick)
}

/// Whether the disjoint spans of `map` touch `start..end`.
fn touches(map: &BTreeMap<u64, u64>, start: u64, end: u64) -> bool {
    map.range(..end).next_back().is_some_and(|(_, &stop)| stop > start)
}

fn overlap(some: &[Span], others: &[Span]) -> bool {
    some.iter().any(|one| others.iter().any(|other| one.0 < other.1 && other.0 < one.1))
}

impl Machine {
    /// Where the bytes of `start..end` are when aliases are followed. A stretch with no alias stays as it is.
    fn homes(&self, mut start: u64, end: u64) -> Vec<Span> {
        let mut homes = Vec::new();
        while let Some((&alias, &(stop, home))) = self.aliases.range(..=start).next_back()
            && start < stop.min(end)
        {
            homes.push((home + (start - alias), home + (stop.min(end) - alias)));
            start = stop;
        }
        homes.extend((start < end).then_some((start, end)));
        homes
    }

    /// The bytes of the pages that these spans touch.
    pub(crate) fn touched(&self, spans: impl Iterator<Item = Span>) -> u64 {
        let homes: Vec<_> = spans.flat_map(|(start, end)| self.homes(start, end)).collect();
        let pages = self.pages.iter().filter(|&(&start, &end)| overlap(&homes, &[(start, end)]));
        pages.map(|(start, end)| end - start).sum()
    }

    /// From now on nobody may be given these bytes, at any address, and their pages may not go.
    pub(crate) fn spoil(&mut self, start: u64, end: u64) {
        self.bad.extend(self.homes(start, end));
        self.bad.sort_unstable();
        self.bad.dedup_by(|high, low| (high.0 <= low.1).then(|| low.1 = low.1.max(high.1)).is_some());
    }

    /// The host has restarted, and knows its fences no more.
    pub(crate) fn forget_fences(&mut self) {
        self.fences.clear();
    }

    pub(crate) fn page_lengths(&self) -> Vec<u64> {
        self.pages.iter().map(|(start, end)| end - start).collect()
    }

    pub(crate) fn reserved_bytes(&self) -> u64 {
        self.regions.iter().map(|(start, end)| end - start).sum()
    }

    pub(crate) fn count(&self, call: &str) -> usize {
        self.calls.iter().filter(|&&made| made == call).count()
    }

    /// Queues work on `stream` that touches `len` bytes at `addr`.
    pub(crate) fn launch(&mut self, stream: u64, addr: u64, len: u64) {
        self.launch_for(None, stream, addr, len);
    }

    pub(crate) fn launch_for(&mut self, heir: Option<Heir>, stream: u64, addr: u64, len: u64) {
        self.overwrite(addr, addr + len);
        let tick = self.clocks.entry(stream).or_default().entry(stream).or_default();
        *tick += 1;
        let tick = *tick;
        self.works.push(Work {
            span: (addr, addr + len),
            homes: self.homes(addr, addr + len),
            stream,
            tick,
            heir,
        });
    }

    /// These bytes are no longer poison.
    pub(crate) fn overwrite(&mut self, start: u64, end: u64) {
        for (start, end) in if self.poison.is_empty() { Vec::new() } else { self.homes(start, end) } {
            while let Some((&low, &high)) =
                self.poison.range(..end).next_back().filter(|(_, high)| **high > start)
            {
                self.poison.remove(&low);
                self.poison.extend([(low, start), (end, high)].into_iter().filter(|(from, to)| from < to));
            }
        }
    }

    pub(crate) fn poison(&mut self, range: Range) {
        self.overwrite(range.addr, range.end());
        self.poison.extend(self.homes(range.addr, range.end()));
    }

    /// The lengths of the runs that make up `range`, each with whether it is poison.
    pub(crate) fn poison_in(&self, range: Range) -> Vec<(u64, bool)> {
        let mut runs = Vec::new();
        for (mut start, end) in self.homes(range.addr, range.end()) {
            while start < end {
                let around = self
                    .poison
                    .range(..=start)
                    .next_back()
                    .map(|(_, &high)| high)
                    .filter(|&high| high > start);
                let stop =
                    around.or(self.poison.range(start..).next().map(|(&low, _)| low)).unwrap_or(end).min(end);
                runs.push((stop - start, around.is_some()));
                start = stop;
            }
        }
        runs
    }

    /// A write to `range`, on `stream` or by the host, disturbs no block, graph or work.
    pub(crate) fn assert_nobodys(&self, range: Range, stream: Option<u64>) {
        let homes = self.homes(range.addr, range.end());
        let mut used =
            self.live.iter().map(|(&start, &end)| (start, end)).chain(self.captured.iter().map(|it| it.0));
        assert!(!used.any(|(start, end)| overlap(&self.homes(start, end), &homes)), "{range:x?} is in use");
        self.assert_no_race(range.addr, range.end(), stream, None, "poisoning");
    }

    /// Whether unfinished work on `stream` was launched on a block at `addr`.
    pub(crate) fn has_worked_on(&self, stream: u64, addr: u64) -> bool {
        self.works.iter().any(|work| work.stream == stream && work.span.0 == addr)
    }

    /// Lets a stream run to its end, unknown to the host.
    pub(crate) fn run(&mut self, stream: u64) {
        raise(&mut self.ran, self.clocks.entry(stream).or_default());
    }

    /// The application waits for a stream.
    pub(crate) fn synchronize(&mut self, stream: u64) {
        let clock = self.clocks.entry(stream).or_default().clone();
        self.see(&clock);
    }

    fn can_finish(&self, clock: &Clock) -> bool {
        clock.iter().all(|(stream, &tick)| !self.stalled.contains(stream) || covers(&self.ran, *stream, tick))
    }

    fn see(&mut self, clock: &Clock) {
        raise(&mut self.ran, clock);
        raise(&mut self.seen, clock);
        self.works.retain(|work| !covers(&self.seen, work.stream, work.tick));
    }

    /// The application makes `stream` wait for `other`.
    pub(crate) fn order(&mut self, stream: u64, other: u64) {
        let clock = self.clocks.entry(other).or_default().clone();
        raise(self.clocks.entry(stream).or_default(), &clock);
    }

    fn assert_no_race(&self, start: u64, end: u64, stream: Option<u64>, heir: Option<Heir>, what: &str) {
        let clock = stream.and_then(|stream| self.clocks.get(&stream));
        let homes = self.homes(start, end);
        for work in self.works.iter().filter(|work| overlap(&work.homes, &homes)) {
            let ordered = clock.is_some_and(|clock| covers(clock, work.stream, work.tick))
                || heir.is_some() && work.heir == heir;
            assert!(ordered, "{what} of {start:#x}..{end:#x} races with work on stream {}", work.stream);
        }
    }

    /// A new owner on `stream`, or on the host, gets `start..end`.
    pub(crate) fn hand_out(&mut self, start: u64, end: u64, stream: Option<u64>, heir: Option<Heir>) {
        assert!(!touches(&self.live, start, end), "{start:#x}..{end:#x} overlaps a live block");
        let homes = self.homes(start, end);
        assert!(!overlap(&homes, &self.bad), "{start:#x}..{end:#x} has bad memory");
        // Two addresses of a page may not share a cache line either.
        let (low, high) = (start / 4096 * 4096, end.checked_next_multiple_of(4096).unwrap_or(end));
        let lines = self.homes(low, high);
        for (&other, &stop) in self.live.iter().filter(|_| !self.aliases.is_empty()) {
            let is_neighbour = other < high && low < stop;
            let ours = if is_neighbour { &homes } else { &lines };
            assert!(
                !overlap(&self.homes(other, stop), ours),
                "{start:#x}..{end:#x} is an alias of {other:#x}"
            );
        }
        for &((from, to), _) in self.captured.iter().filter(|&&(_, set)| Some(set) != self.capturing) {
            assert!(!overlap(&self.homes(from, to), &homes), "{start:#x}..{end:#x} belongs to a graph");
        }
        self.captured.extend(self.capturing.map(|set| ((start, end), set)));
        // A graph can be launched on any stream, so work from before its capture must have finished.
        let is_new_to_graphs = |homes: &[Span]| {
            !self.captured.iter().rev().skip(1).any(|&((from, to), _)| overlap(&self.homes(from, to), homes))
        };
        let may_inherit = self.capturing.is_none() || !is_new_to_graphs(&homes);
        self.assert_no_race(
            start,
            end,
            stream.filter(|_| may_inherit),
            heir.filter(|_| may_inherit),
            "reuse",
        );
        self.live.insert(start, end);
    }

    pub(crate) fn is_backed(&self, start: u64, end: u64) -> bool {
        self.homes(start, end).into_iter().all(|(mut start, end)| {
            while start < end {
                match self.pages.range(..=start).next_back() {
                    Some((_, &stop)) if stop > start => start = stop,
                    _ => return false,
                }
            }
            true
        })
    }

    /// `range` is about to lose its mapping.
    fn assert_unused(&self, range: Range) {
        let span = [(range.addr, range.end())];
        assert!(!touches(&self.live, range.addr, range.end()), "a live block lost its memory: {range:x?}");
        assert!(!self.captured.iter().any(|&(used, _)| overlap(&[used], &span)), "a graph lost {range:x?}");
        assert!(!self.works.iter().any(|work| overlap(&[work.span], &span)), "{range:x?} went under work");
    }

    fn take_away(&mut self, range: Range) {
        assert_eq!(self.pages.remove(&range.addr), Some(range.end()), "not one whole mapping: {range:x?}");
        assert!(
            self.aliases.values().all(|&(_, home)| home != range.addr),
            "{range:x?} went before its alias"
        );
        assert!(!overlap(&[(range.addr, range.end())], &self.bad), "{range:x?} went with bad memory");
        self.assert_unused(range);
        self.assert_no_race(range.addr, range.end(), None, None, "release");
        self.overwrite(range.addr, range.end());
        self.used -= range.len;
    }

    fn put(&mut self, range: Range) {
        assert!(!touches(&self.pages, range.addr, range.end()), "mapped twice: {range:x?}");
        self.pages.insert(range.addr, range.end());
        self.used += range.len;
    }

    fn assert_reserved(&self, range: Range) {
        let region = self.regions.range(..=range.addr).next_back();
        assert!(region.is_some_and(|(_, &end)| end >= range.end()), "not reserved: {range:x?}");
    }

    fn addresses(&mut self, len: u64, unit: u64) -> u64 {
        // Regions touch, so a hole that ran from one into the next would be noticed as such.
        let base = self.next_address.next_multiple_of(unit) + self.skew;
        self.next_address = base + len;
        base
    }

    pub(crate) fn assert_empty(&self) {
        assert_eq!(
            (self.used, self.regions.len(), self.fences.len()),
            (0, 0, 0),
            "bytes, regions and fences leaked"
        );
    }
}

#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) properties: Properties,
    /// The pool's page, into which runs are cut.
    pub(crate) page: u64,
    /// The checks of its pools, and whether it can queue their fills.
    pub(crate) check: (Check, bool),
    machine: Arc<Mutex<Machine>>,
}

impl Device {
    /// It moves pages and has fences.
    pub(crate) fn new(kind: MemoryKind, capacity: u64) -> Self {
        let mut properties = Properties::new(kind);
        properties.capabilities = Capabilities::MOVE | Capabilities::FENCES;
        let machine = Machine {
            capacity,
            address_space: u64::MAX,
            largest_reservation: 1 << 56,
            // Aligned to a backend's page, and to no larger one.
            next_address: (1 << 40) + properties.page_size,
            ..Machine::default()
        };
        Self {
            properties,
            page: properties.page_size,
            check: (Check::Off, true),
            machine: Arc::new(Mutex::new(machine)),
        }
    }

    /// A paged device that can also map a page twice.
    pub(crate) fn aliasing(capacity: u64) -> Self {
        let mut device = Self::new(MemoryKind::Pages, capacity);
        device.properties.capabilities |= Capabilities::ALIAS;
        device
    }

    pub(crate) fn machine(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub(crate) fn call(&self, name: &'static str) -> Done<MutexGuard<'_, Machine>> {
        let hook = self.machine().hook.clone();
        hook.inspect(|hook| hook(name));
        let mut machine = self.machine();
        machine.calls.push(name);
        // After a failed test, let the pool's destructor through instead of panicking twice.
        let fails = |first| (first..=first + machine.burst).contains(&(machine.calls.len() - 1));
        if machine.failing_call.is_some_and(fails) || std::thread::panicking() {
            return Err(Fault::Failed(Injected(name)));
        }
        Ok(machine)
    }

    fn pages_of(&self, range: Range) -> impl Iterator<Item = Range> {
        assert_eq!(self.properties.kind, MemoryKind::Pages);
        let page =
            if self.properties.capabilities.contains(Capabilities::ALIAS) { range.len } else { self.page };
        assert!(range.len == page || self.properties.capabilities.contains(Capabilities::RUNS));
        assert_eq!((range.addr % self.page, range.len % self.page), (0, 0));
        (range.addr..range.end()).step_by(page as usize).map(move |addr| Range::new(addr, page))
    }
}

impl Backend for Device {
    type Error = Injected;

    fn properties(&self) -> Properties {
        self.properties
    }

    fn memory_info(&self) -> Option<MemoryInfo> {
        let machine = self.machine();
        Some(MemoryInfo::new(machine.capacity.saturating_sub(machine.used), machine.capacity))
    }

    fn allocate_segment(&self, len: u64) -> Done<u64> {
        assert_eq!(self.properties.kind, MemoryKind::Segments);
        let mut machine = self.call("allocate_segment")?;
        if len > machine.capacity.saturating_sub(machine.used) {
            return Err(Fault::Exhausted);
        }
        let base = machine.addresses(len, self.properties.alignment);
        machine.put(Range::new(base, len));
        Ok(base)
    }

    fn free_segment(&self, segment: Range) -> Done {
        assert_eq!(self.properties.kind, MemoryKind::Segments);
        self.call("free_segment")?.take_away(segment);
        Ok(())
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        let mut machine = self.call("reserve")?;
        assert!(len <= self.properties.largest_region && len.is_multiple_of(self.properties.page_size));
        if len > machine.largest_reservation.min(machine.address_space) {
            return Err(Fault::Exhausted);
        }
        machine.address_space -= len;
        let base = machine.addresses(len, self.properties.page_size);
        machine.regions.insert(base, base + len);
        Ok(base)
    }

    fn release(&self, reservation: Range) -> Done {
        let mut machine = self.call("release")?;
        assert!(!touches(&machine.pages, reservation.addr, reservation.end()), "released while mapped");
        assert!(
            machine.aliases.range(reservation.addr..reservation.end()).next().is_none(),
            "released with aliases"
        );
        assert_eq!(machine.regions.remove(&reservation.addr), Some(reservation.end()));
        machine.address_space += reservation.len;
        Ok(())
    }

    fn reserve_at(&self, reservation: Range) -> Done {
        let mut machine = self.call("reserve_at")?;
        if machine.regions.get(&reservation.addr) != Some(&reservation.end()) {
            assert!(!touches(&machine.regions, reservation.addr, reservation.end()), "reserved twice");
            machine.regions.insert(reservation.addr, reservation.end());
            machine.address_space -= reservation.len;
            machine.next_address = machine.next_address.max(reservation.end());
        }
        Ok(())
    }

    fn is_mapped(&self, page: Range) -> Done<bool> {
        let machine = self.machine();
        machine.assert_reserved(page);
        Ok(machine.pages.get(&page.addr).inspect(|&&end| assert_eq!(end, page.end())).is_some())
    }

    fn map(&self, pages: Range) -> Done {
        let mut machine = self.call("map")?;
        machine.assert_reserved(pages);
        if pages.len > machine.capacity.saturating_sub(machine.used) {
            return Err(Fault::Exhausted);
        }
        self.pages_of(pages).for_each(|page| machine.put(page));
        Ok(())
    }

    fn unmap(&self, pages: Range) -> Done {
        let mut machine = self.call("unmap")?;
        self.pages_of(pages).for_each(|page| machine.take_away(page));
        if machine.strands {
            (machine.used, machine.stranded) = (machine.used + pages.len, machine.stranded + pages.len);
        }
        Ok(())
    }

    fn release_stranded(&self) -> u64 {
        let machine = &mut *self.machine();
        if !machine.strands {
            machine.used -= std::mem::take(&mut machine.stranded);
        }
        machine.stranded
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<Injected>> {
        assert!(self.properties.capabilities.contains(Capabilities::MOVE) && from.len == self.page);
        let mut machine = self.call("move_page").map_err(|fault| {
            let mut machine = self.machine();
            let source_lost = machine.calls.len().is_multiple_of(2);
            if source_lost {
                machine.take_away(from);
            }
            MoveFault::new(fault, source_lost)
        })?;
        machine.take_away(from);
        machine.assert_reserved(Range::new(to, from.len));
        machine.put(Range::new(to, from.len));
        Ok(())
    }

    fn alias(&self, page: Range, to: u64) -> Done {
        assert!(self.properties.capabilities.contains(Capabilities::ALIAS));
        let (mut machine, end) = (self.call("alias")?, to + page.len);
        assert_eq!(machine.pages.get(&page.addr), Some(&page.end()), "not one whole page: {page:x?}");
        machine.assert_reserved(Range::new(to, page.len));
        let below = machine.aliases.range(..end).next_back();
        assert!(
            below.is_none_or(|(_, &(stop, _))| stop <= to) && !touches(&machine.pages, to, end),
            "mapped twice"
        );
        machine.alias_refusal.clone().map_or(Ok(()), Err)?;
        machine.aliases.insert(to, (end, page.addr));
        Ok(())
    }

    fn unalias(&self, alias: Range) -> Done {
        let mut machine = self.call("unalias")?;
        machine.assert_unused(alias);
        assert_eq!(
            machine.aliases.remove(&alias.addr).map(|(end, _)| end),
            Some(alias.end()),
            "not one alias"
        );
        Ok(())
    }

    fn record(&self, stream: Stream) -> Done<Fence> {
        let mut machine = self.call("record")?;
        assert!(!machine.destroyed.contains(&stream.handle), "recorded on a destroyed stream");
        let (id, clock) =
            (machine.calls.len() as u64, machine.clocks.entry(stream.handle).or_default().clone());
        machine.fences.insert(id, clock);
        machine.most_fences = machine.most_fences.max(machine.fences.len());
        Ok(Fence(id))
    }

    fn query(&self, fence: Fence) -> Done<bool> {
        let mut machine = self.call("query")?;
        let clock = machine.fences[&fence.0].clone();
        let passed = clock.iter().all(|(&stream, &tick)| covers(&machine.ran, stream, tick));
        if passed {
            machine.see(&clock);
        }
        Ok(passed)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Done<bool> {
        let mut machine = self.call("wait")?;
        let clock = machine.fences[&fence.0].clone();
        let rest = machine.wait_time.saturating_sub(machine.waited);
        let passed = machine.can_finish(&clock) && rest <= timeout;
        assert!(
            passed || machine.clock < LONGEST_STALL && timeout < LONGEST_STALL,
            "the wait would never end"
        );
        machine.clock += if passed { rest } else { timeout };
        machine.waited = if passed { Duration::ZERO } else { machine.waited + timeout };
        if passed {
            machine.see(&clock);
        }
        Ok(passed)
    }

    fn quiesce(&self) -> Done {
        let mut machine = self.call("quiesce")?;
        let all = machine.clocks.values().fold(Clock::new(), |mut all, clock| {
            raise(&mut all, clock);
            all
        });
        if !machine.can_finish(&all) {
            return Err(Fault::Failed(Injected("quiesce would never return")));
        }
        machine.see(&all);
        Ok(())
    }

    fn discard(&self, fence: Fence) {
        assert!(self.machine().fences.remove(&fence.0).is_some(), "a fence was discarded twice");
    }
}
