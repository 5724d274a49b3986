//! The process, its devices, their contexts and peer access.

use std::ffi::CString;

use crate::args::{Args, Outcome, refuse, require};
use crate::code::*;
use crate::config::Profile;
use crate::report::{Resource, Rule};
use crate::state::{State, calls};

#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(crate) handle: u64,
    pub(crate) device: usize,
    pub(crate) default_stream: u64,
}

calls!(context_call(s, a) {
    "aclInit" => s.init(a),
    "aclFinalize" => s.finalize(),
    "aclFinalizeReference" => s.finalize_reference(a),
    "aclrtGetVersion" => s.version(a),
    "aclrtGetRunMode" => a.out(0)?.put(1u32),
    "aclrtGetDeviceCount" => a.out(0)?.put(s.device_count() as u32),
    "aclrtSetDevice" => s.set_device(a.int(0)),
    "aclrtGetDevice" => match s.context() {
        Err(_) if s.config.default_device => a.out(0)?.put(0i32),
        context => a.out(0)?.put(context?.device as i32),
    },
    "aclrtGetLogicDevIdByUserDevId" => a.out(1)?.put(s.logic_id(s.device_index(a.int(0))?)),
    // Both take the process's number.
    "aclrtGetPhyDevIdByUserDevId" | "aclrtGetPhyDevIdByLogicDevId" => {
        a.out(1)?.put(s.card_device(s.device_index(a.int(0))?) as i32)
    },
    "aclrtGetPrimaryCtxState" => {
        a.out(2)?.put(i32::from(s.devices[s.device_index(a.int(0))?].default_context.is_some()))
    },
    "aclrtResetDevice" => s.reset_device(a.int(0), false),
    "aclrtResetDeviceForce" => s.reset_device(a.int(0), true),
    "aclrtSynchronizeDevice" | "aclrtSynchronizeDeviceWithTimeout" => {
        s.synchronize_device(s.context()?.device)
    },
    "aclrtCreateContext" => s.create_context(a),
    "aclrtDestroyContext" => s.destroy_context(a.nonzero(0)?),
    "aclrtSetCurrentContext" => s.set_context(a.nonzero(0)?),
    "aclrtGetCurrentContext" => a.out(0)?.put(s.context()?.handle),
    "aclrtDeviceGetBareTgid" => a.out(0)?.put(s.bare_tgid()),
    "aclrtDeviceCanAccessPeer" => s.can_access_peer(a),
    "aclrtDeviceEnablePeerAccess" => s.set_peer_access(a, true),
    "aclrtDeviceDisablePeerAccess" => s.set_peer_access(a, false),
});

impl State {
    /// The calling thread's context.
    pub(crate) fn context(&self) -> Outcome<Context> {
        let handle = self.threads.get(&self.thread).and_then(|thread| thread.context);
        match handle.and_then(|handle| self.contexts.get(&handle)) {
            Some(&context) => Ok(context),
            None => refuse(RT_CONTEXT_NULL, "the thread has no context"),
        }
    }

    pub(crate) fn fetch_errors(&mut self) -> u64 {
        let thread = self.this_thread();
        let newest_first: Vec<_> = thread.errors.drain(..).rev().collect();
        thread.fetched = CString::new(newest_first.join("\n")).unwrap_or_default();
        if newest_first.is_empty() { 0 } else { thread.fetched.as_ptr() as u64 }
    }

    pub(crate) fn soc_name(&self) -> u64 {
        match self.config.profile {
            _ if self.config.devices == 0 => 0,
            Profile::Ascend910B | Profile::NoAlias => c"Ascend910B1".as_ptr() as u64,
            Profile::Ascend310P => c"Ascend310P3".as_ptr() as u64,
            Profile::Old => c"Ascend910A".as_ptr() as u64,
        }
    }

    fn init(&mut self, args: Args) -> Outcome {
        let restart = self.finalized && self.config.profile == Profile::Old;
        require(!restart, REPEAT_FINALIZE, "this runtime cannot start again")?;
        if self.init_count == 0 && args[0] != 0 {
            self.read_init_file(&args.text(0)?)?;
        }
        self.finalized = false;
        self.init_count += 1;
        require(self.init_count == 1, REPEAT_INITIALIZE, "the runtime is already initialized")
    }

    /// Of the file's JSON only the default device matters here, and torch_npu allows none but device 0.
    fn read_init_file(&mut self, path: &str) -> Outcome {
        if !path.is_empty() {
            let text = std::fs::read_to_string(path)
                .or_else(|why| refuse(INVALID_FILE, format!("{path}: {why}")))?;
            self.config.default_device |= text.contains("\"default_device\"");
        }
        Ok(())
    }

    fn finalize(&mut self) -> Outcome {
        require(!self.finalized, REPEAT_FINALIZE, "the runtime is already finalized")?;
        for context in self.contexts.clone().into_values() {
            self.close_context(context);
        }
        (self.init_count, self.finalized) = (0, true);
        Ok(())
    }

