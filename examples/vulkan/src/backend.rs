//! Vulkan as a pool's backend. This file is all that couloir needs to know of a device.
//!
//! | couloir | Vulkan |
//! |---|---|
//! | a reservation of addresses | a sparse buffer |
//! | a page | one allocation of device memory, bound to a part of such a buffer |
//! | a second mapping | the same memory, bound to a part of another |
//! | a fence | a value of a timeline semaphore |

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ash::prelude::VkResult;
use ash::vk;
use couloir::backend::{Backend, Capabilities, Driver, Fault, Fence, MemoryKind, MoveFault, Properties};
use couloir::{DriverError, Range, Stream};

use crate::gpu::Gpu;
use crate::queue::{Point, Queue};
use crate::shader::{ELEMENT, Kernel, Tally};

type Done<T = ()> = Result<T, Fault<DriverError>>;

/// That of most GPUs. A driver on the CPU allows less, which would make any pool look good.
const SMALLEST_PAGE: u64 = 64 << 10;
/// The share of the device's sparse addresses that the pool reserves at a time, which leaves the rest for views.
const RESERVATION_SHARE: u64 = 8;
/// Every device can make a buffer of this size.
const LARGEST_BUFFER: u64 = 1 << 30;

/// The pool gets one clone, and the program keeps another for its launches.
#[derive(Clone)]
pub struct Sparse {
    gpu: Arc<Gpu>,
    /// What a sparse buffer asks of its memory.
    needs: vk::MemoryRequirements,
    state: Arc<Mutex<State>>,
}

/// Shaders name memory by buffer and offset, so the addresses that the pool sees are made up here.
struct State {
    queue: Queue,
    buffers: BTreeMap<u64, vk::Buffer>,
    pages: BTreeMap<u64, vk::DeviceMemory>,
    next_addr: u64,
    reserved: u64,
}

impl State {
    fn locate(&self, addr: u64) -> (vk::Buffer, u64) {
        let (base, &buffer) = self.buffers.range(..=addr).next_back().expect("the address is reserved");
        (buffer, addr - base)
    }

    /// Puts `memory`, or nothing if it is null, behind `page`.
    fn bind(&mut self, page: Range, memory: vk::DeviceMemory) -> Done {
        let (buffer, offset) = self.locate(page.addr);
        let part = vk::SparseMemoryBind::default().resource_offset(offset).size(page.len).memory(memory);
        // SAFETY: the pool passes whole pages, and only those whose work it has seen finish.
        unsafe { self.queue.bind(buffer, part) }.map_err(fault("vkQueueBindSparse"))
    }
}

impl Sparse {
    pub fn new(gpu: &Arc<Gpu>) -> VkResult<Self> {
        let (sample, needs) = gpu.create_buffer(1, true)?;
        // SAFETY: nothing has used it.
        unsafe { gpu.device.destroy_buffer(sample, None) };
        let (queue, (buffers, pages)) = (Queue::new(gpu.clone())?, Default::default());
        let state = State { queue, buffers, pages, next_addr: LARGEST_BUFFER, reserved: 0 };
        Ok(Self { gpu: gpu.clone(), needs, state: Arc::new(Mutex::new(state)) })
    }

    /// Queues a kernel on all of `block`, and returns how many launches that took.
    ///
    /// # Safety
    /// `block` must be whole elements of a live block.
    pub unsafe fn launch(&self, kernel: Kernel, block: Range, seed: u32) -> VkResult<u32> {
        let (mut state, longest) = (self.lock(), 1 << self.gpu.limits.max_storage_buffer_range.ilog2());
        let (buffer, start) = state.locate(block.addr);
        (0..block.len).step_by(longest as usize).try_fold(0, |count, offset| {
            let part = vk::DescriptorBufferInfo {
                buffer,
                offset: start + offset,
                range: longest.min(block.len - offset),
            };
            // SAFETY: the pool keeps a block's memory until the work that was queued before its free has finished.
            unsafe { state.queue.launch(kernel, part, seed ^ count << 24) }.map(|()| count + 1)
        })
    }

    /// Waits for every launch, and says what the checks have found so far.
    pub fn tally(&self) -> VkResult<Tally> {
        self.lock().queue.tally()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under the lock")
    }

    fn wait_for(&self, point: Point, timeout: Duration) -> Done<bool> {
        point.wait(&self.gpu, timeout).map_err(fault("vkWaitSemaphores"))
    }

    /// Memory and buffers must outlast the bindings that name them.
    fn wait_for_bindings(&self) -> Done {
        let bound = self.lock().queue.bound();
        self.wait_for(bound, Duration::MAX).map(drop)
    }
}

