//! The simulator's own calls: kernels, the launch queue, and the controls and gauges for C and Python.

use crate::access::Agent;
use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::element::{Element, Number};
use crate::queue::{Addend, Work};
use crate::state::{State, calls};

calls!(control_call(s, a) {
    "couloirSimFill" => s.launch(a[0], Work::Fill { at: a[1], len: a.nonzero(2)?, word: a[3] }),
    "couloirSimCheck" => s.launch(a[0], Work::Check { at: a[1], len: a.nonzero(2)?, word: a[3] }),
    "couloirSimCopy" => s.launch(a[0], Work::Copy { to: a[1], from: a[2], len: a.nonzero(3)? }),
    "couloirSimAdd" => {
        let (len, element, scale) = (a.nonzero(4)?.saturating_mul(4), Element::Float32, Number::Integer(1));
        s.launch(a[0], Work::Add { to: a[1], left: a[2], right: Addend::At(a[3]), len, element, scale })
    },
    "couloirSimDrainLaunchQueue" => s.drain_launch_queue(),
    "couloirSimStall" => {
        let id = s.find_stream(a[0])?;
        s.stream(id).stalled = a.int(1) != 0;
        Ok(())
    },
    "couloirSimQueued" => {
        let id = s.find_stream(a[0])?;
        a.out(1)?.put(s.stream(id).queue.len())
    },
    "couloirSimTakeMemory" => {
        let device = s.device_index(a.int(0))?;
        let available = s.config.capacity.saturating_sub(s.used_bytes(device)?);
        s.devices[device].taken_by_others = a[1].min(available);
        Ok(())
    },
    "couloirSimPeek" => {
        let (to, runs) = (a.nonzero(0)?, s.load(Agent::Caller, a.nonzero(1)?, a.nonzero(2)?));
        runs.and_then(|runs| s.store(Agent::Caller, to, &runs)).or_else(|why| refuse(RT_PARAM_INVALID, why))
    },
    "couloirSimRefuse" => refuse(RT_FEATURE_NOT_SUPPORT, format!("the simulator cannot run {}", a.text(0)?)),
    "couloirSimSet" => s.config.set(&a.text(0)?, &a.text(1)?).or_else(|why| refuse(INVALID_PARAM, why)),
});

impl State {
    fn launch(&mut self, address: u64, work: Work) -> Outcome {
        let id = self.find_stream(address)?;
        if !self.config.launch_queue {
            return self.submit(id, work);
        }
        if self.capture_of(id).is_none() {
            self.check_launch(work, id);
        }
        self.launch_queue.queue.push(work);
        self.launch_queue.streams.push_back(self.streams[&id].address);
        Ok(())
    }

    fn drain_launch_queue(&mut self) -> Outcome {
        let mut launches = std::mem::take(&mut self.launch_queue);
        let mut all_accepted = true;
        while let Some((address, work)) = launches.streams.pop_front().zip(launches.queue.pop()) {
            all_accepted &= self.find_stream(address).and_then(|id| self.submit(id, work)).is_ok();
        }
        require(all_accepted, RT_AICORE_EXCEPTION, "a queued launch lost its stream or its memory")
    }
}
