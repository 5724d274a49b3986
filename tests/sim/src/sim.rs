//! One test's machine, and the libraries that lead to it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use couloir_sim_machine::{Config, Failure, Machine, Rule};
use tempfile::TempDir;

use crate::gate::Gate;
use crate::library::PrivateCopy;

/// A simulated machine that no other test shares. It dereferences to [`Machine`], which has the gauges.
/// Clones are handles to the same machine.
#[derive(Clone)]
pub struct Sim(Arc<Shared>);

struct Shared {
    machine: Arc<Machine>,
    hidden: Vec<String>,
    acl: OnceLock<PrivateCopy>,
    gmem: OnceLock<PrivateCopy>,
    hccl: OnceLock<PrivateCopy>,
    directory: TempDir,
    /// The card's folder, if the harness made it. It goes with the last machine on the card.
    card: Option<Arc<TempDir>>,
}

impl Deref for Sim {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0.machine
    }
}

impl Default for Sim {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl Sim {
    /// A new machine. Its libraries export only what its profile has.
    pub fn new(config: Config) -> Self {
        Self::without_symbols(config, &[])
    }

    /// A new machine whose libraries also lack these symbols.
    pub fn without_symbols(config: Config, symbols: &[&str]) -> Self {
        Self::build(config, symbols, None)
    }

    /// A new machine on a card of its own, which [`Sim::other_process`] and children in [`Sim::env`] share.
    pub fn on_new_card(config: Config) -> Self {
        let card = TempDir::with_prefix("couloir-card").expect("a directory can be made");
        Self::build(config.card(card.path().into()), &[], Some(Arc::new(card)))
    }

    /// Another process on this machine's card, with the same settings. Dropping it is that process's death,
    /// once the code under test has closed its libraries.
    #[track_caller]
    pub fn other_process(&self) -> Self {
        let config = self.config();
        assert!(config.card != Path::new(""), "the machine is on no card");
        Self::build(config, &[], self.0.card.clone())
    }

    fn build(config: Config, symbols: &[&str], card: Option<Arc<TempDir>>) -> Self {
        let mut hidden: Vec<_> = config.profile.missing_calls().map(String::from).collect();
        hidden.extend(symbols.iter().map(|&symbol| symbol.into()));
        // The build directory allows execution, which the system's temporary one may not.
        let directory = TempDir::with_prefix_in("machine", env!("OUT_DIR")).expect("a directory can be made");
        let (acl, gmem, hccl) = Default::default();
        Self(Arc::new(Shared {
            machine: Arc::new(Machine::new(config)),
            hidden,
            acl,
            gmem,
            hccl,
            directory,
            card,
        }))
    }

    fn library<'a>(&self, copy: &'a OnceLock<PrivateCopy>, file: &str) -> &'a PrivateCopy {
        let Shared { machine, hidden, directory, .. } = &*self.0;
        copy.get_or_init(|| PrivateCopy::new(directory.path(), file, hidden, machine.clone()))
    }

    fn acl(&self) -> &PrivateCopy {
        self.library(&self.0.acl, "libascendcl.so")
    }

    fn gmem(&self) -> &PrivateCopy {
        self.library(&self.0.gmem, "libgmem.so")
    }

    fn hccl(&self) -> &PrivateCopy {
        self.library(&self.0.hccl, "libhccl.so")
    }

    /// This machine's `libascendcl.so`.
    pub fn acl_path(&self) -> &Path {
        &self.acl().path
    }

    /// This machine's `libgmem.so`.
    pub fn gmem_path(&self) -> &Path {
        &self.gmem().path
    }

    /// This machine's `libhccl.so`.
    pub fn hccl_path(&self) -> &Path {
        &self.hccl().path
    }

    /// A function of the libraries, if they export it. Calls through it count as the client's.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to the function, and must not be called once the `Sim` is gone.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        let library = match name {
            _ if name.starts_with("gmem") => self.gmem(),
            _ if name.starts_with("Hc") => self.hccl(),
            _ => self.acl(),
        };
        // SAFETY: passed on from our caller.
        unsafe { library.symbol(name) }
    }

    /// The environment in which a child process gets a new machine with these settings and libraries. With
    /// a card, the child is another process on it.
    pub fn env(&self) -> Vec<(String, OsString)> {
        let report = self.0.directory.path().join("report");
        let paths = [
            ("COULOIR_ACL_LIB", self.acl_path()),
            ("COULOIR_GMEM_LIB", self.gmem_path()),
            ("COULOIR_HCCL_LIB", self.hccl_path()),
            ("COULOIR_SIM_REPORT", &report),
        ];
        let settings = self.config().variables().into_iter().map(|(name, value)| (name, value.into()));
        paths.into_iter().map(|(name, path)| (name.into(), path.into())).chain(settings).collect()
    }

    /// Takes what children run in [`Sim::env`] reported as they exited, summed: `violations`, `leaks`,
    /// `calls`, `peak_physical.N` for each device, `reserved_addresses`, `peak_reserved_addresses`,
    /// `mappings`, `peak_mappings`, and the count of each call made, under its name.
    #[track_caller]
    pub fn child_report(&self) -> BTreeMap<String, u64> {
        let path = self.0.directory.path().join("report");
        let text = std::fs::read_to_string(&path).expect("a child called the simulator and exited");
        std::fs::remove_file(path).expect("the report can be removed");
        let mut report = BTreeMap::new();
        for (name, value) in text.lines().filter_map(|line| line.split_once(' ')) {
            *report.entry(name.into()).or_default() += value.parse::<u64>().expect("values are numbers");
        }
        report
    }

    /// Fails the client's `k`-th call from now, counting from 1. Fetching an error's text does not count.
    pub fn fail_nth(&self, k: u64) {
        self.fail(Failure {
            call: None,
            skip: k.checked_sub(1).expect("k counts from 1"),
            times: 1,
            code: None,
        });
    }

    /// Fails the client's next call of this name.
    pub fn fail_next(&self, call: &str, code: i32) {
        self.fail(Failure { call: Some(call.into()), skip: 0, times: 1, code: Some(code) });
    }

    /// Fails every call of this name, until [`Machine::stop_failing`].
    pub fn fail_always(&self, call: &str, code: i32) {
        self.fail(Failure { call: Some(call.into()), skip: 0, times: u64::MAX, code: Some(code) });
    }

    /// Holds the client's next call of this name, before it has any effect.
    pub fn gate(&self, call: &str) -> Gate {
        Gate::new(self, call)
    }

    /// The rule of each violation so far.
    pub fn broken_rules(&self) -> Vec<Rule> {
        self.violations().iter().map(|violation| violation.rule).collect()
    }

    /// Panics if a rule has been broken.
    #[track_caller]
    pub fn assert_no_violations(&self) {
        let all = self.violations();
        assert!(all.is_empty(), "{} violations, first {:#?}", all.len(), &all[..all.len().min(5)]);
    }

    /// Panics if a rule has been broken, or if the client still holds anything.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.assert_no_violations();
        let all = self.leaks();
        assert!(all.is_empty(), "{} leaks, first {:x?}", all.len(), &all[..all.len().min(10)]);
    }
}
