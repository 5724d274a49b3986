//! Arenas that are known by a session's number.

use couloir_core::{After, ArenaConfig};

use crate::Arena;
use crate::manager::instance::Handle;
use crate::manager::{Error, Result};

/// The sessions of one type. Each has an [`Arena`] on each device that it uses.
#[derive(Clone, Debug)]
pub struct SessionScopeMemAllocator(pub(in crate::manager) Handle);

impl SessionScopeMemAllocator {
    /// Allocates a block that lives until its session is freed. A session needs no opening.
    pub fn malloc(&self, size: u64, session: u64, device: u32) -> Result<u64> {
        let sessions = &self.0.pools(device)?.sessions;
        if let Some(addr) = sessions.bump(session, size) {
            return Ok(addr);
        }
        let (mut loan, is_new) = sessions.borrow(session, true)?;
        let allocated = loan.arena().allocate(size).map(|block| block.addr());
        loan.ends_session = is_new && allocated.is_err();
        drop(loan);
        allocated.map_err(|error| self.0.explain(error, &format!("session {session}"), device))
    }

    /// Opens a session with a stream, a quota or another chunk size. Its tag is the manager's.
    pub fn open(&self, session: u64, config: ArenaConfig, device: u32) -> Result<()> {
        self.0
            .pools(device)?
            .sessions
            .open(session, config)
            .or_else(|error| self.0.instance().ensure_open().and(Err(error)))
    }

    /// Lends an open session's arena to `act`: to align, copy, mark, rewind or reset. The session's other users
    /// wait meanwhile, and `act` itself is refused the session.
    pub fn with_arena<T>(
        &self,
        session: u64,
        device: u32,
        act: impl FnOnce(&mut Arena) -> crate::Result<T>,
    ) -> Result<T> {
        let pools = self.0.existing(device)?.ok_or(Error::UnknownSession(session))?;
        let outcome = act(pools.sessions.borrow(session, false)?.0.arena());
        outcome.map_err(|error| self.0.explain(error, &format!("session {session}"), device))
    }

    /// Frees a session's blocks on `device`, after the work on their streams. The number can then be used again.
    pub fn free(&self, session: u64, device: u32) -> Result<()> {
        self.free_after(session, After::OwnStream, device)
    }

    /// Like [`free`](Self::free), after the work that `after` names.
    pub fn free_after(&self, session: u64, after: After, device: u32) -> Result<()> {
        let freed =
            self.0.existing(device)?.ok_or(Error::UnknownSession(session))?.sessions.free(session, after);
        freed.or_else(|error| self.0.instance().ensure_open().and(Err(error)))
    }
}
