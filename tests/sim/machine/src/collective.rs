//! HCCL's communicators and collectives, for one rank. Every collective is then a copy of its input.

use crate::addresses::WINDOW;
use crate::args::{Args, Outcome, Stop, refuse, require};
use crate::code::*;
use crate::queue::Work;
use crate::report::{Resource, Rule};
use crate::state::{State, calls};

const ROOT_INFO_LEN: usize = 4108;
/// Starts a root's information, so that a buffer that `HcclGetRootInfo` did not fill is refused.
const ROOT_MARK: [u8; 8] = *b"sim-root";

/// The arguments that all collectives have. `count` is in elements of `data_type`.
struct Collective {
    from: u64,
    to: u64,
    count: u64,
    data_type: u64,
    communicator: u64,
    stream: u64,
}

impl From<[u64; 6]> for Collective {
    fn from([from, to, count, data_type, communicator, stream]: [u64; 6]) -> Self {
        Self { from, to, count, data_type, communicator, stream }
    }
}

calls!(collective_call(s, a) {
    "HcclGetRootInfo" => {
        let mut info = [0u8; ROOT_INFO_LEN];
        info[..ROOT_MARK.len()].copy_from_slice(&ROOT_MARK);
        require_pointers(&[a[0]])?;
        a.out(0)?.put(info)
    },
    "HcclCommInitRootInfo" => s.open_communicator(a, 3),
    "HcclCommInitRootInfoConfig" => require_pointers(&[a[3]]).and_then(|()| s.open_communicator(a, 4)),
    "HcclCommDestroy" => {
        s.communicator_device(a[0])?;
        s.communicators.remove(&a[0]);
        s.let_go(Resource::Communicator, a[0]);
        Ok(())
    },
    "HcclGetCommAsyncError" => s.require_query(a).and_then(|()| a.out(1)?.put(0i32)),
    "HcclGetCommName" => s.require_query(a).and_then(|()| a.put_text(1, &format!("group_{:x}", a[0]))),
    // The answer is a count of optional features, and the simulator has none.
    "HcclGetCommConfigCapability" => Ok(()),
    "HcclSetConfig" => require(a[0] == 0 && a[1] <= 2, HCCL_E_PARA, "no such option or value"),
    "HcclAllReduce" | "HcclReduceScatter" => {
        require_reduction(a[4])?;
        s.queue_collective([a[0], a[1], a[2], a[3], a[5], a[6]].into())
    },
    "HcclAllGather" => s.queue_collective([a[0], a[1], a[2], a[3], a[4], a[5]].into()),
    "HcclBroadcast" => {
        require(a[3] == 0, HCCL_E_PARA, "the root is not a rank")?;
        s.queue_collective([a[0], a[0], a[1], a[2], a[4], a[5]].into())
    },
});

fn require_pointers(pointers: &[u64]) -> Outcome {
    require(!pointers.contains(&0), HCCL_E_PTR, "an argument is null")
}

fn require_reduction(operation: u64) -> Outcome {
    require(operation <= 3, HCCL_E_PARA, "no such reduction")
}

/// The bytes in one element of an `HcclDataType`.
fn element_size(data_type: u64) -> Outcome<u64> {
    match data_type {
        0 | 7 | 14..=17 => Ok(1),
        1 | 3 | 8 | 11 => Ok(2),
        2 | 4 | 9 => Ok(4),
        5 | 6 | 10 => Ok(8),
        12 => Ok(16),
        _ => refuse(HCCL_E_PARA, "no such data type"),
    }
}

/// HCCL has one code for whatever the runtime below it refuses.
fn from_runtime(stop: Stop) -> Stop {
    match stop {
        Stop::Refused(_, why) => Stop::Refused(HCCL_E_RUNTIME, why),
        Stop::Blocked => Stop::Blocked,
    }
}

impl State {
    fn open_communicator(&mut self, args: Args, output: usize) -> Outcome {
        require_pointers(&[args[1], args[output]])?;
        require(args[2] < args[0], HCCL_E_PARA, "the rank is not below the number of ranks")?;
        require(args[0] == 1, HCCL_E_NOT_SUPPORT, "the simulator has only one rank")?;
        require(args.read::<[u8; 8]>(1, 0)? == ROOT_MARK, HCCL_E_PARA, "that is not a root's information")?;
        let (device, handle) = (self.context().map_err(from_runtime)?.device, self.new_handle());
        self.communicators.insert(handle, device);
        self.hold(Resource::Communicator, handle, 0);
        args.out(output)?.put(handle)
    }

    fn communicator_device(&mut self, handle: u64) -> Outcome<usize> {
        require_pointers(&[handle])?;
        match self.communicators.get(&handle) {
            Some(&device) => Ok(device),
            None => {
                self.misuse(Rule::StaleHandle, HCCL_E_PARA, format!("{handle:#x} is not a live communicator"))
            }
        }
    }

    fn require_query(&mut self, args: Args) -> Outcome {
        require_pointers(&[args[1]])?;
        self.communicator_device(args[0]).map(drop)
    }

    fn queue_collective(&mut self, collective: Collective) -> Outcome {
        let Collective { from, to, count, data_type, communicator, stream } = collective;
        let device = self.communicator_device(communicator)?;
        let len = count.saturating_mul(element_size(data_type)?);
        if len == 0 {
            return Ok(());
        }
        require_pointers(&[from, to, stream])?;
        require(WINDOW.contains(&from) && WINDOW.contains(&to), HCCL_E_PARA, "a buffer is on the host")?;
        let stream = self.own_stream(stream).map_err(from_runtime)?;
        require(self.streams[&stream].device == device, HCCL_E_PARA, "the stream is of another device")?;
        self.submit(stream, Work::Copy { to, from, len }).map_err(from_runtime)
    }
}
