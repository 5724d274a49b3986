//! Shared host variables: tensors in POSIX shared memory that processes find by name.

mod locks;
mod mapping;
mod names;
mod object;
mod tensor;

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use couloir_core::{Range, Refusal};
use mapping::SharedMapping;
pub use mapping::Variable;
pub(super) use names::default_job;
use object::{Object, User};
pub use tensor::{DataType, TensorInfo};

use super::usage::{Map, shortened};
use super::{Error, Result};
use crate::devices::Devices;
use crate::os::lock::ForkLock;

/// How a variable is named and mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VariableOptions {
    /// The device to map it for. Default: the [current](super::MemManager::current_device) one.
    pub device: Option<u32>,
    /// Maps it for no device, which every chip and kernel allows.
    pub host_only: bool,
    /// Uses GraphEngine's name for the object, which has no user or job in it, to share it with a GraphEngine
    /// process. Such an object is never removed or reclaimed.
    pub ge_name: bool,
}

pub(super) struct Variables {
    pub(super) job: String,
    timeout: Duration,
    has_reclaimed: AtomicBool,
    table: ForkLock<Map<String, Entry>>,
}

/// The fields are dropped in this order, which is the one that they need.
struct Entry {
    on_device: Option<(u32, Box<dyn Any + Send>)>,
    mapping: Arc<SharedMapping>,
    user: Option<User>,
    handle: Variable,
    /// Has a clone for each registration with a transport.
    exposure: Arc<()>,
    /// The process in which a free is under way. A forked child has no such thread.
    freed_by: Weak<u32>,
}

/// The bytes that GraphEngine puts after a tensor on this chip.
pub(super) fn chip_padding(devices: &Devices) -> u64 {
    let chip = devices.choice.vendor.as_ref().and_then(|vendor| vendor.chip());
    if chip.is_some_and(|chip| chip.starts_with("Ascend950")) { 0 } else { 32 }
}

impl Variables {
    pub(super) fn new(job: String, timeout: Duration) -> Self {
        Self { job, timeout, has_reclaimed: AtomicBool::new(false), table: ForkLock::default() }
    }

    /// Makes or joins a variable of `size` bytes; without a size, only joins.
    pub(super) fn open(
        &self,
        devices: &Devices,
        name: &str,
        size: Option<u64>,
        options: VariableOptions,
    ) -> Result<Variable> {
        if self.table.lock().contains_key(name) {
            return Err(Error::VariableExists(shortened(name.as_bytes())));
        }
        if let Some(device) = options.device {
            devices.budget(device)?;
        }
        if !self.has_reclaimed.swap(true, Ordering::Relaxed) {
            object::reclaim();
        }
        let object = if options.ge_name {
            Object::open_uncounted(names::graph_engine(name), size)?
                .ok_or_else(|| unknown(name, "GraphEngine's names"))?
        } else {
            let opened = Object::open(names::scoped(&self.job, name), size, self.timeout)?;
            opened.ok_or_else(|| unknown(name, &format!("job {:?}", shortened(self.job.as_bytes()))))?
        };
        let mapping = Arc::new(SharedMapping::new(object.fd(), object.size)?);
        let device_addr = (!options.host_only).then(|| mapping.range().addr);
        let entry = Entry {
            on_device: None,
            handle: Variable { mapping: Arc::downgrade(&mapping), device_addr, is_new: object.is_new },
            mapping,
            user: object.user,
            exposure: Arc::new(()),
            freed_by: Weak::new(),
        };
        let entry = entry.mapped_for_device(devices, options)?;
        let handle = entry.handle.clone();
        self.table.lock().insert(name.to_owned(), entry);
        Ok(handle)
    }

    pub(super) fn get(&self, name: &str) -> Result<Variable> {
        self.table
            .lock()
            .get(name)
            .map(|entry| entry.handle.clone())
            .ok_or_else(|| unknown(name, "this manager"))
    }

    pub(super) fn list(&self) -> Vec<(String, u64)> {
        self.table.lock().iter().map(|(name, entry)| (name.clone(), entry.mapping.range().len)).collect()
    }

