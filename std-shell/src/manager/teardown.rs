//! The end of an epoch: what is freed, in which order, and what has to stay.

use std::sync::Arc;

use couloir_core::{After, ExtentKind, Refusal};

use super::epoch::{Epoch, Place};
use super::{Error, Result, Usage};
use crate::Pool;

/// What [`finalize`](super::MemManager::finalize) found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finalized {
    /// What was still live. It has been freed, apart from what is `kept`.
    pub live: Usage,
    /// Memory that it would not have been safe to free, each with the reason. Borrowed memory goes with its
    /// borrower; the rest stays until the process ends.
    pub kept: Vec<(String, Error)>,
}

/// Closes a pool, which waits for the device first. If some of it is borrowed or registered, the rest still goes:
/// its plain blocks, and those that `free_owned` frees.
fn close(pool: &Pool, free_owned: &dyn Fn()) -> Result<()> {
    let mut closed = pool.close();
    // A passing driver fault gets a second try.
    if matches!(closed, Err(crate::Error::Driver(_))) {
        closed = pool.close();
    }
    match closed {
        // The parent frees it.
        Err(crate::Error::Refused(Refusal::Forked)) => return Ok(()),
        Err(crate::Error::Refused(Refusal::Pinned)) => {
            pool.driver().quiesce().map_err(|_| Refusal::TimedOut)?;
            free_owned();
            for extent in pool.walk() {
                if let ExtentKind::Live(live) = extent.kind {
                    // Pinned blocks, and those that a buffer owns, refuse.
                    let _ = pool.free(live.block.addr());
                }
            }
            pool.trim(0)?;
        }
        _ => {}
    }
    Ok(closed?)
}

impl Place {
    fn free_keys_and_sessions(&self) {
        for (key, _) in self.keyed.entries() {
            while self.keyed.release(&key).is_ok_and(|users| users > 0) {}
        }
        self.sessions
            .list()
            .into_iter()
            .for_each(|(session, _)| _ = self.free_session(session, After::OwnStream));
    }
}

/// Frees all that a closed epoch holds.
pub(super) fn tear_down(epoch: &Arc<Epoch>) -> Finalized {
    let live = epoch.usage();
    // Remote peers lose access before any memory goes.
    let mut kept = epoch.deregister_all();
    let mut in_use = false;
    let mut closed = |what: String, pool: &Pool, free_owned: &dyn Fn()| {
        let Err(error) = close(pool, free_owned) else { return true };
        in_use |= error != Refusal::Pinned.into();
        kept.push((what, error));
        false
    };
    for place in epoch.places() {
        let name = format!("{} on device {}", place.kind.memory(), place.device);
        closed(format!("the pool of {name}"), &place.pool, &|| place.free_keys_and_sessions());
        if let Some(rdma) = place.rdma.get() {
            let name = format!("the RDMA pool of {name}");
            if closed(name.clone(), &rdma.pool, &|| ()) && !rdma.is_exposed() {
                closed(name, &rdma.backing, &|| ());
            }
        }
    }
    for host in epoch.hosts.iter().filter_map(|slot| slot.get()) {
        closed(format!("the host pool of {}", host.memory), &host.pool, &|| ());
        host.drop_adopted();
    }
    kept.extend(epoch.variables.free_all(&epoch.machine));
    if in_use {
        std::mem::forget(epoch.clone());
    }

    let mut devices: Vec<u32> = epoch.places().map(|place| place.device).collect();
    devices.dedup();
    if devices.is_empty() {
        devices.push(0);
    }
    let hooks = std::mem::take(&mut *epoch.hooks.lock());
    for hooks in hooks.started {
        devices.iter().for_each(|&device| hooks.release_resource(device));
        hooks.finalize();
    }
    Finalized { live, kept }
}
