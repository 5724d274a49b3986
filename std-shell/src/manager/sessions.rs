//! The arenas of one pool, by session number.

use std::collections::hash_map::Entry;

use couloir_core::{After, ArenaConfig, ArenaStats, Refusal};

use super::usage::{Map, Tag};
use super::{Error, Result};
use crate::os::threads::{self, wait_until};
use crate::os::{fork::Process, lock::ForkLock};
use crate::{Arena, Pool};

pub(super) struct Sessions {
    pool: Pool,
    table: ForkLock<Map<u64, SessionEntry>>,
}

enum SessionEntry {
    Here(Box<Arena>),
    /// A thread has taken the arena, to call the pool without the lock.
    Out(ArenaStats, Borrower),
}

#[derive(Clone, Copy)]
struct Borrower {
    process: Process,
    thread: usize,
}

impl Borrower {
    fn current() -> Self {
        Self { process: Process::current(), thread: threads::current() }
    }

    /// It would not if it is the waiter itself, or was left behind by a fork.
    fn will_return(self) -> bool {
        self.thread != threads::current() && !self.process.has_forked()
    }
}

impl Sessions {
    pub(super) fn new(pool: Pool) -> Self {
        Self { pool, table: ForkLock::default() }
    }

    /// Allocates only if that needs no call to the pool.
    #[inline]
    pub(super) fn bump(&self, session: u64, size: u64) -> Option<u64> {
        if let SessionEntry::Here(arena) = self.table.lock().get(&session)? {
            arena.bump(size, None)
        } else {
            None
        }
    }

    pub(super) fn open(&self, session: u64, config: ArenaConfig) -> Result<()> {
        let arena = self.new_arena(config)?;
        match self.table.lock().entry(session) {
            Entry::Vacant(vacant) => _ = vacant.insert(SessionEntry::Here(arena)),
            Entry::Occupied(_) => return Err(Error::SessionExists(session)),
        }
        Ok(())
    }

    pub(super) fn has(&self, session: u64) -> bool {
        self.table.lock().contains_key(&session)
    }

    pub(super) fn list(&self) -> Vec<(u64, ArenaStats)> {
        let stats = |slot: &SessionEntry| match slot {
            SessionEntry::Here(arena) => arena.stats(),
            SessionEntry::Out(stats, _) => *stats,
        };
        self.table.lock().iter().map(|(&session, slot)| (session, stats(slot))).collect()
    }

    pub(super) fn free(&self, session: u64, after: After) -> Result<()> {
        let (mut loan, _) = self.borrow(session, false)?;
        loan.arena().reset_after(after)?;
        loan.ends_session = true;
        Ok(())
    }

    fn new_arena(&self, mut config: ArenaConfig) -> crate::Result<Box<Arena>> {
        config.tag = Tag::Session as u16;
        self.pool.arena(config).map(Box::new)
    }

    /// Takes a session's arena out of the table, and says whether it had to be made.
    pub(super) fn borrow(&self, session: u64, create: bool) -> Result<(ArenaLoan<'_>, bool)> {
        let taken =
            wait_until(self.pool.core().config().timeout, || match self.table.lock().entry(session) {
                Entry::Vacant(vacant) if create => {
                    vacant.insert(SessionEntry::Out(ArenaStats::default(), Borrower::current()));
                    Some(Ok(None))
                }
                Entry::Vacant(_) => Some(Err(Error::UnknownSession(session))),
                Entry::Occupied(mut slot) => {
                    let stats = match slot.get() {
                        SessionEntry::Here(arena) => arena.stats(),
                        SessionEntry::Out(_, borrower) if borrower.will_return() => return None,
                        SessionEntry::Out(..) => return Some(Err(Refusal::Busy.into())),
                    };
                    let lent = SessionEntry::Out(stats, Borrower::current());
                    let SessionEntry::Here(arena) = slot.insert(lent) else { return None };
                    Some(Ok(Some(arena)))
                }
            })??;
        let is_new = taken.is_none();
        let mut loan = ArenaLoan { sessions: self, session, arena: taken, ends_session: false };
        if is_new {
            loan.arena = Some(self.new_arena(ArenaConfig::new())?);
        }
        Ok((loan, is_new))
    }
}

/// Puts an arena back, or ends its session, however the borrower leaves.
pub(super) struct ArenaLoan<'a> {
    sessions: &'a Sessions,
    session: u64,
    arena: Option<Box<Arena>>,
    pub(super) ends_session: bool,
}

impl ArenaLoan<'_> {
    pub(super) fn arena(&mut self) -> &mut Arena {
        self.arena.as_mut().expect("a loan is handed out only with its arena")
    }
}

impl Drop for ArenaLoan<'_> {
    fn drop(&mut self) {
        let mut sessions = self.sessions.table.lock();
        match self.arena.take_if(|_| !self.ends_session) {
            Some(arena) => sessions.insert(self.session, SessionEntry::Here(arena)),
            None => sessions.remove(&self.session),
        };
    }
}
