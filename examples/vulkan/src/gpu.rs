//! Opening a Vulkan device that has sparse buffers, under the validation layer if that is installed.

use std::error::Error;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ash::ext::debug_utils;
use ash::prelude::VkResult;
use ash::vk;

const VALIDATION: &CStr = c"VK_LAYER_KHRONOS_validation";
/// Reserved addresses are a buffer that may be bound in part, and to memory that is bound elsewhere too.
const SPARSE: vk::BufferCreateFlags = vk::BufferCreateFlags::from_raw(
    vk::BufferCreateFlags::SPARSE_BINDING.as_raw()
        | vk::BufferCreateFlags::SPARSE_RESIDENCY.as_raw()
        | vk::BufferCreateFlags::SPARSE_ALIASED.as_raw(),
);

/// The warnings and errors of the validation layer.
pub static COMPLAINTS: AtomicU64 = AtomicU64::new(0);

pub struct Gpu {
    pub device: ash::Device,
    pub queue_family: u32,
    pub name: String,
    pub limits: vk::PhysicalDeviceLimits,
    memory_types: Vec<vk::MemoryType>,
    messenger: Option<(debug_utils::Instance, vk::DebugUtilsMessengerEXT)>,
    instance: ash::Instance,
    _library: ash::Entry,
}

impl Gpu {
    /// Opens the first device that will do, and a real one before one that runs on the CPU.
    pub fn open() -> Result<Self, Box<dyn Error>> {
        // SAFETY: the loader is trusted as if it were linked. Every structure outlives the call that reads it, and the
        // features and the queue that are asked for have been found.
        unsafe {
            let library = ash::Entry::load().map_err(|error| format!("Vulkan is not installed: {error}"))?;
            let layers = library.enumerate_instance_layer_properties()?;
            let validates = layers.iter().any(|layer| layer.layer_name_as_c_str() == Ok(VALIDATION));
            let (layers, extensions) = ([VALIDATION.as_ptr()], [debug_utils::NAME.as_ptr()]);
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let mut info = vk::InstanceCreateInfo::default().application_info(&application);
            if validates {
                info = info.enabled_layer_names(&layers).enabled_extension_names(&extensions);
            }
            let instance =
                library.create_instance(&info, None).map_err(|error| format!("no Vulkan driver: {error}"))?;
            let messenger = validates.then(|| listen(&library, &instance)).transpose()?;

            let is_cpu =
                |gpu| instance.get_physical_device_properties(gpu).device_type == vk::PhysicalDeviceType::CPU;
            let (gpu, queue_family) = (instance.enumerate_physical_devices()?.into_iter())
                .filter_map(|gpu| Some((gpu, sparse_queue_family(&instance, gpu)?)))
                .min_by_key(|&(gpu, _)| is_cpu(gpu))
                .ok_or("no device has Vulkan 1.2 and sparse buffers with residency and aliasing; Mesa's lavapipe has from 24.2")?;
            let features = vk::PhysicalDeviceFeatures::default()
                .sparse_binding(true)
                .sparse_residency_buffer(true)
                .sparse_residency_aliased(true);
            let mut timelines = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
            let queues = [vk::DeviceQueueCreateInfo::default()
                .queue_family_index(queue_family)
                .queue_priorities(&[1.0])];
            let info =
                vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_features(&features);
            let device = instance.create_device(gpu, &info.push_next(&mut timelines), None)?;

            let properties = instance.get_physical_device_properties(gpu);
            Ok(Self {
                device,
                queue_family,
                name: properties.device_name_as_c_str()?.to_string_lossy().into_owned(),
                limits: properties.limits,
                memory_types: instance
                    .get_physical_device_memory_properties(gpu)
                    .memory_types_as_slice()
                    .into(),
                messenger,
                instance,
                _library: library,
            })
        }
    }

    pub fn is_validated(&self) -> bool {
        self.messenger.is_some()
    }

