//! Everything behind the machine's lock, and the routing of a call to its family.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;

use crate::addresses::Addresses;
use crate::allocator::Descriptor;
use crate::args::{Args, Outcome, refuse, require};
use crate::busy::CopyHold;
use crate::capture::{Capture, Mode, Node};
use crate::card::{Card, Name};
use crate::code::*;
use crate::config::{Config, Profile};
use crate::context::Context;
use crate::event::Event;
use crate::host::HostRegion;
use crate::ipc_event::IpcWork;
use crate::keys::OpenKey;
use crate::memory::{Mapping, Physical};
use crate::operator::Operators;
use crate::options::Options;
use crate::queue::LaunchQueue;
use crate::report::{Copied, Resource, Rule, Usage, Violation};
use crate::stream::Stream;
use crate::virtual_memory::Reservation;

const MAX_DEVICES: u64 = 64;
/// A broken client can break a rule on every call; the first breaches are the ones that tell.
const MAX_VIOLATIONS: usize = 1000;
const FIRST_HANDLE: u64 = 0x30 << 40;
const HANDLE_STEP: u64 = 64;

/// A small number that tells a handle from all others.
pub(crate) fn serial_number(handle: u64) -> u32 {
    ((handle - FIRST_HANDLE) / HANDLE_STEP) as u32
}

#[derive(Default)]
pub(crate) struct Device {
    pub(crate) references: u64,
    pub(crate) default_context: Option<u64>,
    pub(crate) contexts: u64,
    pub(crate) streams: u64,
    pub(crate) events: Usage,
    pub(crate) event_slots: u64,
    pub(crate) physical: Usage,
    pub(crate) taken_by_others: u64,
    /// Bit `n` says that this device may reach device `n`.
    pub(crate) peers: u64,
}

#[derive(Default)]
pub(crate) struct Thread {
    pub(crate) context: Option<u64>,
    pub(crate) capture_mode: Mode,
    pub(crate) errors: Vec<String>,
    /// Keeps alive the text that `aclGetRecentErrMsg` last returned.
    pub(crate) fetched: CString,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) config: Config,
    pub(crate) violations: Vec<Violation>,
    pub(crate) held: BTreeMap<(Resource, u64), u64>,
    pub(crate) last_handle: u64,

    /// The call in progress: its name, its thread, and whether what it takes counts as held.
    pub(crate) call: String,
    pub(crate) thread: u64,
    pub(crate) counted: bool,

    pub(crate) init_count: u64,
    pub(crate) finalized: bool,
    pub(crate) options: Options,
    pub(crate) threads: BTreeMap<u64, Thread>,
    pub(crate) devices: Vec<Device>,
    pub(crate) contexts: BTreeMap<u64, Context>,

    pub(crate) addresses: Addresses,
    pub(crate) physical: BTreeMap<u64, Physical>,
    pub(crate) mappings: BTreeMap<u64, Mapping>,
    pub(crate) copy_holds: BTreeMap<u64, CopyHold>,
    pub(crate) reservations: BTreeMap<u64, Reservation>,
    pub(crate) reserved_addresses: Usage,
    pub(crate) virtual_mappings: Usage,
    pub(crate) host_regions: BTreeMap<u64, HostRegion>,
    pub(crate) pinned: Usage,
    pub(crate) rdma_ranges: Vec<(u64, u64)>,
    /// Each communicator, with each of its tags.
    pub(crate) hccl_tags: BTreeSet<(u64, String)>,
    /// The device of each communicator.
    pub(crate) communicators: BTreeMap<u64, usize>,
    pub(crate) eagerly_freed: u64,
    pub(crate) copied: Copied,

    /// Streams by an id that is never reused, and those ids by the address that the client knows.
    pub(crate) streams: BTreeMap<u64, Stream>,
    pub(crate) stream_ids: BTreeMap<u64, u64>,
    pub(crate) spare_stream_addresses: Vec<u64>,
    pub(crate) busy_streams: BTreeSet<u64>,
    pub(crate) launch_queue: LaunchQueue,
    pub(crate) events: BTreeMap<u64, Event>,
    pub(crate) captures: BTreeMap<u64, Capture>,
    pub(crate) graphs: BTreeMap<u64, Vec<Node>>,

    pub(crate) card: Option<Card>,
    pub(crate) keys: BTreeMap<Name, OpenKey>,
    pub(crate) ipc: IpcWork,

    pub(crate) operators: Operators,
    pub(crate) descriptors: BTreeMap<u64, Descriptor>,
    pub(crate) allocators: BTreeMap<u64, Descriptor>,
}

impl State {
    pub(crate) fn new(config: Config) -> Self {
        Self { config, devices: (0..MAX_DEVICES).map(|_| Device::default()).collect(), ..Self::default() }
    }

