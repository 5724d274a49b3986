//! Arenas that are known by a session's number.

use std::collections::hash_map::Entry;

use couloir_core::{After, ArenaConfig, ArenaStats};

use crate::Arena;
use crate::manager::epoch::{Handle, Map, Place};
use crate::manager::locks::{Guarded, poll};
use crate::manager::usage::Tag;
use crate::manager::{Error, Result};

/// The sessions of one type. Each has an [`Arena`] on each device that it uses.
#[derive(Clone, Debug)]
pub struct SessionScopeMemAllocator(pub(in crate::manager) Handle);

#[derive(Default)]
pub(in crate::manager) struct Sessions(Guarded<Map<u64, Slot>>);

enum Slot {
    Here(Box<Arena>),
    /// A thread has taken the arena, to call the pool without the lock.
    Out(ArenaStats),
}

impl SessionScopeMemAllocator {
    /// Allocates a block that lives until its session is freed. A session needs no opening.
    pub fn malloc(&self, size: u64, session: u64, device: u32) -> Result<u64> {
        let place = self.0.place(device)?;
        if let Some(Slot::Here(arena)) = place.sessions.0.lock().get(&session)
            && let Some(addr) = arena.bump(size, None)
        {
            return Ok(addr);
        }
        let (mut loan, is_new) = place.borrow_session(session, true)?;
        let allocated = loan.arena().allocate(size).map(|block| block.addr());
        loan.ends_session = is_new && allocated.is_err();
        drop(loan);
        allocated.map_err(|error| self.0.explain(error, &format!("session {session}"), device))
    }

    /// Opens a session with a stream, a quota or another chunk size. Its tag is the manager's.
    pub fn open(&self, session: u64, config: ArenaConfig, device: u32) -> Result<()> {
        let place = self.0.place(device)?;
        let arena = place.new_arena(config).map_err(|error| self.0.epoch().unless_closed(error))?;
        match place.sessions.0.lock().entry(session) {
            Entry::Vacant(vacant) => _ = vacant.insert(Slot::Here(arena)),
            Entry::Occupied(_) => return Err(Error::SessionExists(session)),
        }
        Ok(())
    }

    /// Lends an open session's arena to `act`: to align, copy, mark, rewind or reset. The session's other users
    /// wait meanwhile, up to the pool's timeout.
    pub fn with_arena<T>(
        &self,
        session: u64,
        device: u32,
        act: impl FnOnce(&mut Arena) -> crate::Result<T>,
    ) -> Result<T> {
        let place = self.0.existing(device)?.ok_or(Error::UnknownSession(session))?;
        let outcome = act(place.borrow_session(session, false)?.0.arena());
        outcome.map_err(|error| self.0.explain(error, &format!("session {session}"), device))
    }

    /// Frees a session's blocks on `device`, after the work on their streams. The number can then be used again.
    pub fn free(&self, session: u64, device: u32) -> Result<()> {
        self.free_after(session, After::OwnStream, device)
    }

    /// Like [`free`](Self::free), after the work that `after` names.
    pub fn free_after(&self, session: u64, after: After, device: u32) -> Result<()> {
        let freed =
            self.0.existing(device)?.ok_or(Error::UnknownSession(session))?.free_session(session, after);
        freed.or_else(|error| self.0.epoch().ensure_open().and(Err(error)))
    }
}

impl Sessions {
    pub(in crate::manager) fn list(&self) -> Vec<(u64, ArenaStats)> {
        let stats = |slot: &Slot| match slot {
            Slot::Here(arena) => arena.stats(),
            Slot::Out(stats) => *stats,
        };
        self.0.lock().iter().map(|(&session, slot)| (session, stats(slot))).collect()
    }
}

impl Place {
    pub(in crate::manager) fn free_session(&self, session: u64, after: After) -> Result<()> {
        let (mut loan, _) = self.borrow_session(session, false)?;
        loan.arena().reset_after(after)?;
        loan.ends_session = true;
        Ok(())
    }

    fn new_arena(&self, mut config: ArenaConfig) -> crate::Result<Box<Arena>> {
        config.tag = Tag::Session as u16;
        self.pool.arena(config).map(Box::new)
    }

    /// Takes a session's arena out of the table, and says whether it had to be made.
    fn borrow_session(&self, session: u64, create: bool) -> Result<(Loan<'_>, bool)> {
        let taken =
            poll(self.pool.core().config().timeout, || match self.sessions.0.lock().entry(session) {
                Entry::Vacant(vacant) if create => {
                    vacant.insert(Slot::Out(ArenaStats::default()));
                    Some(Ok(None))
                }
                Entry::Vacant(_) => Some(Err(Error::UnknownSession(session))),
                Entry::Occupied(mut slot) => {
                    let Slot::Here(arena) = slot.get() else { return None };
                    let Slot::Here(arena) = slot.insert(Slot::Out(arena.stats())) else { return None };
                    Some(Ok(Some(arena)))
                }
            })??;
        let is_new = taken.is_none();
        let mut loan = Loan { sessions: &self.sessions, session, arena: taken, ends_session: false };
        if is_new {
            loan.arena = Some(self.new_arena(ArenaConfig::new())?);
        }
        Ok((loan, is_new))
    }
}

/// Puts an arena back, or ends its session, however the borrower leaves.
struct Loan<'a> {
    sessions: &'a Sessions,
    session: u64,
    arena: Option<Box<Arena>>,
    ends_session: bool,
}

impl Loan<'_> {
    fn arena(&mut self) -> &mut Arena {
        self.arena.as_mut().expect("a loan is handed out only with its arena")
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut sessions = self.sessions.0.lock();
        match self.arena.take_if(|_| !self.ends_session) {
            Some(arena) => sessions.insert(self.session, Slot::Here(arena)),
            None => sessions.remove(&self.session),
        };
    }
}
