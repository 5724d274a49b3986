//! The places in the program that a block's story names: a stack, and the framework's operator that was running.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::hash::BuildHasher;
use std::sync::LazyLock;

use couloir_core::Site;
use foldhash::quality::FixedState;

use crate::os::lock::{ForkLock, InitLock};
use crate::stacks::{self, Stack, interpreter};

/// Every allocation and free takes a stack, so only the innermost frames are kept. Some native ones are couloir's own.
const INTERPRETED_FRAMES: usize = 16;
const NATIVE_FRAMES: usize = 24;
/// A program that recurses can have a new stack each time. Beyond so many places a new one keeps only its very last calls, and
/// beyond twice as many none.
const MANY_PLACES: usize = 50_000;
const LAST_INTERPRETED_FRAMES: usize = 4;
const LAST_NATIVE_FRAMES: usize = 14;

#[derive(Clone)]
pub(super) struct Place {
    frames: Box<[usize]>,
    is_interpreted: bool,
    /// With the one that it runs inside, if any.
    operator: Option<(Box<str>, Option<Site>)>,
}

/// By hash. None is ever forgotten, since any block may name it.
static PLACES: LazyLock<ForkLock<HashMap<Site, Place, FixedState>>> = LazyLock::new(|| {
    stacks::join_fork_registry();
    ForkLock::default()
});

thread_local! {
    /// The operators that this thread is in, the innermost last.
    static OPERATORS: RefCell<Vec<Site>> = const { RefCell::new(Vec::new()) };
}

/// Makes sure that nothing is left to set up when a stack is first wanted, which a fork could interrupt.
pub(super) fn prepare() {
    LazyLock::force(&PLACES);
}

fn remember(operator: Option<(&str, Option<Site>)>) -> Site {
    let stack = Stack::innermost(INTERPRETED_FRAMES, NATIVE_FRAMES);
    let site_of = |frames: &[usize]| Site(FixedState::default().hash_one((frames, operator)));
    let (whole, mut places) = (site_of(stack.frames()), PLACES.lock());
    if places.contains_key(&whole) {
        return whole;
    }
    let (all, is_interpreted) = (stack.frames(), stack.is_interpreted);
    let frames = match places.len() / MANY_PLACES {
        0 => all,
        1 => &all[..all.len().min(if is_interpreted { LAST_INTERPRETED_FRAMES } else { LAST_NATIVE_FRAMES })],
        _ => &[],
    };
    let site = site_of(frames);
    places.entry(site).or_insert_with(|| Place {
        frames: frames.into(),
        is_interpreted,
        operator: operator.map(|(name, outer)| (name.into(), outer)),
    });
    site
}

fn current_operator() -> Option<Site> {
    OPERATORS.try_with(|operators| operators.borrow().last().copied()).ok().flatten()
}

/// Where the calling thread is. Inside an operator, that is where the operator was called.
pub(crate) fn here() -> Site {
    current_operator().unwrap_or_else(|| remember(None))
}

/// Until [`leave_operator`], what the calling thread does is done by the operator with this `name`.
pub fn enter_operator(name: &str) {
    let site = remember(Some((name, current_operator())));
    let _ = OPERATORS.try_with(|operators| operators.borrow_mut().push(site));
}

/// Undoes the latest [`enter_operator`].
pub fn leave_operator() {
    let _ = OPERATORS.try_with(|operators| operators.borrow_mut().pop());
}

impl Place {
    pub(super) fn of(site: Site) -> Option<Self> {
        PLACES.lock().get(&site).cloned()
    }

    /// Such as `aten::empty, inside my::kernel`.
    pub(super) fn operator(&self) -> Option<String> {
        let (name, outer) = self.operator.as_ref()?;
        let outer = outer.and_then(Self::of).and_then(|outer| outer.operator());
        Some(outer.map_or_else(|| name.to_string(), |outer| format!("{name}, inside {outer}")))
    }

    /// The calls that were under way, the innermost first.
    pub(super) fn frames(&self) -> Vec<Call> {
        if self.is_interpreted {
            let lines = self.frames.iter().filter_map(|&key| interpreter::line(key));
            let call = |line: interpreter::Line| Call {
                function: line.function.into(),
                source: Some(format!("{}:{}", line.file, line.number)),
            };
            let mut lines: Vec<_> = lines.collect();
            // The frames that only pass a call on to an operator say nothing.
            let caller = lines.iter().position(|line| !line.file.contains("/torch/_")).unwrap_or(0);
            return lines.drain(caller..).map(call).collect();
        }
        let mut calls: Vec<_> = self.frames.iter().flat_map(|&addr| native_calls(addr)).collect();
        // Short debug information has no paths in its names, but then it says where this crate's source is.
        let sources = calls.iter().filter_map(|call| call.source.as_deref());
        let folder = sources
            .filter_map(|source| source.split_once("stacks/stack.rs"))
            .map(|it| it.0.to_owned())
            .next();
        let is_ours = |call: &Call| {
            let is_named = ["couloir::", "couloir_"]
                .iter()
                .any(|it| call.function.trim_start_matches('<').starts_with(it));
            is_named
                || call
                    .source
                    .as_ref()
                    .zip(folder.as_ref())
                    .is_some_and(|(source, it)| source.starts_with(it))
        };
        // Rust's runtime marks where its own frames begin.
        let runtime = calls.iter().position(|call| call.function.contains("__rust_begin_short_backtrace"));
        calls.truncate(runtime.unwrap_or(calls.len()));
        // The program's call of couloir is the last to leave out.
        let ours = calls.iter().rposition(is_ours).filter(|&last| last + 1 < calls.len());
        calls.split_off(ours.map_or(0, |last| last + 1))
    }
}

/// One line of a stack.
pub(super) struct Call {
    function: String,
    source: Option<String>,
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.source.iter().try_for_each(|source| write!(out, "{source} in "))?;
        out.write_str(&self.function)
    }
}

/// The function that `addr` returns to, after those that are inlined there.
fn native_calls(addr: usize) -> Vec<Call> {
    static RESOLVING: InitLock = InitLock::new();
    let mut calls = Vec::new();
    let mut keep = |symbol: &backtrace::Symbol| {
        let function = symbol.name().map_or_else(|| format!("{addr:#x}"), |name| format!("{name:#}"));
        let source = symbol.filename_raw().zip(symbol.lineno());
        let source = source.map(|(file, line)| match file {
            backtrace::BytesOrWideString::Bytes(file) => format!("{}:{line}", String::from_utf8_lossy(file)),
            backtrace::BytesOrWideString::Wide(file) => format!("{}:{line}", String::from_utf16_lossy(file)),
        });
        calls.push(Call { function, source });
    };
    if let Ok(_alone) = RESOLVING.enter() {
        // SAFETY: the lock keeps other threads out, and nothing else in couloir resolves with this crate.
        unsafe { backtrace::resolve_unsynchronized(std::ptr::without_provenance_mut(addr), &mut keep) };
    }
    if calls.is_empty() {
        calls.push(Call { function: format!("{addr:#x}"), source: None });
    }
    calls
}
