//! Allocators lent to the runtime, and an operator that takes its workspace from one.

use std::ffi::c_void;
use std::mem::transmute;

use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::machine::{Caller, Machine};
use crate::report::Resource;
use crate::state::{State, calls};

/// The object and the four callbacks, in the order in which `aclrtAllocatorGetByStream` returns them,
/// after the handle of the descriptor that they were set on.
pub(crate) type Descriptor = [u64; 6];

const OBJECT: usize = 1;
const ALLOC: usize = 2;
const FREE: usize = 3;
const ADVISE: usize = 4;
const GET_ADDRESS: usize = 5;

type Pointer = *mut c_void;
type Alloc = unsafe extern "C" fn(Pointer, usize) -> Pointer;
type Free = unsafe extern "C" fn(Pointer, Pointer);
type Advise = unsafe extern "C" fn(Pointer, usize, Pointer) -> Pointer;
type GetAddress = unsafe extern "C" fn(Pointer) -> Pointer;

calls!(allocator_call(s, a) {
    "aclrtAllocatorDestroyDesc" => {
        s.descriptor(a.nonzero(0)?)?;
        s.descriptors.remove(&a[0]);
        s.let_go(Resource::AllocatorDescriptor, a[0]);
        Ok(())
    },
    "aclrtAllocatorSetObjToDesc" => s.set_field(a, OBJECT),
    "aclrtAllocatorSetAllocFuncToDesc" => s.set_field(a, ALLOC),
    "aclrtAllocatorSetFreeFuncToDesc" => s.set_field(a, FREE),
    "aclrtAllocatorSetAllocAdviseFuncToDesc" => s.set_field(a, ADVISE),
    "aclrtAllocatorSetGetAddrFromBlockFuncToDesc" => s.set_field(a, GET_ADDRESS),
    "aclrtAllocatorRegister" => s.register_allocator(a.nonzero(0)?, a.nonzero(1)?),
    "aclrtAllocatorUnregister" => {
        s.allocators.remove(&a.nonzero(0)?);
        s.let_go(Resource::AllocatorRegistration, a[0]);
        Ok(())
    },
    "aclrtAllocatorGetByStream" => s.allocator_of_stream(a),
});

impl State {
    pub(crate) fn create_descriptor(&mut self) -> u64 {
        let handle = self.new_handle();
        self.descriptors.insert(handle, [handle, 0, 0, 0, 0, 0]);
        self.hold(Resource::AllocatorDescriptor, handle, 0);
        handle
    }

    fn descriptor(&mut self, handle: u64) -> Outcome<Descriptor> {
        self.descriptors.get(&handle).copied().map_or_else(|| self.stale("descriptor", handle), Ok)
    }

    fn set_field(&mut self, args: Args, field: usize) -> Outcome {
        let mut descriptor = self.descriptor(args.nonzero(0)?)?;
        descriptor[field] = args.nonzero(1)?;
        self.descriptors.insert(args[0], descriptor);
        Ok(())
    }

    fn register_allocator(&mut self, stream: u64, handle: u64) -> Outcome {
        let descriptor = self.descriptor(handle)?;
        let complete = [OBJECT, ALLOC, FREE, GET_ADDRESS].iter().all(|&field| descriptor[field] != 0);
        require(complete, INVALID_PARAM, "the descriptor lacks its object or a callback")?;
        self.allocators.insert(stream, descriptor);
        self.hold(Resource::AllocatorRegistration, stream, 0);
        Ok(())
    }

    fn allocator_of_stream(&self, args: Args) -> Outcome {
        args.nonzero(1)?;
        let Some(descriptor) = self.allocators.get(&args.nonzero(0)?) else {
            return refuse(INVALID_PARAM, "no allocator is registered for the stream");
        };
        descriptor.iter().enumerate().for_each(|(field, &value)| args.put_optional(1 + field, value));
        Ok(())
    }
}

impl Machine {
    /// `couloirSimRunOperator`. The callbacks run with no lock held, and the workspace is freed while the
    /// kernels that fill and check it are still queued.
    pub(crate) fn run_operator(&self, args: Args) -> i32 {
        let (stream, size, hint) = (args[0], args[1], args[2]);
        let Some((lent, word)) = self.change(|s| Some((*s.allocators.get(&stream)?, s.new_handle()))) else {
            return INVALID_PARAM;
        };
        let field = |index: usize| lent[index] as Pointer;
        // SAFETY: whoever registered the descriptor promised callbacks of these types, and an object that
        // lives until it is unregistered. Kernels check the addresses that they are given.
        unsafe {
            let block = if hint != 0 && lent[ADVISE] != 0 {
                transmute::<Pointer, Advise>(field(ADVISE))(field(OBJECT), size as usize, hint as Pointer)
            } else {
                transmute::<Pointer, Alloc>(field(ALLOC))(field(OBJECT), size as usize)
            };
            if block.is_null() {
                return RT_MEMORY_ALLOCATION;
            }
            let address = transmute::<Pointer, GetAddress>(field(GET_ADDRESS))(block) as u64;
            args.put_optional(3, address);
            let kernel = |name| self.call(Caller::Framework, name, &[stream, address, size, word]) as i32;
            let code = match kernel("couloirSimFill") {
                0 => kernel("couloirSimCheck"),
                code => code,
            };
            transmute::<Pointer, Free>(field(FREE))(field(OBJECT), block);
            code
        }
    }
}
