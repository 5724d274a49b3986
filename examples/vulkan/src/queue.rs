//! One asynchronous queue. Launches and bindings each advance a timeline of their own, and the host runs ahead of both.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ash::prelude::VkResult;
use ash::vk;

use crate::gpu::Gpu;
use crate::shader::{Kernel, Shader, Tally};

const LAUNCHES_IN_BATCH: u32 = 64;
/// The host waits rather than get further ahead.
const MOST_BATCHES: usize = 64;

/// A point on a timeline.
#[derive(Clone, Copy)]
pub struct Point {
    timeline: vk::Semaphore,
    pub value: u64,
}

impl Point {
    /// Whether it has been reached within `timeout`.
    pub fn wait(self, gpu: &Gpu, timeout: Duration) -> VkResult<bool> {
        let (timelines, values) = ([self.timeline], [self.value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&timelines).values(&values);
        // SAFETY: a timeline lasts as long as its queue.
        match unsafe { gpu.device.wait_semaphores(&info, timeout.as_nanos().try_into().unwrap_or(u64::MAX)) }
        {
            Err(vk::Result::TIMEOUT) => Ok(false),
            result => result.map(|()| true),
        }
    }
}

type Batch = (vk::CommandBuffer, vk::DescriptorPool);

pub struct Queue {
    gpu: Arc<Gpu>,
    queue: vk::Queue,
    shader: Shader,
    commands: vk::CommandPool,
    /// The latest that have been submitted.
    launched: Point,
    bound: Point,
    /// With how many launches it has.
    recording: Option<(Batch, u32)>,
    submitted: VecDeque<(Batch, Point)>,
}

impl Queue {
    pub fn new(gpu: Arc<Gpu>) -> VkResult<Self> {
        let (device, shader) = (&gpu.device, Shader::new(gpu.clone())?);
        let pool =
            vk::CommandPoolCreateInfo::default().flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER);
        // SAFETY: the device has that queue, and timelines are on. Only one `Queue` is made at a time.
        unsafe {
            let start = || {
                let mut kind =
                    vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
                let timeline =
                    device.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None);
                timeline.map(|timeline| Point { timeline, value: 0 })
            };
            let (launched, bound, queue) = (start()?, start()?, device.get_device_queue(gpu.queue_family, 0));
            let commands = device.create_command_pool(&pool.queue_family_index(gpu.queue_family), None)?;
            Ok(Self {
                gpu,
                queue,
                shader,
                commands,
                launched,
                bound,
                recording: None,
                submitted: VecDeque::new(),
            })
        }
    }

    /// # Safety
    /// `block` must be bound, or about to be, and stay so until the launch has run.
    pub unsafe fn launch(
        &mut self,
        kernel: Kernel,
        block: vk::DescriptorBufferInfo,
        seed: u32,
    ) -> VkResult<()> {
        let (batch, count) = self.recording.map_or_else(|| self.begin_batch().map(|batch| (batch, 0)), Ok)?;
        self.recording = Some((batch, count + 1));
        // SAFETY: the batch is recording and has room, and the caller vouches for the block.
        unsafe { self.shader.record(batch, kernel, block, seed) }?;
        if count + 1 == LAUNCHES_IN_BATCH { self.submit().map(drop) } else { Ok(()) }
    }

    /// Submits the launches so far, to run after the bindings so far. Returns the point at which they have finished.
    pub fn submit(&mut self) -> VkResult<Point> {
        let Some((batch, _)) = self.recording.take() else { return Ok(self.launched) };
        let (commands, after, done) = ([batch.0], [self.bound.timeline], [self.launched.timeline]);
        let (after_value, done_value) = ([self.bound.value], [self.launched.value + 1]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&after_value)
            .signal_semaphore_values(&done_value);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&after)
            .wait_dst_stage_mask(&[vk::PipelineStageFlags::COMPUTE_SHADER])
            .command_buffers(&commands)
            .signal_semaphores(&done);
        // SAFETY: the batch is recording, and `&mut self` is the queue's lock.
        unsafe {
            self.gpu.device.end_command_buffer(batch.0)?;
            self.gpu.device.queue_submit(self.queue, &[info.push_next(&mut values)], vk::Fence::null())?;
        }
        self.launched.value += 1;
        self.submitted.push_back((batch, self.launched));
        Ok(self.launched)
    }

    /// The point that [`submit`](Self::submit) returned with this value.
    pub fn launched_at(&self, value: u64) -> Point {
        Point { value, ..self.launched }
    }

    /// The point at which the bindings so far have been made.
    pub fn bound(&self) -> Point {
        self.bound
    }

    /// Changes what is behind a part of `buffer`, after the bindings so far. It waits for no launch: when memory may be
    /// taken from an address is for the pool to know.
    ///
    /// # Safety
    /// The part must be whole pages of a sparse buffer that no unfinished launch uses, and the memory null or as long.
    pub unsafe fn bind(&mut self, buffer: vk::Buffer, part: vk::SparseMemoryBind) -> VkResult<()> {
        let (parts, timeline) = ([part], [self.bound.timeline]);
        let buffers = [vk::SparseBufferMemoryBindInfo::default().buffer(buffer).binds(&parts)];
        let (after, done) = ([self.bound.value], [self.bound.value + 1]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&after)
            .signal_semaphore_values(&done);
        let info = vk::BindSparseInfo::default()
            .wait_semaphores(&timeline)
            .buffer_binds(&buffers)
            .signal_semaphores(&timeline);
        // SAFETY: passed on from the caller.
        unsafe {
            self.gpu.device.queue_bind_sparse(self.queue, &[info.push_next(&mut values)], vk::Fence::null())
        }?;
        self.bound.value += 1;
        Ok(())
    }

    /// Waits for every launch.
    pub fn tally(&mut self) -> VkResult<Tally> {
        self.submit()?.wait(&self.gpu, Duration::MAX)?;
        // SAFETY: they have all finished.
        unsafe { self.shader.tally() }
    }

    fn begin_batch(&mut self) -> VkResult<Batch> {
        let (device, mut oldest) = (&self.gpu.device, None);
        if let Some(&(batch, done)) = self.submitted.front() {
            let patience = if self.submitted.len() < MOST_BATCHES { Duration::ZERO } else { Duration::MAX };
            oldest =
                done.wait(&self.gpu, patience)?.then(|| self.submitted.pop_front().map(|_| batch)).flatten();
        }
        let sizes = [vk::DescriptorPoolSize {
            ty: vk::DescriptorType::STORAGE_BUFFER,
            descriptor_count: 2 * LAUNCHES_IN_BATCH,
        }];
        let sets = vk::DescriptorPoolCreateInfo::default().max_sets(LAUNCHES_IN_BATCH).pool_sizes(&sizes);
        let one =
            vk::CommandBufferAllocateInfo::default().command_pool(self.commands).command_buffer_count(1);
        // SAFETY: the batch is new, or has finished.
        unsafe {
            let batch = match oldest {
                Some(batch) => device.reset_descriptor_pool(batch.1, Default::default()).map(|()| batch)?,
                None => {
                    (device.allocate_command_buffers(&one)?[0], device.create_descriptor_pool(&sets, None)?)
                }
            };
            let once =
                vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
            device.begin_command_buffer(batch.0, &once).map(|()| batch)
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let (device, batches) = (&self.gpu.device, self.submitted.iter().map(|&(batch, _)| batch));
        // SAFETY: the queue is idle after the wait, or the device is lost.
        unsafe {
            let _ = device.queue_wait_idle(self.queue);
            batches
                .chain(self.recording.map(|it| it.0))
                .for_each(|batch| device.destroy_descriptor_pool(batch.1, None));
            device.destroy_command_pool(self.commands, None);
            [self.launched, self.bound]
                .into_iter()
                .for_each(|point| device.destroy_semaphore(point.timeline, None));
        }
    }
}
