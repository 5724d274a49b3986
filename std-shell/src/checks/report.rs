//! The words for a finding, a fault and a block's story.

use std::fmt::{self, Display, Formatter};

use couloir_core::{Check, Finding, FindingKind, Moment, Site, Story, Stream};

use super::sites::Place;

/// Which memory a pool has.
#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) backend: &'static str,
    pub(crate) device: Option<u32>,
}

impl Display for Memory {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self.device {
            Some(device) => write!(out, "on device {device}"),
            None => write!(out, "in {} memory", self.backend),
        }
    }
}

/// A finding, made where the thread is `now`.
pub(super) struct Report<'a> {
    pub(super) finding: &'a Finding,
    pub(super) memory: Memory,
    pub(super) level: Check,
    pub(super) now: Site,
}

impl Display for Report<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Finding { kind, changed, bytes, moment, story, .. } = *self.finding;
        let (size, place) = (story.block.len, Place::of(self.now));
        let operator = place.as_ref().and_then(Place::operator);
        let culprit = operator.as_deref().filter(|_| moment == Moment::AfterOperator);
        let who = culprit.map_or("something".into(), |name| format!("the operator {name}"));
        let offset = i128::from(changed.addr) - i128::from(story.block.addr);
        match kind {
            FindingKind::Overflow => write!(out, "{who} wrote past the end of a block of {size} bytes"),
            FindingKind::Underflow => write!(out, "{who} wrote before the start of a block of {size} bytes"),
            _ => write!(out, "{who} wrote to a block of {size} bytes after its free"),
        }?;
        writeln!(out, ", at offset {offset}")?;

        let shown =
            bytes.iter().take(changed.len as usize).map(|byte| format!(" {byte:02x}")).collect::<String>();
        let more = if changed.len > bytes.len() as u64 { " ..." } else { "" };
        match offset + i128::from(changed.len) - 1 {
            last if last == offset => writeln!(out, "  Offset {offset} has changed, and now reads:{shown}"),
            last => writeln!(out, "  Offsets {offset} to {last} have changed, and now read:{shown}{more}"),
        }?;
        match (moment, &operator) {
            (Moment::AfterOperator, Some(name)) => {
                heading(out, format_args!("Found at the end of {name}, which was called"), place.as_ref())
            }
            (Moment::BeforeOperator, Some(name)) => {
                heading(out, format_args!("The write came before {name}, which was called"), place.as_ref())
            }
            (Moment::AfterFree, _) => writeln!(out, "  Found in the check that each freed block gets."),
            _ => writeln!(out, "  Found in a check of all blocks, some time after the write."),
        }?;
        if let Some(stream) = story.undeclared.filter(|_| kind == FindingKind::LateWrite) {
            writeln!(out, "  Is a record_stream for stream {} missing, or a wait for it?", Named(stream))?;
        } else if culprit.is_none()
            && self.level == Check::Blocks
            && story.operators[0].is_some()
            && kind != FindingKind::LateWrite
        {
            writeln!(
                out,
                "  COULOIR_CHECK=2 checks around each operator, and stops at the one that does it."
            )?;
        }
        Told { story, memory: self.memory }.fmt(out)
    }
}

/// An access to `addr`, which lies in or beside the block of `story`. It may be known `where` that was.
pub(crate) struct Fault {
    pub(crate) addr: u64,
    pub(crate) story: Story,
    pub(crate) memory: Memory,
    pub(crate) site: Option<Site>,
}

impl Display for Fault {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { addr, story, memory, site } = *self;
        let (offset, size) = (i128::from(addr) - i128::from(story.block.addr), story.block.len);
        let side = match addr {
            _ if addr < story.block.addr => "before the start of",
            _ if addr >= story.block.end() => "past the end of",
            _ => "in",
        };
        let state = if story.freed.is_some() { "a freed block" } else { "a block" };
        writeln!(out, "address {addr:#x} lies {side} {state} of {size} bytes, at offset {offset}")?;
        site.iter().try_for_each(|&site| event(out, "Touched", site))?;
        Told { story, memory }.fmt(out)
    }
}

/// A block's story.
pub(crate) struct Told {
    pub(crate) story: Story,
    pub(crate) memory: Memory,
}

impl Display for Told {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Story { block, stream, allocated, freed, operators, declared, undeclared, .. } = self.story;
        write!(out, "  The block has {} bytes at {:#x}, {}", block.len, block.addr, self.memory)?;
        stream.iter().try_for_each(|&stream| write!(out, ", on stream {}", Named(stream)))?;
        writeln!(out, ".")?;
        declared
            .iter()
            .try_for_each(|&it| writeln!(out, "  Its use on stream {} was declared.", Named(it)))?;
        undeclared
            .iter()
            .try_for_each(|&it| writeln!(out, "  Its use on stream {} was not declared.", Named(it)))?;
        let mut users = operators.into_iter().flatten().filter_map(Place::of).peekable();
        users
            .peek()
            .map(|_| writeln!(out, "  The last operators that had it, the latest first:"))
            .transpose()?;
        users.try_for_each(|user| {
            write!(out, "      {}", user.operator().unwrap_or_default())?;
            user.frames().first().iter().try_for_each(|call| write!(out, ", at {call}"))?;
            writeln!(out)
        })?;
        event(out, "Allocated", allocated)?;
        freed.iter().try_for_each(|&site| event(out, "Freed", site))
    }
}

fn event(out: &mut Formatter, what: &str, site: Site) -> fmt::Result {
    let place = Place::of(site);
    match place.as_ref().and_then(Place::operator) {
        Some(operator) => heading(out, format_args!("{what} by the operator {operator}"), place.as_ref()),
        None => heading(out, what, place.as_ref()),
    }
}

/// A line, with the stack of `place` below it.
fn heading(out: &mut Formatter, what: impl Display, place: Option<&Place>) -> fmt::Result {
    let frames = place.map(Place::frames).unwrap_or_default();
    writeln!(out, "  {what}{}", if frames.is_empty() { "." } else { " at:" })?;
    frames.iter().try_for_each(|call| writeln!(out, "      {call}"))
}

struct Named(Stream);

impl Display for Named {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{:#x}", self.0.handle)
    }
}