    fn finalize_reference(&mut self, args: Args) -> Outcome {
        match self.init_count {
            0 | 1 => self.finalize()?,
            _ => self.init_count -= 1,
        }
        args.put_optional(0, self.init_count);
        Ok(())
    }

    fn version(&self, args: Args) -> Outcome {
        let (major, minor, patch) = (args.out(0)?, args.out(1)?, args.out(2)?);
        major.put(1i32)?;
        minor.put(if self.config.profile == Profile::Old { 1i32 } else { 16 })?;
        patch.put(0i32)
    }

    fn open_context(&mut self, device: usize) -> Outcome<u64> {
        let handle = self.new_handle();
        let default_stream = self.open_stream(handle, device)?;
        self.contexts.insert(handle, Context { handle, device, default_stream });
        self.devices[device].contexts += 1;
        Ok(handle)
    }

    /// Its streams and events go with a context, and the device's memory goes with the last one.
    fn close_context(&mut self, context: Context) {
        for stream in self.streams_where(|stream| stream.context == context.handle) {
            self.close_stream(stream);
        }
        self.close_events_of(context.handle);
        self.contexts.remove(&context.handle);
        self.let_go(Resource::Context, context.handle);
        let device = &mut self.devices[context.device];
        if device.default_context == Some(context.handle) {
            (device.default_context, device.references) = (None, 0);
        }
        device.contexts -= 1;
        if device.contexts == 0 {
            device.peers = 0;
            self.drop_memory_of(context.device);
        }
    }

    fn finish_and_close(&mut self, handle: u64) -> Outcome {
        for stream in self.streams_where(|stream| stream.context == handle) {
            self.run_all(stream)?;
        }
        self.close_context(self.contexts[&handle]);
        Ok(())
    }

    fn set_device(&mut self, id: i32) -> Outcome {
        let device = self.device_index(id)?;
        let context = match self.devices[device].default_context {
            Some(context) => context,
            None => self.open_context(device)?,
        };
        self.devices[device].default_context = Some(context);
        self.devices[device].references += 1;
        self.set_context(context)
    }

    /// Gives a thread with no context that of the default device, if there is one.
    pub(crate) fn open_default_device(&mut self) -> Outcome {
        if self.config.default_device && self.context().is_err() { self.set_device(0) } else { Ok(()) }
    }

    fn reset_device(&mut self, id: i32, force: bool) -> Outcome {
        let device = self.device_index(id)?;
        let Some(context) = self.devices[device].default_context else {
            return self.misuse(Rule::WrongRelease, RT_CONTEXT_NULL, format!("device {id} is not set"));
        };
        if force || self.devices[device].references == 1 {
            return self.finish_and_close(context);
        }
        self.devices[device].references -= 1;
        Ok(())
    }

    pub(crate) fn synchronize_device(&mut self, device: usize) -> Outcome {
        let streams = self.streams_where(|stream| stream.device == device);
        streams.iter().try_for_each(|&stream| self.forbid_if_capturing(stream))?;
        streams.iter().try_for_each(|&stream| self.run_all(stream))?;
        streams.iter().for_each(|&stream| self.recycle_copies(stream));
        streams.iter().try_for_each(|&stream| self.report_fault(stream))
    }

    fn create_context(&mut self, args: Args) -> Outcome {
        let out = args.out(0)?;
        let context = self.open_context(self.device_index(args.int(1))?)?;
        self.hold(Resource::Context, context, 0);
        self.set_context(context)?;
        out.put(context)
    }

    fn destroy_context(&mut self, handle: u64) -> Outcome {
        let Some(context) = self.contexts.get(&handle) else { return self.stale("context", handle) };
        if self.devices[context.device].default_context == Some(handle) {
            let detail = "a default context cannot be destroyed".into();
            return self.misuse(Rule::WrongRelease, RT_PARAM_INVALID, detail);
        }
        self.finish_and_close(handle)
    }

    fn set_context(&mut self, handle: u64) -> Outcome {
        if !self.contexts.contains_key(&handle) {
            return self.stale("context", handle);
        }
        self.this_thread().context = Some(handle);
        Ok(())
    }

    fn can_access_peer(&self, args: Args) -> Outcome {
        let (device, peer) = (self.device_index(args.int(1))?, self.device_index(args.int(2))?);
        require(device != peer, INVALID_PARAM, "a device is not its own peer")?;
        args.out(0)?.put(i32::from(self.config.peer_access))
    }

    fn set_peer_access(&mut self, args: Args, on: bool) -> Outcome {
        require(!on || args.int(1) == 0, FEATURE_UNSUPPORTED, "flags must be 0")?;
        let (device, peer) = (self.context()?.device, self.device_index(args.int(0))?);
        require(device != peer, INVALID_PARAM, "a device is not its own peer")?;
        require(self.config.peer_access, RT_FEATURE_NOT_SUPPORT, "the devices are not connected")?;
        require(self.config.peer_enabling, RT_DRV_INTERNAL_ERROR, "the driver refuses peer access")?;
        let peers = &mut self.devices[device].peers;
        *peers = *peers & !(1 << peer) | u64::from(on) << peer;
        Ok(())
    }
}
