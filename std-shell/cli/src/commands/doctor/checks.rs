//! The self-tests. Each makes a pool of its own and takes a few pages, so they can run beside other work.

use couloir::acl::{Ascend, GraphMemory, MemoryType, Stream};
use couloir::backend::{Capabilities, MemoryKind};
use couloir::{Buffer, Config, Contents, Mode, Pool, Request};

pub(super) enum Verdict {
    Passed,
    Skipped(std::borrow::Cow<'static, str>),
}

pub(super) type Outcome = Result<Verdict, Box<dyn std::error::Error>>;
type Check = fn(&Config) -> Outcome;
type DeviceCheck = fn(&Config, u32) -> Outcome;

pub(super) const OF_ANY_POOL: [(&str, Check); 5] = [
    ("allocate", allocate),
    ("copy", copy),
    ("move a page", move_page),
    ("eager free", eager_free),
    ("suspend and resume", suspend),
];

pub(super) const OF_A_DEVICE: [(&str, DeviceCheck); 6] = [
    ("fence", fence),
    ("default stream", default_stream),
    ("unaligned copy", unaligned_copy),
    ("unmap after a copy", unmap_after_copy),
    ("stitch", stitch),
    ("capture", capture),
];

/// Spans two pages of 2 MiB, with its tail.
pub(super) const BLOCK: u64 = (4 << 20) - 64;

pub(super) fn ensure(holds: bool, otherwise: &'static str) -> Outcome {
    if holds { Ok(Verdict::Passed) } else { Err(otherwise.into()) }
}

/// Bytes that differ from page to page and from seed to seed.
pub(super) fn pattern(len: u64, seed: u64) -> Vec<u8> {
    (0..len).map(|index| ((index + seed) % 251) as u8).collect()
}

fn filled(pool: &Pool, len: u64, seed: u64) -> couloir::Result<Buffer> {
    let mut buffer = pool.buffer(Request::new(len).declared())?;
    buffer.write(0, &pattern(len, seed)).map(|()| buffer)
}

pub(super) fn ensure_holds(buffer: &Buffer, seed: u64) -> Outcome {
    let mut found = vec![0; buffer.size() as usize];
    buffer.read(0, &mut found)?;
    ensure(found == pattern(buffer.size(), seed), "a block does not hold what was written to it")
}

/// Closes the pool, so that a failure to give memory back is reported too.
fn closing(pool: &Pool, verdict: Verdict) -> Outcome {
    Ok(pool.close().map(|()| verdict)?)
}

fn allocate(config: &Config) -> Outcome {
    let pool = Pool::open(config)?;
    let round = || [1, 4096, BLOCK].map(|size| pool.buffer(size)).into_iter().collect::<Result<Vec<_>, _>>();
    ensure(round()?.iter().all(|buffer| buffer.addr() % 64 == 0), "a block is not aligned")?;
    let calls = pool.stats().driver_calls;
    round()?;
    closing(&pool, ensure(pool.stats().driver_calls == calls, "freed memory was not reused")?)
}

fn copy(config: &Config) -> Outcome {
    let pool = Pool::open(config)?;
    let (small, large) = (filled(&pool, 77, 1)?, filled(&pool, BLOCK, 2)?);
    closing(&pool, ensure_holds(&small, 1).and(ensure_holds(&large, 2))?)
}

fn move_page(config: &Config) -> Outcome {
    let mut config = config.clone();
    (config.mode, config.stitch) = (Some(Mode::Tight), Some(false));
    let pool = Pool::open(&config)?;
    if !pool.properties().capabilities.contains(Capabilities::MOVE) {
        return Ok(Verdict::Skipped("this memory cannot move".into()));
    }
    let (freed, kept) = (filled(&pool, BLOCK, 1)?, filled(&pool, BLOCK, 2)?);
    drop(freed);
    let larger = filled(&pool, 2 * BLOCK, 3)?;
    ensure(pool.stats().moves > 0, "the pool grew, and left idle pages where they were")?;
    closing(&pool, ensure_holds(&kept, 2).and(ensure_holds(&larger, 3))?)
}

fn eager_free(config: &Config) -> Outcome {
    let pool = Pool::open(config)?;
    let kept = filled(&pool, 512, 1)?;
    drop(filled(&pool, 8 * BLOCK, 2)?);
    ensure(pool.trim(0)? >= 7 * BLOCK, "idle memory was not given back")?;
    closing(&pool, ensure_holds(&filled(&pool, BLOCK, 3)?, 3).and(ensure_holds(&kept, 1))?)
}

fn suspend(config: &Config) -> Outcome {
    let pool = Pool::open(config)?;
    if pool.properties().kind != MemoryKind::Pages {
        return Ok(Verdict::Skipped("it needs virtual memory".into()));
    }
    let buffer = filled(&pool, BLOCK, 1)?;
    pool.suspend(Contents::Save)?;
    ensure(pool.stats().held_bytes == 0, "a suspended pool still holds memory")?;
    pool.resume()?;
    closing(&pool, ensure_holds(&buffer, 1)?)
}

fn fence(config: &Config, device: u32) -> Outcome {
    let ascend = Ascend::new(config)?;
    hand_over(&ascend, &ascend.runtime().create_stream(device)?)
}

fn default_stream(config: &Config, device: u32) -> Outcome {
    let ascend = Ascend::new(config)?;
    ascend.runtime().set_device(device)?;
    // SAFETY: the default stream lasts as long as the device's default context, which couloir never closes.
    let stream = unsafe { ascend.runtime().adopt_stream(std::ptr::null_mut()) }?;
    hand_over(&ascend, &stream)?;
    drop(ascend.device_buffer::<u8>(BLOCK as usize, &stream)?);
    ensure_trims(ascend.pool(device, MemoryType::Hbm)?)
}

fn ensure_trims(pool: &Pool) -> Outcome {
    pool.trim(0)?;
    ensure(pool.stats().held_bytes == 0, "idle memory was not given back")
}

/// Uploads on one stream and downloads on another, with only a fence between them.
fn hand_over(ascend: &Ascend, first: &Stream) -> Outcome {
    let second = ascend.runtime().create_stream(first.device())?;
    let mut buffer = ascend.device_buffer(BLOCK as usize, first)?;
    // The later rounds record the same events again.
    for seed in 0..3 {
        let sent = pattern(BLOCK, seed);
        let (from, to) = (ascend.pinned_copy(&sent)?, ascend.pinned_buffer(sent.len())?);
        let upload = buffer.upload(from, first)?;
        ensure(*buffer.download(to, &second)?.wait()? == sent, "a stream ran ahead of its fence")?;
        ensure(upload.is_done()?, "a fence that has passed reads as pending")?;
    }
    Ok(Verdict::Passed)
}

/// Queues a copy in each direction, between odd addresses.
fn unaligned_copy(config: &Config, device: u32) -> Outcome {
    const LEN: u64 = 77;
    let ascend = Ascend::new(config)?;
    let stream = ascend.runtime().create_stream(device)?;
    let (from, mut to) =
        (ascend.pinned_copy(&pattern(1 + LEN, 1))?, ascend.pinned_buffer::<u8>(1 + LEN as usize)?);
    let buffer = ascend.device_buffer::<u8>(4096, &stream)?;
    let addr = buffer.addr_on(&stream)?;
    // SAFETY: every range lies in one of the allocator's blocks, and none is read before the wait.
    unsafe {
        ascend.upload_on(from[1..].as_ptr(), addr + 3, LEN, &stream)?;
        ascend.copy_on(addr + 3, addr + 1029, LEN, &stream)?;
        ascend.download_on(addr + 1029, to[1..].as_mut_ptr(), LEN, &stream)?;
    }
    stream.synchronize()?;
    ensure(to[1..] == from[1..], "the bytes did not come back")
}

/// Some chips keep a page busy for a while after the event of a host copy has passed.
fn unmap_after_copy(config: &Config, device: u32) -> Outcome {
    let ascend = Ascend::new(config)?;
    let stream = ascend.runtime().create_stream(device)?;
    let mut buffer = ascend.device_buffer(BLOCK as usize, &stream)?;
    buffer.upload(ascend.pinned_copy(&pattern(BLOCK, 1))?, &stream)?.wait()?;
    drop(buffer);
    ensure_trims(ascend.pool(device, MemoryType::Hbm)?)
}

/// Uses the same pages at home, through a view, and at home again, with nothing between but the stream's order. The device
/// fills and copies each block too, since a copy to or from the host may find its memory without the device's page tables.
fn stitch(config: &Config, device: u32) -> Outcome {
    // The neighbours share pages with the freed blocks, so the stitched one begins and ends in pages that are in use.
    const FREED: usize = 3 << 20;
    const KEPT: usize = 2 << 20;
    const STITCHED: usize = 11 << 19;
    const SIZES: [usize; 7] = [FREED, KEPT, FREED, KEPT, STITCHED, FREED, FREED];

    if config.stitch == Some(false) {
        return Ok(Verdict::Skipped("stitching is turned off".into()));
    }
    let ascend = Ascend::new(config)?;
    let pool = ascend.pool(device, MemoryType::Hbm)?;
    if pool.properties().kind != MemoryKind::Pages {
        return Ok(Verdict::Skipped("it needs virtual memory".into()));
    }
    if !pool.properties().capabilities.contains(Capabilities::ALIAS) {
        return Ok(Verdict::Skipped("this device cannot map a page twice".into()));
    }
    let stream = ascend.runtime().create_stream(device)?;
    // Taking pinned memory can wait for the device, so that comes before any work is queued.
    let sent = ascend.pinned_copy(&pattern((STITCHED + SIZES.len()) as u64, 0))?;
    let mut found =
        SIZES.map(|size| ascend.pinned_buffer::<u8>(size)).into_iter().collect::<Result<Vec<_>, _>>()?;
    let bytes_of = |index: usize| &sent[index..][..SIZES[index]];
    // The device fills a block's first quarter, and copies its third to its second and its first to its last. Those of the
    // stitched block lie in different pages.
    let quarters = |index: usize| [0, 1, 2, 3].map(|nth| nth * SIZES[index] / 4);
    let expected = |index: usize| {
        let [_, len, third, _] = quarters(index);
        let (filled, copied) = (vec![!(index as u8); len], &bytes_of(index)[third..][..len]);
        [&filled, copied, copied, &filled].concat()
    };
    let write = |index: usize| {
        let addr = ascend.malloc_on(SIZES[index] as u64, &stream)?;
        let [first, second, third, last] = quarters(index).map(|offset| addr + offset as u64);
        // SAFETY: every range lies in the allocator's blocks, and nothing writes to `sent`.
        unsafe {
            ascend.upload_on(bytes_of(index).as_ptr(), addr, SIZES[index] as u64, &stream)?;
            ascend.fill_on(first, !(index as u8), second - first, &stream)?;
            ascend.copy_on(third, second, second - first, &stream)?;
            ascend.copy_on(first, last, second - first, &stream).map(|()| addr)
        }
    };
    let mut read_and_free = |index: usize, addr: u64| {
        // SAFETY: both ranges lie in the allocator's blocks, and `found` is not read before the wait.
        unsafe { ascend.download_on(addr, found[index].as_mut_ptr(), SIZES[index] as u64, &stream) }?;
        ascend.free_on(addr, &stream)
    };

    let homes = [write(0)?, write(1)?, write(2)?, write(3)?];
    read_and_free(0, homes[0])?;
    read_and_free(2, homes[2])?;
    read_and_free(4, write(4)?)?;
    let again = [write(5)?, write(6)?];
    for (index, addr) in [(5, again[0]), (6, again[1]), (1, homes[1]), (3, homes[3])] {
        read_and_free(index, addr)?;
    }
    let stats = pool.stats();
    stream.synchronize()?;

    ensure(stats.stitched_bytes >= STITCHED as u64, "the pool did not stitch its idle pages")?;
    ensure(again.iter().all(|addr| homes.contains(addr)), "the first addresses were not used again")?;
    ensure(stats.host_waits == 0, "the host waited for queued work")?;
    let is_intact = found.iter().enumerate().all(|(index, found)| **found == *expected(index));
    ensure(is_intact, "bytes were lost in a page with two addresses: set COULOIR_STITCH=0")?;
    ensure_trims(pool)
}

/// Captures two copies through a temporary, for which the pool has to grow, and replays them.
fn capture(config: &Config, device: u32) -> Outcome {
    let ascend = Ascend::new(config)?;
    if ascend.runtime().missing_calls().contains(&"aclmdlRICaptureBegin") {
        return Ok(Verdict::Skipped("this release cannot capture graphs".into()));
    }
    let stream = ascend.runtime().create_stream(device)?;
    let buffer = || ascend.device_buffer::<u8>(4096, &stream);
    let (mut input, mut output) = (buffer()?, buffer()?);
    let capture = match GraphMemory::new(ascend.pool(device, MemoryType::Hbm)?)?.capture(&stream) {
        Err(couloir::Error::Driver(error)) if error.name.ends_with("NOT_SUPPORT") => {
            return Ok(Verdict::Skipped("this device cannot capture graphs".into()));
        }
        capture => capture?,
    };
    let mut temporary = buffer()?;
    temporary.copy_from(&input, &stream)?;
    output.copy_from(&temporary, &stream)?;
    drop(temporary);
    let graph = capture.finish()?;
    input.write(&pattern(4096, 1))?;
    // SAFETY: the input and output outlive the graph, whose drop waits for it.
    unsafe { graph.launch(&stream) }?;
    ensure(output.to_vec()? == pattern(4096, 1), "a graph did not repeat its copies")
}

pub(super) fn copy_between(config: &Config, device: u32, peer: u32) -> Outcome {
    let ascend = Ascend::new(config)?;
    let (here, there) = (ascend.runtime().create_stream(device)?, ascend.runtime().create_stream(peer)?);
    let sent = pattern(BLOCK, 1);
    let (mut from, mut to) =
        (ascend.device_buffer(sent.len(), &here)?, ascend.device_buffer(sent.len(), &there)?);
    from.write(&sent)?;
    let runtime = ascend.runtime();
    let (copied, calls) = runtime.time_calls(|| to.copy_from(&from, &here));
    copied?;
    ensure(to.to_vec()? == sent, "the other device did not get the bytes")?;
    // A refused grant shows only as a second copy, by way of the host.
    let copies: u64 =
        calls.iter().filter(|time| time.call.starts_with("aclrtMemcpy")).map(|time| time.count).sum();
    let can_be_direct =
        runtime.connect(device, peer)? && !runtime.missing_calls().contains(&"aclrtMemSetAccess");
    if !can_be_direct {
        return Ok(Verdict::Skipped(
            "the bytes arrive through the host, since the devices are not peers".into(),
        ));
    }
    ensure(copies == 1, "the devices are peers, yet the bytes went through the host")
}