    /// Makes a call, and returns its pointer or size if it has one to return.
    pub(crate) fn dispatch(&mut self, name: &str, args: Args) -> Outcome<u64> {
        let missing = self.config.profile == Profile::Old && Profile::Old.missing_calls().any(|c| c == name);
        require(!missing, RT_FEATURE_NOT_SUPPORT, "this runtime is too old for the call")?;
        let stopped = self.finalized && (name.starts_with("aclrt") || name.starts_with("aclmdl"));
        require(!stopped, UNINITIALIZE, "the runtime has been finalized")?;
        // A version query may come before a fork, and the other calls explain or mend a card that is unusable.
        if !name.starts_with("aclsys") && !matches!(name, "aclGetRecentErrMsg" | "couloirSimSet") {
            self.join_card()?;
        }
        match name {
            "aclGetRecentErrMsg" => return Ok(self.fetch_errors()),
            "aclrtGetSocName" => return Ok(self.soc_name()),
            "aclrtAllocatorCreateDesc" => return Ok(self.create_descriptor()),
            "aclGetCompileoptSize" => return self.compile_option_size(args),
            "aclCreateTensor" => return self.create_tensor(args),
            "aclCreateScalar" => return self.create_scalar(args),
            _ => {}
        }
        let families = [
            Self::copy_call,
            Self::event_call,
            Self::virtual_memory_call,
            Self::context_call,
            Self::stream_call,
            Self::memory_call,
            Self::host_call,
            Self::hccl_call,
            Self::capture_call,
            Self::allocator_call,
            Self::control_call,
            Self::collective_call,
            Self::identity_call,
            Self::option_call,
            Self::operator_call,
            Self::shareable_call,
            Self::key_call,
            Self::ipc_event_call,
        ];
        let outcome = families.iter().find_map(|family| family(self, name, args));
        outcome.unwrap_or_else(|| refuse(RT_FEATURE_NOT_SUPPORT, "there is no such call")).map(|()| 0)
    }

    pub(crate) fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        FIRST_HANDLE + self.last_handle * HANDLE_STEP
    }

    pub(crate) fn this_thread(&mut self) -> &mut Thread {
        self.threads.entry(self.thread).or_default()
    }

    pub(crate) fn device_count(&self) -> u64 {
        let (all, visible) = (self.config.devices.min(MAX_DEVICES), &self.config.visible_devices);
        // The list ends at the first number that names no device.
        let listed = visible.iter().take_while(|&&number| number < all).count() as u64;
        if visible.is_empty() { all } else { listed.min(all) }
    }

    /// The driver's number for a device. Everything else here counts devices as the process does.
    pub(crate) fn logic_id(&self, device: usize) -> i32 {
        self.config.visible_devices.get(device).map_or(device as i32, |&number| number as i32)
    }

    pub(crate) fn device_index(&self, id: i32) -> Outcome<usize> {
        require((0..self.device_count() as i32).contains(&id), RT_INVALID_DEVICEID, "no such device")?;
        Ok(id as usize)
    }

    pub(crate) fn hold(&mut self, resource: Resource, id: u64, bytes: u64) {
        if self.counted {
            self.held.insert((resource, id), bytes);
        }
    }

    pub(crate) fn let_go(&mut self, resource: Resource, id: u64) {
        self.held.remove(&(resource, id));
    }

    pub(crate) fn violation(&mut self, rule: Rule, detail: &str) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(Violation { rule, detail: format!("{}: {detail}", self.call) });
        }
    }

    /// Records a violation and fails the call.
    pub(crate) fn misuse<T>(&mut self, rule: Rule, code: i32, detail: String) -> Outcome<T> {
        self.violation(rule, &detail);
        refuse(code, detail)
    }

    pub(crate) fn stale<T>(&mut self, kind: &str, handle: u64) -> Outcome<T> {
        self.misuse(Rule::StaleHandle, RT_INVALID_HANDLE, format!("{handle:#x} is not a live {kind}"))
    }
}

/// Defines a family of calls: a method that makes the named call, or gives `None` if it is not of the family.
macro_rules! calls {
    ($family:ident($state:ident, $args:ident) { $($($name:literal)|+ => $body:expr,)* }) => {
        impl $crate::state::State {
            pub(crate) fn $family(&mut self, name: &str, args: Args) -> Option<Outcome> {
                let call: fn(&mut Self, Args) -> Outcome = match name {
                    $($($name)|+ => |$state, $args| {
                        let _ = (&$state, &$args);
                        $body
                    },)*
                    _ => return None,
                };
                Some(call(self, args))
            }
        }
    };
}
pub(crate) use calls;
