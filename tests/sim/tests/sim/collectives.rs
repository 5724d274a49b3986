use couloir_sim::{Config, Rule, Sim, code::*};

use crate::client::*;

const FLOAT32: u64 = 4;

fn root_info(sim: &Sim) -> Vec<u8> {
    let mut root = vec![0u8; 4108];
    ok!(sim, HcclGetRootInfo(root.as_mut_ptr()));
    root
}

fn communicator(sim: &Sim) -> u64 {
    let (root, mut comm) = (root_info(sim), 0u64);
    ok!(sim, HcclCommInitRootInfo(1, root.as_ptr(), 0, &raw mut comm));
    comm
}

#[test]
fn a_communicator_has_one_rank_and_a_real_root() {
    let (sim, mut comm) = (opened(Config::default()), 0u64);
    let (root, blank) = (root_info(&sim), vec![0u8; 4108]);
    assert_eq!(call!(sim, HcclCommInitRootInfo(2, root.as_ptr(), 0, &raw mut comm)), HCCL_E_NOT_SUPPORT);
    assert_eq!(call!(sim, HcclCommInitRootInfo(1, root.as_ptr(), 1, &raw mut comm)), HCCL_E_PARA);
    assert_eq!(call!(sim, HcclCommInitRootInfo(1, blank.as_ptr(), 0, &raw mut comm)), HCCL_E_PARA);
    let comm = communicator(&sim);
    assert_eq!(sim.leaks().len(), 1);
    ok!(sim, HcclCommDestroy(comm));
    sim.assert_clean();
    assert_eq!(call!(sim, HcclCommDestroy(comm)), HCCL_E_PARA);
    assert_eq!(sim.broken_rules(), [Rule::StaleHandle]);
}

#[test]
fn captured_collectives_pass_their_whole_input_on_at_each_execution() {
    let sim = opened(Config::default());
    let (comm, stream, [a, b, c, d]) = (communicator(&sim), sim.stream(), [(); 4].map(|()| sim.malloc(64)));
    stream.begin_capture();
    ok!(sim, HcclAllReduce(a, b, 4, FLOAT32, 0, comm, stream.address()));
    ok!(sim, HcclAllGather(b, c, 4, FLOAT32, comm, stream.address()));
    ok!(sim, HcclReduceScatter(c, d, 4, FLOAT32, 0, comm, stream.address()));
    let graph = stream.end_capture().unwrap();
    for byte in [1, 2] {
        sim.write(a, &[byte; 17]);
        sim.write(d, &[0; 17]);
        stream.execute(&graph).unwrap();
        stream.sync();
        assert_eq!(sim.read(d, 17), [&[byte; 16][..], &[0]].concat());
    }
    sim.assert_no_violations();
}

#[test]
fn a_collective_in_place_races_with_a_read_of_its_last_byte() {
    let sim = opened(Config::default());
    let (comm, stream, other, block) = (communicator(&sim), sim.stream(), sim.stream(), sim.malloc(64));
    ok!(sim, HcclBroadcast(block, 4, FLOAT32, 0, comm, stream.address()));
    other.check(block + 16, 1, 0);
    sim.assert_no_violations();
    other.check(block + 15, 1, 0);
    assert_eq!(sim.broken_rules(), [Rule::Race]);
}

#[test]
fn a_collective_checks_its_arguments() {
    let sim = opened(Config::default());
    let (comm, stream, block) = (communicator(&sim), sim.stream().address(), sim.malloc(64));
    assert_eq!(call!(sim, HcclBroadcast(block, 4, FLOAT32, 1, comm, stream)), HCCL_E_PARA);
    assert_eq!(call!(sim, HcclBroadcast(block, 4, 255, 0, comm, stream)), HCCL_E_PARA);
    assert_eq!(call!(sim, HcclAllReduce(block, block, 4, FLOAT32, 4, comm, stream)), HCCL_E_PARA);
    assert_eq!(call!(sim, HcclAllGather(block, 0, 4, FLOAT32, comm, stream)), HCCL_E_PTR);
    assert_eq!(call!(sim, HcclBroadcast(block, 4096, FLOAT32, 0, comm, stream)), HCCL_E_RUNTIME);
    assert_eq!(sim.broken_rules(), [Rule::BadAccess]);
}
