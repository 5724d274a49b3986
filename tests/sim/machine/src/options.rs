//! Options for operators, streams and the compiler. They are checked and kept, and change nothing else.

use crate::args::{Args, Outcome, require};
use crate::code::*;
use crate::state::{State, calls};

const LAST_COMPILE_OPTION: i32 = 16;
const JIT_COMPILE: i32 = 10;

#[derive(Default)]
pub(crate) struct Options {
    compiler: [Option<String>; LAST_COMPILE_OPTION as usize + 1],
    system: [i64; 3],
}

calls!(option_call(s, a) {
    "aclSetCompileopt" => {
        s.options.compiler[compile_option(a)?] = Some(a.text(1)?);
        Ok(())
    },
    "aclGetCompileopt" => {
        let value = s.compile_option_value(a)?;
        require(a[2] > value.len() as u64, INVALID_PARAM, "the buffer is too short")?;
        a.put_text(1, value)
    },
    "aclrtSetSysParamOpt" => s.set_system_option(a),
    "aclrtCtxSetSysParamOpt" => s.context().and_then(|_| s.set_system_option(a)),
    "aclrtGetSysParamOpt" => a.out(1)?.put(s.options.system[system_option(a)?]),
    "aclrtSetDeviceSatMode" => s.context().and_then(|_| require_switch(a[0])),
    "aclrtSetOpExecuteTimeOut" | "aclrtSetOpWaitTimeout" => Ok(()),
    "aclrtSetOpExecuteTimeOutV2" => a.out(1)?.put(a[0]),
    "aclrtSetStreamFailureMode" | "aclrtSetStreamOverflowSwitch" => {
        s.find_stream(a[0]).and_then(|_| require_switch(a[1]))
    },
    "aclrtSetStreamAttribute" => {
        require((1..=5).contains(&a.int(1)), INVALID_PARAM, "no such attribute")?;
        a.nonzero(2)?;
        s.find_stream(a[0]).map(drop)
    },
});

fn require_switch(value: u64) -> Outcome {
    require(value <= 1, INVALID_PARAM, "the value must be 0 or 1")
}

fn compile_option(args: Args) -> Outcome<usize> {
    require((0..=LAST_COMPILE_OPTION).contains(&args.int(0)), INVALID_PARAM, "no such option")?;
    Ok(args[0] as usize)
}

fn system_option(args: Args) -> Outcome<usize> {
    require((0..=2).contains(&args.int(0)), INVALID_PARAM, "no such option")?;
    Ok(args[0] as usize)
}

impl State {
    fn compile_option_value(&self, args: Args) -> Outcome<&str> {
        let default = if args.int(0) == JIT_COMPILE { "disable" } else { "" };
        Ok(self.options.compiler[compile_option(args)?].as_deref().unwrap_or(default))
    }

    /// Counts the final NUL. An option with no value has size 0.
    pub(crate) fn compile_option_size(&self, args: Args) -> Outcome<u64> {
        let value = self.compile_option_value(args)?;
        Ok(if value.is_empty() { 0 } else { value.len() as u64 + 1 })
    }

    fn set_system_option(&mut self, args: Args) -> Outcome {
        require(args[1] <= 3, INVALID_PARAM, "no such value")?;
        self.options.system[system_option(args)?] = args[1] as i64;
        Ok(())
    }
}
