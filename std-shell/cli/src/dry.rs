//! A device that hands out addresses and nothing else, so that a trace of any size runs anywhere.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use couloir::backend::{Backend, Capabilities, Driver, Fault, Fence, MemoryKind, MoveFault, Properties};
use couloir::{DriverError, Range, Stream};

type Done<T = ()> = Result<T, Fault<DriverError>>;

/// Far from 0, and a multiple of every page size.
const FIRST_ADDRESS: u64 = 1 << 44;

/// The dry backend: pages from 2 MiB that can be stitched, and fences that pass only when they are waited for. Give it to
/// [`couloir::Pool::with_driver`], with the device's capacity as the limit.
pub struct Dry {
    properties: Properties,
    next: AtomicU64,
    long_pages: LongPages,
}

/// Where the pages longer than the smallest are, which a walk of the pool does not show.
#[derive(Clone, Default)]
pub(crate) struct LongPages(Arc<Mutex<BTreeMap<u64, Range>>>);

impl LongPages {
    fn by_address(&self) -> MutexGuard<'_, BTreeMap<u64, Range>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The one that has bytes on both sides of `addr`.
    pub(crate) fn across(&self, addr: u64) -> Option<Range> {
        self.by_address().range(..addr).next_back().map(|(_, &page)| page).filter(|page| addr < page.end())
    }
}

impl Dry {
    /// A device with this kind of memory, whose blocks own `tail_padding` more bytes (32 on most Ascend chips).
    #[must_use]
    pub fn new(kind: MemoryKind, tail_padding: u64) -> Self {
        let mut properties = Properties::new(kind);
        properties.capabilities = Capabilities::MOVE | Capabilities::ALIAS | Capabilities::FENCES;
        properties.tail_padding = tail_padding;
        properties.reservation = 128 << 30;
        // Keeps a size from a damaged trace from mapping pages for hours.
        properties.largest_region = 16 << 40;
        Self { properties, next: AtomicU64::new(FIRST_ADDRESS), long_pages: LongPages::default() }
    }

    pub(crate) fn long_pages(&self) -> LongPages {
        self.long_pages.clone()
    }

    fn note(&self, page: Range, is_mapped: bool) {
        if page.len > self.properties.page_size {
            let mut pages = self.long_pages.by_address();
            _ = if is_mapped { pages.insert(page.addr, page) } else { pages.remove(&page.addr) };
        }
    }
}

impl Backend for Dry {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        self.properties
    }

    fn allocate_segment(&self, len: u64) -> Done<u64> {
        self.reserve(len)
    }

    fn free_segment(&self, _: Range) -> Done {
        Ok(())
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        self.next.fetch_update(Relaxed, Relaxed, |next| next.checked_add(len)).map_err(|_| Fault::Exhausted)
    }

    fn release(&self, _: Range) -> Done {
        Ok(())
    }

    fn map(&self, page: Range) -> Done {
        self.note(page, true);
        Ok(())
    }

    fn unmap(&self, page: Range) -> Done {
        self.note(page, false);
        Ok(())
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        self.note(from, false);
        self.note(Range::new(to, from.len), true);
        Ok(())
    }

    fn alias(&self, _: Range, _: u64) -> Done {
        Ok(())
    }

    fn unalias(&self, _: Range) -> Done {
        Ok(())
    }

    fn record(&self, _: Stream) -> Done<Fence> {
        Ok(Fence(0))
    }

    fn query(&self, _: Fence) -> Done<bool> {
        Ok(false)
    }

    fn wait(&self, _: Fence, _: Duration) -> Done<bool> {
        Ok(true)
    }
}

// SAFETY: it is not host memory, and its streams are only numbers.
unsafe impl Driver for Dry {
    fn name(&self) -> &'static str {
        "dry"
    }
}