    /// The variable around `addr`, and something that keeps it mapped and refuses its free.
    pub(super) fn hold(&self, addr: u64) -> Option<(Range, Box<dyn Any + Send>)> {
        let table = self.table.lock();
        let entry = table.values().find(|entry| entry.mapping.range().contains(addr))?;
        Some((entry.mapping.range(), Box::new((entry.mapping.clone(), entry.exposure.clone()))))
    }

    /// Waits for a variable's device. While the claim that it gives is kept, a second wait is refused, as from the launch hook.
    pub(super) fn wait_until_idle(&self, devices: &Devices, name: &str) -> Result<Arc<u32>> {
        let (claim, mut table) = (Arc::new(std::process::id()), self.table.lock());
        let entry = table.get_mut(name).ok_or_else(|| unknown(name, "this manager"))?;
        entry.ensure_unexposed()?;
        if entry.freed_by.upgrade().is_some_and(|process| process == claim) {
            return Err(Refusal::Busy.into());
        }
        entry.freed_by = Arc::downgrade(&claim);
        let device = entry.device();
        drop(table);
        wait_for_device(devices, device).map(|()| claim)
    }

    /// Frees a variable that the caller has claimed, unless another thread has registered it since.
    pub(super) fn free(&self, name: &str) -> Result<()> {
        let mut table = self.table.lock();
        let entry = table.get(name).ok_or_else(|| unknown(name, "this manager"))?;
        entry.ensure_unexposed()?;
        entry.mapping.freed.store(true, Ordering::Relaxed);
        let _dropped_unlocked = table.remove(name);
        drop(table);
        Ok(())
    }

    /// Frees every variable, and lists those that a device may still be using, which stay mapped.
    pub(super) fn free_all(&self, devices: &Devices) -> Vec<(String, Error)> {
        let table = std::mem::take(&mut *self.table.lock());
        let mut kept = Vec::new();
        for (name, mut entry) in table {
            entry.mapping.freed.store(true, Ordering::Relaxed);
            if let Err(error) = wait_for_device(devices, entry.device()) {
                kept.push((format!("variable {:?}", shortened(name.as_bytes())), error));
                entry.user = None;
                std::mem::forget(entry);
            }
        }
        kept
    }

    /// Stops counting as a user of any variable, and keeps them mapped for threads that are still running.
    pub(super) fn leave_names(&self) {
        let _dropped_unlocked: Vec<_> =
            self.table.lock().values_mut().map(|entry| entry.user.take()).collect();
    }
}

fn unknown(name: &str, scope: &str) -> Error {
    Error::UnknownVariable { name: shortened(name.as_bytes()), scope: scope.to_owned() }
}

impl Entry {
    fn mapped_for_device(mut self, devices: &Devices, options: VariableOptions) -> Result<Self> {
        let Some(vendor) = devices.choice.vendor.as_ref().filter(|_| !options.host_only) else {
            return Ok(self);
        };
        let device = options.device.map_or_else(|| devices.choice.number(&devices.config), Ok)?;
        // SAFETY: the entry drops the registration before the mapping.
        let registered = unsafe { vendor.map_host(device, self.mapping.start, self.mapping.range().len) };
        let (addr, registration) = registered.map_err(|error| match error {
            crate::Error::Driver(error) => Error::CannotRegister(error),
            error => error.into(),
        })?;
        self.handle.device_addr = Some(addr);
        self.on_device = Some((device, registration));
        Ok(self)
    }

    fn device(&self) -> Option<u32> {
        self.on_device.as_ref().map(|&(device, _)| device)
    }

    fn ensure_unexposed(&self) -> Result<()> {
        if Arc::strong_count(&self.exposure) > 1 { Err(Refusal::Pinned.into()) } else { Ok(()) }
    }
}

fn wait_for_device(devices: &Devices, device: Option<u32>) -> Result<()> {
    match device.map(|device| devices.synchronize(device)) {
        // A forked child has no device, and so no work on it.
        None | Some(Err(crate::Error::Refused(Refusal::Forked))) => Ok(()),
        Some(waited) => Ok(waited?),
    }
}
