//! The pipeline of `pattern.wgsl`, and the counters that it reports to.

use std::io::Cursor;
use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk;

use crate::gpu::Gpu;

const CODE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pattern.spv"));
/// The shader takes a block in elements of this many bytes.
pub const ELEMENT: u64 = 16;
/// The bytes for each group of 64 threads.
const GROUP_BYTES: u64 = 64 << 10;
const TALLY_BYTES: u64 = 8;

#[derive(Clone, Copy)]
pub enum Kernel {
    Fill,
    Check,
}

/// What the checks that have run have found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    pub checks: u32,
    pub mismatches: u32,
}

pub struct Shader {
    gpu: Arc<Gpu>,
    bindings: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    tally: (vk::Buffer, vk::DeviceMemory),
}

impl Shader {
    pub fn new(gpu: Arc<Gpu>) -> VkResult<Self> {
        let (device, stage) = (&gpu.device, vk::ShaderStageFlags::COMPUTE);
        let buffer =
            vk::DescriptorSetLayoutBinding::default().descriptor_type(vk::DescriptorType::STORAGE_BUFFER);
        let buffers = [0, 1].map(|binding| buffer.binding(binding).descriptor_count(1).stage_flags(stage));
        let constants = [vk::PushConstantRange::default().stage_flags(stage).size(8)];
        let code = ash::util::read_spv(&mut Cursor::new(CODE)).expect("the build writes whole words");
        let (tally, needs) = gpu.create_buffer(TALLY_BYTES, false)?;
        let visible = vk::MemoryPropertyFlags::HOST_VISIBLE | vk::MemoryPropertyFlags::HOST_COHERENT;
        let memory = gpu.allocate(needs.size, needs.memory_type_bits, visible)?;
        // SAFETY: the layout is the shader's, and the memory is new, large enough and visible to the host.
        unsafe {
            device.bind_buffer_memory(tally, memory, 0)?;
            device.map_memory(memory, 0, TALLY_BYTES, Default::default())?.cast::<[u32; 2]>().write([0; 2]);
            device.unmap_memory(memory);

            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&buffers);
            let sets = [device.create_descriptor_set_layout(&info, None)?];
            let info =
                vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&constants);
            let layout = device.create_pipeline_layout(&info, None)?;
            let module =
                device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let entry =
                vk::PipelineShaderStageCreateInfo::default().stage(stage).module(module).name(c"main");
            let info = [vk::ComputePipelineCreateInfo::default().stage(entry).layout(layout)];
            let pipelines = device.create_compute_pipelines(vk::PipelineCache::null(), &info, None);
            device.destroy_shader_module(module, None);
            let pipeline = pipelines.map_err(|(_, error)| error)?[0];
            Ok(Self { gpu, bindings: sets[0], layout, pipeline, tally: (tally, memory) })
        }
    }

    /// Adds a launch on `block` to `commands`. As on a stream, what comes later waits for it and sees its writes.
    ///
    /// # Safety
    /// `commands` must be recording, `descriptors` must have room for a set, and `block` must be bound until it has run.
    pub unsafe fn record(
        &self,
        (commands, descriptors): (vk::CommandBuffer, vk::DescriptorPool),
        kernel: Kernel,
        block: vk::DescriptorBufferInfo,
        seed: u32,
    ) -> VkResult<()> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let (device, point, sets) = (&self.gpu.device, vk::PipelineBindPoint::COMPUTE, [self.bindings]);
        let buffers = [block, vk::DescriptorBufferInfo::default().buffer(self.tally.0).range(TALLY_BYTES)];
        let constants = [seed, kernel as u32].map(u32::to_ne_bytes).concat();
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(Access::SHADER_WRITE)
            .dst_access_mask(Access::SHADER_READ | Access::SHADER_WRITE | Access::HOST_READ)];
        // SAFETY: passed on from the caller.
        unsafe {
            let info =
                vk::DescriptorSetAllocateInfo::default().descriptor_pool(descriptors).set_layouts(&sets);
            let set = device.allocate_descriptor_sets(&info)?;
            let write = vk::WriteDescriptorSet::default().descriptor_type(vk::DescriptorType::STORAGE_BUFFER);
            device.update_descriptor_sets(&[write.dst_set(set[0]).buffer_info(&buffers)], &[]);
            device.cmd_bind_pipeline(commands, point, self.pipeline);
            device.cmd_bind_descriptor_sets(commands, point, self.layout, 0, &set, &[]);
            device.cmd_push_constants(commands, self.layout, vk::ShaderStageFlags::COMPUTE, 0, &constants);
            device.cmd_dispatch(commands, block.range.div_ceil(GROUP_BYTES) as u32, 1, 1);
            let (before, after) = (Stage::COMPUTE_SHADER, Stage::COMPUTE_SHADER | Stage::HOST);
            device.cmd_pipeline_barrier(commands, before, after, Default::default(), &barrier, &[], &[]);
        }
        Ok(())
    }

    /// # Safety
    /// No launch may be unfinished.
    pub unsafe fn tally(&self) -> VkResult<Tally> {
        let (device, memory) = (&self.gpu.device, self.tally.1);
        // SAFETY: the memory is visible to the host, and the device has finished with it.
        unsafe {
            let [checks, mismatches] =
                device.map_memory(memory, 0, TALLY_BYTES, Default::default())?.cast::<[u32; 2]>().read();
            device.unmap_memory(memory);
            Ok(Tally { checks, mismatches })
        }
    }
}

impl Drop for Shader {
    fn drop(&mut self) {
        let device = &self.gpu.device;
        // SAFETY: the queue that owns the shader has waited for its work.
        unsafe {
            device.destroy_pipeline(self.pipeline, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.bindings, None);
            device.destroy_buffer(self.tally.0, None);
            device.free_memory(self.tally.1, None);
        }
    }
}
