//! Holders that grow from step to step.

use couloir_cli::holders::growth;
use couloir_cli::trace::Trace;
use couloir_cli::verdict::owner_text;

use crate::commands::couloir;
use crate::dumps::Dump;
use crate::support::{MIB, assert_says, read, recorded};

/// Each one's name, its steps in a row, and its gain in each.
pub(crate) fn growing(trace: &Trace) -> Vec<(String, u64, u64)> {
    let found = growth(trace).unwrap();
    found
        .iter()
        .map(|growth| (owner_text(trace, growth.owner), growth.steps, growth.gained / growth.steps))
        .collect()
}

/// Eight steps, each with a temporary and the rows that `more` gives.
fn steps(more: impl Fn(u64) -> String) -> Trace {
    let step = |step| format!("alloc,t,{}\n{}free,t,\nstep,,\n", 1000 + step, more(step));
    read(format!("op,id,bytes\nalloc,weights,9000\n{}", (0..8).map(step).collect::<String>()))
}

#[test]
fn a_leak_is_named_by_its_size_or_as_blocks_of_various_sizes() {
    assert_eq!(
        growing(&steps(|step| format!("alloc,{step},300\n"))),
        [("blocks of 300 B".to_owned(), 7, 300)]
    );
    let ragged = steps(|step| format!("alloc,{step},{}\n", 300 + step));
    assert_eq!(growing(&ragged), [("blocks of various sizes".to_owned(), 7, 304)]);
    let regrown = |step| {
        format!(
            "alloc,{},{}\n{}",
            step + 1,
            100 * (step + 1),
            format!("free,{step},\n").repeat((step > 0).into())
        )
    };
    assert_eq!(growing(&steps(regrown)), [("blocks of various sizes".to_owned(), 7, 100)]);
}

#[test]
fn warming_up_is_no_leak() {
    assert_eq!(
        growing(&steps(|step| if step < 3 { format!("alloc,{step},300\n") } else { String::new() })),
        []
    );
    for trace in recorded() {
        assert_eq!(growing(trace), [], "{}", trace.name);
    }
}

/// A training loop that keeps each step's loss. `end_step` leaves the sign of a step, if any.
fn training(end_step: impl Fn(&mut Dump, u64)) -> Dump {
    let mut dump = Dump::default();
    for step in 0..5 {
        let activations = [0; 4].map(|_| dump.alloc(50, "forward"));
        dump.alloc(30, "loss");
        activations.into_iter().for_each(|address| dump.discard(address));
        end_step(&mut dump, step);
    }
    dump
}

#[test]
fn a_snapshot_has_steps_where_the_profiler_or_the_optimizer_shows_them() {
    let leak = |steps| [("loss (train.py:88)".to_owned(), steps, 30 * MIB)];
    let profiled = training(|dump, step| dump.annotate(&format!("ProfilerStep#{step}")));
    assert_eq!(growing(&read(profiled.file())), leak(4));
    let two_optimizers = training(|dump, _| {
        dump.annotate("Optimizer.step#Adam.step");
        dump.alloc_together(&[1], "between").into_iter().for_each(|address| dump.discard(address));
        dump.annotate("Optimizer.step#SGD.step");
    });
    assert_eq!(growing(&read(two_optimizers.file())), leak(4));
    let mut by_frames = training(|dump, _| {
        let update = dump.alloc(10, "torch/optim/adam.py step");
        dump.discard(update);
    });
    by_frames.refuse(500, 0);
    assert_eq!(growing(&read(by_frames.file())), leak(3));
    let page = couloir("report - -o -", &[], by_frames.file()).output;
    assert_says(&page, "Memory held by loss (train.py:88) grew by 30.00\u{a0}MiB a step, 3 steps in a row");
    assert_says(&page, "Holders that grow from step to step");
    assert_eq!(growing(&read(training(|_, _| ()).file())), []);
}
