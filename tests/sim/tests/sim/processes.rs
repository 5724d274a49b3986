//! Real processes on a card, which exit or are killed.
// They need a library that plain cc can link.
#![cfg(all(not(sanitized), target_arch = "x86_64"))]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use couloir_sim::{Config, Sim, code::*};

use crate::client::*;

/// A running `holder.c`, with what it printed.
struct Holder {
    child: Child,
    shared: u64,
    event: EventHandle,
}

impl Holder {
    fn start(sim: &Sim, import: Option<u64>) -> Self {
        let libraries = sim.acl_path().parent().unwrap();
        let program = libraries.join("holder");
        let mut compile = Command::new("cc");
        compile.args(["-Wall", "-Wextra", "-Werror", "-Iinclude", "tests/sim/holder.c", "-lascendcl", "-L"]);
        compile.arg(libraries).arg("-o").arg(&program).current_dir(env!("CARGO_MANIFEST_DIR"));
        assert!(compile.status().unwrap().success());

        let mut run = Command::new(program);
        run.args(import.map(|shared| shared.to_string())).envs(sim.env()).env("LD_LIBRARY_PATH", libraries);
        let mut child = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().expect("it gets ready");
        let words: Vec<u64> = line.unwrap().split(' ').map(|word| word.parse().unwrap()).collect();
        Self { child, shared: words[0], event: EventHandle(words[1..].try_into().unwrap()) }
    }

    fn kill(&mut self) {
        self.child.kill().unwrap();
        assert_eq!(self.child.wait().unwrap().code(), None, "it was still running");
    }
}

#[test]
fn a_killed_owner_leaves_only_what_is_imported() {
    let [sim, late] = on_one_card(Config::default().capacity(4 * PAGE));
    let mut owner = Holder::start(&sim, None);
    let (handle, view) = map_import(&sim, owner.shared);
    ok!(sim, aclrtSynchronizeEvent(open_event(&sim, owner.event).unwrap()));
    assert_eq!([free_bytes(&sim), sim.card_exports()], [PAGE, 2]);

    owner.kill();
    assert_eq!([free_bytes(&sim), sim.card_exports()], [3 * PAGE, 0]);
    assert_eq!(sim.read(view + PAGE - 2, 2), [1, 1]);
    assert_eq!(import(&late, owner.shared, 0), Err(RT_INVALID_HANDLE));
    drop_page(&sim, handle, view);
    assert_eq!(free_bytes(&sim), 4 * PAGE);
    assert_eq!(std::fs::read_dir(sim.config().card).unwrap().count(), 2, "only the lock and the ledger");
}

#[test]
fn a_killed_importer_gives_back_the_page_that_it_kept_alive() {
    let [sim] = on_one_card(Config::default());
    let home = reserve(&sim, 1);
    let handle = map_page(&sim, home);
    let mut importer = Holder::start(&sim, export(&sim, handle, 1).ok());
    assert_eq!(sim.read(home, 2), [2, 2]);
    drop_page(&sim, handle, home);
    assert_eq!(sim.card_physical(0), 3 * PAGE);
    importer.kill();
    assert_eq!(sim.card_physical(0), 0);
    sim.assert_clean();
}

#[test]
fn a_wait_for_a_killed_process_fails() {
    let [sim] = on_one_card(Config::default());
    let mut owner = Holder::start(&sim, None);
    let event = open_event(&sim, owner.event).unwrap();
    ok!(sim, aclrtStreamWaitEvent(0, event));
    owner.kill();
    assert_eq!(call!(sim, aclrtSynchronizeEvent(event)), RT_EVENT_SYNC_TIMEOUT);
    assert_eq!(call!(sim, aclrtSynchronizeStream(0)), RT_STREAM_SYNC_TIMEOUT);
}

#[test]
fn a_process_that_exits_reports_and_gives_everything_back() {
    let [sim] = on_one_card(Config::default());
    let mut owner = Holder::start(&sim, None);
    assert_eq!(sim.card_physical(0), 3 * PAGE);
    assert!(owner.child.wait().unwrap().success(), "waiting ends its input");
    assert_eq!([sim.card_physical(0), sim.card_exports()], [0, 0]);
    assert_eq!(sim.child_report()["aclrtMemExportToShareableHandle"], 1);
}
