//! How long the driver's calls take, on as many pages as a pool has, and of its sizes, while the device is at work.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use couloir::acl::{Ascend, Runtime};
use couloir::{BackendKind, Config, Mode, Pool, Request, format_size};

use super::checks::Verdict;
use super::report::{Report, Timing};
use crate::commands::Failure;

const MIB: u64 = 1 << 20;
/// The shortest page, the longest that blocks share, and the longest of all, each with how many to take.
const PAGES: [(u64, u64); 3] = [(2 * MIB, 256), (32 * MIB, 64), (1024 * MIB, 3)];
/// A view needs two idle pages with a live one between.
const FEWEST_PAGES: u64 = 3;
/// Others may be using the device, so the timing takes only this share of its free memory.
const FREE_SHARE: u64 = 8;
const FENCES: usize = 64;
/// Each round of the other thread's work fills so many bytes so often.
const WORK: (u64, u8) = (256 * MIB, 8);

pub(super) fn report(report: &mut Report, config: &Config, device: u32) -> Result<(), Failure> {
    let mut timings = Vec::new();
    report.section(&format!("Device {device} under queued work"))?;
    report.check("timing", || {
        let ascend = Ascend::new(config)?;
        let room = ascend.runtime().memory_info(device)?.free / FREE_SHARE;
        if room < FEWEST_PAGES * PAGES[0].0 {
            return Ok(Verdict::Skipped(format!("it takes no more than {}", format_size(room)).into()));
        }
        let timed = while_busy(&ascend, device, WORK.0.min(room / 8), || {
            time_fences(&ascend, device, &mut timings)?;
            let mut fitting = PAGES.into_iter().map(|(page, count)| (page, count.min(room / 4 * 3 / page)));
            fitting.try_for_each(|(page, count)| time_pages(config, device, page, count, &mut timings))
        });
        match timed {
            // A quota does not show in the free memory.
            Err(error @ couloir::Error::OutOfMemory(_)) => {
                Ok(Verdict::Skipped(format!("the rest, since {error}").into()))
            }
            timed => Ok(timed.map(|()| Verdict::Passed)?),
        }
    })?;
    report.timings(&timings)
}

/// Runs `measure` while another thread keeps a stream filling `len` bytes.
fn while_busy(
    ascend: &Ascend,
    device: u32,
    len: u64,
    measure: impl FnOnce() -> couloir::Result<()>,
) -> couloir::Result<()> {
    let stream = ascend.runtime().create_stream(device)?;
    let buffer = ascend.device_buffer::<u8>(len as usize, &stream)?;
    let (addr, is_done) = (buffer.addr_on(&stream)?, AtomicBool::new(false));
    // SAFETY: the range is the buffer's, which nothing else uses.
    let queue = || (0..WORK.1).try_for_each(|byte| unsafe { ascend.fill_on(addr, byte, len, &stream) });
    queue()?;
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                stream.synchronize().and_then(|()| queue())?;
            }
            stream.synchronize()
        });
        let measured = measure();
        is_done.store(true, Relaxed);
        measured.and(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Adds the calls of `work` whose names have one of these `words`, which leaves out those of the other thread.
fn timed<T>(
    runtime: Runtime,
    (page_bytes, step, words): (Option<u64>, &'static str, &[&str]),
    timings: &mut Vec<Timing>,
    work: impl FnOnce() -> couloir::Result<T>,
) -> couloir::Result<T> {
    let (result, times) = runtime.time_calls(work);
    let wanted = times.into_iter().filter(|time| words.iter().any(|word| time.call.contains(word)));
    timings.extend(wanted.map(|time| Timing { page_bytes, step, time }));
    result
}

fn time_fences(ascend: &Ascend, device: u32, timings: &mut Vec<Timing>) -> couloir::Result<()> {
    let stream = ascend.runtime().create_stream(device)?;
    let (mut buffer, mut bytes) =
        (ascend.device_buffer::<u8>(4096, &stream)?, ascend.pinned_buffer::<u8>(4096)?);
    timed(ascend.runtime(), (None, "fence", &["Event"]), timings, || {
        for _ in 0..FENCES {
            let upload = buffer.upload(bytes, &stream)?;
            upload.is_done()?;
            bytes = upload.wait()?;
        }
        Ok(())
    })
}

/// Takes `count` pages, makes one block of every other, and gives them all back.
fn time_pages(
    config: &Config,
    device: u32,
    page: u64,
    count: u64,
    timings: &mut Vec<Timing>,
) -> couloir::Result<()> {
    const OF_MEMORY: &[&str] = &["Malloc", "Free", "apMem", "MemAddress"];
    if count < FEWEST_PAGES {
        return Ok(());
    }
    let mut config = config.clone();
    (config.backend, config.device, config.mode) = (Some(BackendKind::Acl), Some(device), Some(Mode::Tight));
    (config.page_size, config.limit, config.tail_padding) = (Some(page), Some(count * page), false);
    let (pool, runtime) = (Pool::open(&config)?, Runtime::load(config.acl_lib.as_deref())?);
    let buffer = |size| pool.buffer(Request::new(size).declared());
    let step = |name| (Some(page), name, OF_MEMORY);

    let all = timed(runtime, step("grow"), timings, || {
        (0..count).map(|_| buffer(page)).collect::<Result<Vec<_>, _>>()
    })?;
    let kept: Vec<_> = all.into_iter().skip(1).step_by(2).collect();
    let joined = timed(runtime, step("reuse"), timings, || buffer((count - kept.len() as u64) * page))?;
    drop((kept, joined));
    timed(runtime, step("release"), timings, || pool.close())
}