    /// A storage buffer with no memory, and what it asks of memory.
    pub fn create_buffer(&self, len: u64, is_sparse: bool) -> VkResult<(vk::Buffer, vk::MemoryRequirements)> {
        let flags = if is_sparse { SPARSE } else { vk::BufferCreateFlags::empty() };
        let info = vk::BufferCreateInfo::default()
            .flags(flags)
            .size(len)
            .usage(vk::BufferUsageFlags::STORAGE_BUFFER);
        // SAFETY: the sparse features are on.
        unsafe {
            let buffer = self.device.create_buffer(&info, None)?;
            Ok((buffer, self.device.get_buffer_memory_requirements(buffer)))
        }
    }

    /// Memory of one of the `types` that a buffer allows.
    pub fn allocate(
        &self,
        len: u64,
        types: u32,
        flags: vk::MemoryPropertyFlags,
    ) -> VkResult<vk::DeviceMemory> {
        let suits = |&index: &usize| {
            types >> index & 1 == 1 && self.memory_types[index].property_flags.contains(flags)
        };
        let index = (0..self.memory_types.len()).find(suits).ok_or(vk::Result::ERROR_FEATURE_NOT_PRESENT)?;
        let info = vk::MemoryAllocateInfo::default().allocation_size(len).memory_type_index(index as u32);
        // SAFETY: the type is one of the device's.
        unsafe { self.device.allocate_memory(&info, None) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: whatever was made on the device holds on to this. The layer reports anything that is left.
        unsafe {
            self.device.destroy_device(None);
            self.messenger
                .iter()
                .for_each(|(utils, messenger)| utils.destroy_debug_utils_messenger(*messenger, None));
            self.instance.destroy_instance(None);
        }
    }
}

/// # Safety
/// `gpu` must be one of the instance's.
unsafe fn sparse_queue_family(instance: &ash::Instance, gpu: vk::PhysicalDevice) -> Option<u32> {
    // SAFETY: passed on from the caller.
    let (version, has, families) = unsafe {
        (
            instance.get_physical_device_properties(gpu).api_version,
            instance.get_physical_device_features(gpu),
            instance.get_physical_device_queue_family_properties(gpu),
        )
    };
    let is_sparse =
        [has.sparse_binding, has.sparse_residency_buffer, has.sparse_residency_aliased] == [vk::TRUE; 3];
    let wanted = vk::QueueFlags::COMPUTE | vk::QueueFlags::SPARSE_BINDING;
    let family = families.iter().position(|family| family.queue_flags.contains(wanted))?;
    (is_sparse && version >= vk::API_VERSION_1_2).then_some(family as u32)
}

/// # Safety
/// The instance must have the extension for debugging.
unsafe fn listen(
    library: &ash::Entry,
    instance: &ash::Instance,
) -> VkResult<(debug_utils::Instance, vk::DebugUtilsMessengerEXT)> {
    use vk::{DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind};

    unsafe extern "system" fn complain(
        _: Severity,
        _: Kind,
        data: *const vk::DebugUtilsMessengerCallbackDataEXT,
        _: *mut c_void,
    ) -> vk::Bool32 {
        const MOST_PRINTED: u64 = 10;
        if COMPLAINTS.fetch_add(1, Relaxed) < MOST_PRINTED {
            // SAFETY: the layer lends the data for the call.
            let message = unsafe { (*data).message_as_c_str() };
            eprintln!("validation: {}", message.unwrap_or_default().to_string_lossy());
        }
        vk::FALSE
    }

    let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
        .message_severity(Severity::WARNING | Severity::ERROR)
        .message_type(Kind::VALIDATION)
        .pfn_user_callback(Some(complain));
    let utils = debug_utils::Instance::new(library, instance);
    // SAFETY: passed on from the caller.
    unsafe { utils.create_debug_utils_messenger(&info, None) }.map(|messenger| (utils, messenger))
}
