//! Copies and fills, blocking and queued.

use crate::access::Agent;
use crate::addresses::WINDOW;
use crate::args::{Args, Outcome, require};
use crate::code::*;
use crate::footprint::Touch;
use crate::memory::{Backing, Mapping};
use crate::queue::Work;
use crate::report::Rule;
use crate::state::{State, calls};

calls!(copy_call(s, a) {
    "aclrtMemcpy" => s.copy_now(a),
    "aclrtMemcpyAsync" | "aclrtMemcpyAsyncWithCondition" => s.copy_later(a),
    "aclrtMemset" => s.act_now(fill_of(a)?),
    "aclrtMemsetAsync" => {
        let (work, stream) = (fill_of(a)?, s.own_stream(a[4])?);
        s.submit(stream, work)
    },
});

fn checked_len(args: Args) -> Outcome<u64> {
    require(args[3] != 0, RT_PARAM_INVALID, "the count is 0")?;
    require(args[3] <= args[1], RT_PARAM_INVALID, "the count exceeds the destination's size")?;
    Ok(args[3])
}

fn fill_of(args: Args) -> Outcome<Work> {
    Ok(Work::Fill {
        at: args.nonzero(0)?,
        len: checked_len(args)?,
        word: u64::from_ne_bytes([args[2] as u8; 8]),
    })
}

fn copy_of(args: Args) -> Outcome<Work> {
    Ok(Work::Copy { to: args.nonzero(0)?, from: args.nonzero(2)?, len: checked_len(args)? })
}

impl State {
    /// Copies bytes, and counts those that cross between the host and a device.
    pub(crate) fn copy(&mut self, agent: Agent, to: u64, from: u64, len: u64) -> Result<(), String> {
        let crosses = WINDOW.contains(&to) != WINDOW.contains(&from);
        if crosses && len > self.config.max_moved_copy {
            self.resolve(agent, Touch { start: from, len, writes: false })?;
            self.resolve(agent, Touch::write(to, len))?;
        } else {
            self.store(agent, to, &self.load(agent, from, len)?)?;
        }
        if crosses {
            *if WINDOW.contains(&to) { &mut self.copied.to_device } else { &mut self.copied.to_host } += len;
        }
        Ok(())
    }

    /// Does work at once, waiting for no stream.
    fn act_now(&mut self, work: Work) -> Outcome {
        self.context()?;
        self.forbid_blocking_call_in_capture()?;
        self.check_reach(Agent::Caller, work)?;
        self.check_order(work, None);
        self.perform(Agent::Caller, work)
            .or_else(|why| self.misuse(Rule::BadAccess, RT_DRV_INTERNAL_ERROR, why))
    }

    fn copy_now(&mut self, args: Args) -> Outcome {
        require((0..=5).contains(&args.int(4)), INVALID_PARAM, "no such kind of copy")?;
        let work = copy_of(args)?;
        self.check_copy_by_key([args[0], args[2]], true)?;
        if args[0] == args[2] {
            return self.context().map(drop);
        }
        if let (Some((_, to)), Some((_, from))) = (self.mapping_around(args[0]), self.mapping_around(args[2]))
            && to.device != from.device
        {
            let is_virtual = |mapping: Mapping| matches!(mapping.backing, Backing::Virtual(_));
            if is_virtual(to) || is_virtual(from) || !self.are_peers(to.device, from.device) {
                let detail = "a blocking copy between devices needs peer access and plain memory".into();
                return self.misuse(Rule::BadAccess, RT_DRV_INTERNAL_ERROR, detail);
            }
        }
        self.act_now(work)
    }

    fn copy_later(&mut self, args: Args) -> Outcome {
        let (work, stream) = (copy_of(args)?, self.own_stream(args[5])?);
        let kind = args.int(4);
        require((0..=7).contains(&kind), INVALID_PARAM, "no such kind of copy")?;
        let on_device = (WINDOW.contains(&args[2]), WINDOW.contains(&args[0]));
        require(
            kind != 0 && on_device != (false, false),
            RT_FEATURE_NOT_SUPPORT,
            "both ends are on the host",
        )?;
        let agrees = matches!(
            (kind, on_device),
            (4, _) | (1 | 5, (false, true)) | (2, (true, false)) | (3 | 6 | 7, (true, true))
        );
        require(agrees, RT_PARAM_INVALID, "the kind of copy does not match the addresses")?;
        self.check_copy_by_key([args[0], args[2]], false)?;
        let pageable = |start: u64| !WINDOW.contains(&start) && !self.is_pinned(start, args[3]);
        if !pageable(args[0]) && !pageable(args[2]) {
            self.submit(stream, work)?;
            if on_device.0 != on_device.1 {
                self.hold_for_copy(stream, if on_device.0 { args[2] } else { args[0] }, args[3]);
            }
            return Ok(());
        }
        // With pageable memory the call returns only after the copy.
        self.forbid_blocking_call_in_capture()?;
        self.synchronize_stream(args[5])?;
        self.act_now(work)
    }
}