impl Backend for Sparse {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        let (limits, mut properties) = (&self.gpu.limits, Properties::new(MemoryKind::Pages));
        properties.capabilities = Capabilities::FENCES | Capabilities::ALIAS | Capabilities::MOVE;
        properties.page_size = self.needs.alignment.max(SMALLEST_PAGE);
        properties.alignment = limits.min_storage_buffer_offset_alignment.max(ELEMENT);
        properties.reservation = limits.sparse_address_space_size / RESERVATION_SHARE;
        properties.largest_region = LARGEST_BUFFER;
        properties
    }

    fn reserve(&self, len: u64) -> Done<u64> {
        let mut state = self.lock();
        if state.reserved + len > self.gpu.limits.sparse_address_space_size {
            return Err(Fault::Exhausted);
        }
        let (addr, (buffer, _)) =
            (state.next_addr, self.gpu.create_buffer(len, true).map_err(fault("vkCreateBuffer"))?);
        state.buffers.insert(addr, buffer);
        (state.next_addr, state.reserved) = (addr + len, state.reserved + len);
        Ok(addr)
    }

    fn release(&self, reservation: Range) -> Done {
        self.wait_for_bindings()?;
        let mut state = self.lock();
        state.reserved -= reservation.len;
        let buffer = state.buffers.remove(&reservation.addr).expect("the pool releases what it reserved");
        // SAFETY: the pool has seen all work on these addresses finish.
        unsafe { self.gpu.device.destroy_buffer(buffer, None) };
        Ok(())
    }

    fn map(&self, page: Range) -> Done {
        let mut state = self.lock();
        // The shader's counters take one allocation too.
        if state.pages.len() + 1 >= self.gpu.limits.max_memory_allocation_count as usize {
            return Err(Fault::Exhausted);
        }
        let memory =
            self.gpu.allocate(page.len, self.needs.memory_type_bits, vk::MemoryPropertyFlags::DEVICE_LOCAL);
        let memory = memory.map_err(fault("vkAllocateMemory"))?;
        // SAFETY: a binding that fails does not name the memory.
        state.bind(page, memory).inspect_err(|_| unsafe { self.gpu.device.free_memory(memory, None) })?;
        state.pages.insert(page.addr, memory);
        Ok(())
    }

    fn unmap(&self, page: Range) -> Done {
        self.unalias(page)?;
        self.wait_for_bindings()?;
        let memory = self.lock().pages.remove(&page.addr).expect("the pool unmaps what it mapped");
        // SAFETY: the pool has removed the page's other mappings, and has seen its work finish.
        unsafe { self.gpu.device.free_memory(memory, None) };
        Ok(())
    }

    /// Only a pool that does not stitch needs this.
    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        let (mut state, null) = (self.lock(), vk::DeviceMemory::null());
        let (memory, to) = (state.pages[&from.addr], Range::new(to, from.len));
        let moved = state
            .bind(to, memory)
            .and_then(|()| state.bind(from, null).inspect_err(|_| _ = state.bind(to, null)));
        moved.map_err(|fault| MoveFault::new(fault, false))?;
        state.pages.remove(&from.addr);
        state.pages.insert(to.addr, memory);
        Ok(())
    }

    fn alias(&self, page: Range, to: u64) -> Done {
        let mut state = self.lock();
        let memory = state.pages[&page.addr];
        state.bind(Range::new(to, page.len), memory)
    }

    fn unalias(&self, alias: Range) -> Done {
        self.lock().bind(alias, vk::DeviceMemory::null())
    }

    /// Every stream is the one queue.
    fn record(&self, _: Stream) -> Done<Fence> {
        self.lock().queue.submit().map(|point| Fence(point.value)).map_err(fault("vkQueueSubmit"))
    }

    fn query(&self, fence: Fence) -> Done<bool> {
        self.wait(fence, Duration::ZERO)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Done<bool> {
        let point = self.lock().queue.launched_at(fence.0);
        self.wait_for(point, timeout)
    }
}

// SAFETY: this is not host memory, and the fence calls never look at the stream.
unsafe impl Driver for Sparse {
    fn name(&self) -> &'static str {
        "vulkan"
    }
}

/// Tells the pool whether making room could help.
fn fault(call: &'static str) -> impl Fn(vk::Result) -> Fault<DriverError> {
    move |result| match result {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_TOO_MANY_OBJECTS => Fault::Exhausted,
        _ => DriverError::new(call, result.as_raw().into(), "").with_message(result).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without this, a run that finds no mismatch would say nothing.
    #[test]
    fn the_check_sees_through_a_second_mapping_and_finds_other_bytes() {
        let sparse = Sparse::new(&Arc::new(Gpu::open().unwrap())).unwrap();
        let page = sparse.properties().page_size;
        let [home, view] = [(); 2].map(|()| Range::new(sparse.reserve(page).unwrap(), page));
        sparse.map(home).and_then(|()| sparse.alias(home, view.addr)).unwrap();
        let run = |kernel, block, seed| {
            // SAFETY: both ranges are mapped.
            unsafe { sparse.launch(kernel, block, seed) }.and_then(|_| sparse.tally()).unwrap()
        };
        run(Kernel::Fill, home, 1);
        assert_eq!(run(Kernel::Check, view, 1), Tally { checks: 1, mismatches: 0 });
        run(Kernel::Fill, Range::new(view.addr + page - 256, ELEMENT), 2);
        assert_eq!(run(Kernel::Check, home, 1), Tally { checks: 2, mismatches: 1 });
        sparse.unalias(view).and_then(|()| sparse.unmap(home)).unwrap();
        [home, view].into_iter().try_for_each(|reservation| sparse.release(reservation)).unwrap();
    }
}
