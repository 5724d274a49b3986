//! Making, initializing and finalizing a manager.

use std::sync::Arc;

use couloir_core::Refusal;
use once_cell::race::OnceBox;

use super::epoch::{Epoch, Shard};
use super::locks::{Guarded, Turn};
use super::machine::Machine;
use super::types::Kind;
use super::{
    AllocatorManager, Error, Finalized, MemManager, MemType, Result, Transport, teardown, variables,
};
use crate::Config;

static INSTANCE: OnceBox<MemManager> = OnceBox::new();

/// A manager's settings, which are read when it is initialized.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ManagerConfig {
    /// The settings of its pools. The limit and the headroom apply to each device.
    pub pool: Config,
    /// `COULOIR_JOB`: processes of one user share variables only within a job. Default: `JOB_ID`, or else
    /// `SLURM_JOB_ID`, or else the process group.
    pub job: Option<String>,
}

impl From<Config> for ManagerConfig {
    fn from(pool: Config) -> Self {
        Self { pool, job: None }
    }
}

#[derive(Clone, Default)]
pub(super) struct Settings {
    /// The process's manager has none until it is configured.
    config: Option<Arc<ManagerConfig>>,
    hooks: Option<Arc<dyn AllocatorManager>>,
    pub(super) transport: Option<Arc<dyn Transport>>,
}

impl MemManager {
    /// A manager of its own, which is not initialized yet.
    #[must_use]
    pub fn new(config: impl Into<ManagerConfig>) -> Self {
        Self::with(Settings { config: Some(Arc::new(config.into())), ..Settings::default() })
    }

    /// The process's manager. Unless it is [configured](Self::configure), it takes its settings from the
    /// environment and shares each device's budget with the process's device allocator.
    ///
    /// It is never dropped, so nothing calls a driver as the process exits; it only gives up its shared variables.
    pub fn instance() -> &'static Self {
        extern "C" fn leave_variables() {
            if let Some(Ok(epoch)) = INSTANCE.get().map(MemManager::epoch) {
                epoch.variables.leave_names();
            }
        }
        INSTANCE.get_or_init(|| {
            // SAFETY: the handler is a plain function of this library, and does no harm if it runs twice.
            unsafe { libc::atexit(leave_variables) };
            Box::new(Self::with(Settings::default()))
        })
    }

    fn with(settings: Settings) -> Self {
        Self { shards: Default::default(), settings: Guarded::new(settings), gate: Default::default() }
    }

    /// Replaces the settings. Refused while the manager is initialized.
    pub fn configure(&self, config: impl Into<ManagerConfig>) -> Result<()> {
        let _turn = self.enter()?;
        if self.is_initialized() {
            return Err(Refusal::BadConfig("the manager is initialized: finalize it first").into());
        }
        let config = Arc::new(config.into());
        let _dropped_unlocked = self.settings.lock().config.replace(config);
        Ok(())
    }

    /// Chooses the backend and makes `types` usable. It takes no device memory. A later call adds its types to those
    /// there are; after an error nothing has changed.
    pub fn initialize(&self, types: &[MemType]) -> Result<()> {
        let mut kinds = types.iter().map(|&memory| Kind::of(memory)).collect::<Result<Vec<_>>>()?;
        kinds.sort_by_key(|kind| kind.index());
        kinds.dedup();
        let _turn = self.enter()?;
        let Settings { config, hooks, .. } = self.settings.lock().clone();
        let running = self.epoch().ok();
        let epoch = running.clone().map_or_else(|| new_epoch(config), Ok)?;
        kinds.retain(|&kind| !epoch.is_enabled(kind));
        if running.is_none() || !kinds.is_empty() {
            start(&epoch, hooks, &kinds.iter().map(|kind| kind.memory()).collect::<Vec<_>>())?;
        }
        kinds.into_iter().for_each(|kind| epoch.enable(kind));
        if running.is_none() {
            self.publish(Some(&epoch));
        }
        Ok(())
    }

    /// Whether the manager is initialized.
    #[must_use]
    pub fn is_initialized(&self) -> bool {
        self.shard(0).is_ok()
    }

    /// Ends remote access, waits for queued work, frees everything and reports what was still live. Every handle
    /// gives errors from now on, and the manager can be initialized again. It can be repeated, and fails only when
    /// a hook calls it.
    pub fn finalize(&self) -> Result<Finalized> {
        let _turn = self.enter()?;
        let Ok(epoch) = self.epoch() else { return Ok(Finalized::default()) };
        epoch.close()?;
        self.publish(None);
        Ok(teardown::tear_down(&epoch))
    }

    /// Registers an embedder's hooks in place of any others, or with `None` clears them. If the manager is
    /// initialized they are told so now, and supply only the types and devices that have not been used yet. Hooks
    /// that have been initialized are finalized with the manager, even if they are replaced.
    pub fn register_allocator_manager(&self, hooks: Option<Arc<dyn AllocatorManager>>) -> Result<()> {
        let _turn = self.enter()?;
        if let Ok(epoch) = self.epoch() {
            start(&epoch, hooks.clone(), &epoch.types())?;
        }
        let _dropped_unlocked = std::mem::replace(&mut self.settings.lock().hooks, hooks);
        Ok(())
    }

    /// The manager's gate comes before the epoch's, so a hook that is called inside the second must not wait for it.
    fn enter(&self) -> Result<Turn<'_>, Refusal> {
        if self.epoch().is_ok_and(|epoch| epoch.gate.is_held_here()) {
            Err(Refusal::Busy)
        } else {
            self.gate.enter()
        }
    }

    fn publish(&self, epoch: Option<&Arc<Epoch>>) {
        for slot in &self.shards {
            let shard = epoch.map(|epoch| Arc::new(Shard(epoch.clone())));
            let _dropped_unlocked = std::mem::replace(&mut *slot.lock(), shard);
        }
    }
}

fn new_epoch(config: Option<Arc<ManagerConfig>>) -> Result<Arc<Epoch>> {
    let share_budgets = config.is_none();
    let config = config.unwrap_or_default();
    let job = config.job.clone().unwrap_or_else(|| variables::default_job(config.pool.use_env));
    Ok(Arc::new(Epoch::new(Machine::open(&config.pool, share_budgets)?, job)))
}

/// Tells `hooks` of `types`, and makes them the epoch's.
fn start(epoch: &Epoch, hooks: Option<Arc<dyn AllocatorManager>>, types: &[MemType]) -> Result<()> {
    hooks.as_ref().map_or(Ok(()), |hooks| hooks.initialize(types)).map_err(Error::Hook)?;
    let known = &mut *epoch.hooks.lock();
    let new = hooks.as_ref().filter(|new| !known.started.iter().any(|old| Arc::ptr_eq(old, new)));
    known.started.extend(new.cloned());
    known.current = hooks;
    Ok(())
}

impl Drop for MemManager {
    fn drop(&mut self) {
        let Ok(report) = self.finalize() else { return };
        report.live.holdings.iter().for_each(|holding| log::info!("still live at the end: {holding}"));
        report.kept.iter().for_each(|(what, why)| log::warn!("{what} was not freed: {why}"));
    }
}
