//! The end of an instance: what is freed, in which order, and what has to stay.

use std::sync::Arc;

use couloir_core::{ExtentKind, Refusal};

use super::instance::Instance;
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

/// Frees all that a closed instance holds.
pub(super) fn tear_down(instance: &Arc<Instance>) -> Finalized {
    let live = instance.usage();
    // Remote peers lose access before any memory goes.
    let mut kept = instance.deregister_all();
    let mut in_use = false;
    let mut closed = |what: String, pool: &Pool, free_owned: &dyn Fn()| {
        let Err(error) = close(pool, free_owned) else { return true };
        in_use |= error != Refusal::Pinned.into();
        kept.push((what, error));
        false
    };
    for pools in instance.pools.iter() {
        let name = format!("{} on device {}", pools.kind.memory(), pools.device);
        closed(format!("the pool of {name}"), &pools.pool, &|| pools.free_keys_and_sessions());
        if let Some(rdma) = pools.rdma.get() {
            let name = format!("the RDMA pool of {name}");
            if closed(name.clone(), &rdma.pool, &|| ())
                && !rdma.exposed.load(std::sync::atomic::Ordering::Relaxed)
            {
                closed(name, &rdma.backing, &|| ());
            }
        }
    }
    for host in instance.hosts.iter().filter_map(|slot| slot.get()) {
        closed(format!("the host pool of {}", host.memory), &host.pool, &|| ());
        host.drop_adopted();
    }
    kept.extend(instance.variables.free_all(&instance.devices));
    if in_use {
        std::mem::forget(instance.clone());
    }

    let mut devices: Vec<u32> = instance.pools.iter().map(|pools| pools.device).collect();
    devices.dedup();
    if devices.is_empty() {
        devices.push(0);
    }
    let hooks = std::mem::take(&mut *instance.hooks.lock());
    for hooks in hooks.started {
        devices.iter().for_each(|&device| hooks.release_resource(device));
        hooks.finalize();
    }
    Finalized { live, kept }
}
