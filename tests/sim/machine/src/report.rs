//! What the machine tells a test about its client.

use std::sync::Arc;

/// A rule that a client can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Work touched memory that is unmapped, freed or out of its device's reach.
    BadAccess,
    /// Memory was freed, unmapped or dropped while queued work still uses it.
    ReleaseUnderWork,
    /// Two accesses overlap, one of them writes, and nothing orders them.
    Race,
    /// A check kernel found other bytes than it expected.
    WrongData,
    /// Something was released twice, from its middle, too early or by the wrong call.
    WrongRelease,
    /// A stream, event, context or other handle is unknown or already destroyed.
    StaleHandle,
    /// A stream or an event was used under a context that is not its own.
    WrongContext,
    /// A call that a graph capture forbids was made during one.
    DuringCapture,
    /// Pages registered for RDMA were unmapped or dropped.
    RegisteredMemoryMoved,
    /// A forked child called the driver that its parent had started.
    CallAfterFork,
}

/// One breach of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// The call, the addresses and the streams.
    pub detail: String,
}

/// A kind of thing that a client has to give back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Resource {
    Allocation,
    Reservation,
    PhysicalHandle,
    Mapping,
    Pinned,
    HostRegistration,
    Context,
    Stream,
    Event,
    Graph,
    AllocatorDescriptor,
    AllocatorRegistration,
    Communicator,
    Key,
}

/// Something that a client took and still holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leak {
    /// Its kind.
    pub resource: Resource,
    /// Its address or handle.
    pub id: u64,
    /// Its size, if it has one.
    pub bytes: u64,
}

/// A quantity now and at its highest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The quantity now.
    pub now: u64,
    /// The most it has been.
    pub peak: u64,
}

impl Usage {
    pub(crate) fn add(&mut self, amount: u64) {
        self.now += amount;
        self.peak = self.peak.max(self.now);
    }
}

/// The bytes that copies have carried between the host and the devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Copied {
    /// From the host to a device.
    pub to_device: u64,
    /// From a device to the host.
    pub to_host: u64,
}

/// An entry of the call log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallRecord {
    /// The C name.
    pub name: Arc<str>,
    /// The first seven arguments, then zeros.
    pub args: [u64; 7],
    /// The result code; 0 for a call that returned a pointer.
    pub code: i32,
}
