use couloir_sim::{Config, Rule, Sim, code::*};

use crate::client::*;

const FLOAT32: u64 = 0;
const FLOAT16: u64 = 1;
const UINT8: u64 = 4;
const FLOAT64: u64 = 11;
const BFLOAT16: u64 = 27;

/// A tensor of one dimension.
fn view(sim: &Sim, storage: u64, data_type: u64, [offset, count, stride]: [u64; 3]) -> u64 {
    let (shape, strides) = (&raw const count as u64, &raw const stride as u64);
    invoke(sim, "aclCreateTensor", &[shape, 1, data_type, strides, offset, 2, shape, 1, storage])
}

fn scalar(sim: &Sim, value: f64) -> u64 {
    invoke(sim, "aclCreateScalar", &[&raw const value as u64, FLOAT64])
}

/// Gives the size of the workspace and the executor.
fn plan(sim: &Sim, name: &str, args: &[u64]) -> Result<(u64, u64), i32> {
    let (mut size, mut executor) = (0u64, 0u64);
    let args = [args, &[&raw mut size as u64, &raw mut executor as u64]].concat();
    match invoke(sim, &format!("{name}GetWorkspaceSize"), &args) as i32 {
        0 => Ok((size, executor)),
        code => Err(code),
    }
}

fn run(sim: &Sim, name: &str, args: &[u64]) {
    assert_eq!(invoke(sim, name, &[0, 0, plan(sim, name, args).unwrap().1, 0]) as i32, 0);
    sim.sync_device();
}

#[test]
fn a_fill_writes_its_view_alone_and_rounds_to_the_type() {
    let sim = opened(Config::default());
    let block = sim.malloc(64);
    let cases = [
        (FLOAT16, -2.7, 0xC166u16),
        (FLOAT16, 65504.0, 0x7BFF),
        (FLOAT16, 1e9, 0x7C00),
        (FLOAT16, 6e-8, 0x0001),
        (BFLOAT16, -2.7, 0xC02D),
    ];
    for (data_type, value, bits) in cases {
        run(&sim, "aclnnInplaceZero", &[view(&sim, block, UINT8, [0, 8, 1])]);
        run(&sim, "aclnnInplaceFillScalar", &[view(&sim, block, data_type, [1, 2, 1]), scalar(&sim, value)]);
        assert_eq!(sim.read(block, 8), [0, bits, bits, 0].map(u16::to_le_bytes).concat(), "{value}");
    }
}

#[test]
fn a_sum_scales_its_right_side_and_wraps_integers() {
    let sim = opened(Config::default());
    let (left, right, three) = (sim.malloc(64), sim.malloc(64), scalar(&sim, 3.0));
    let pair = |block, data_type| view(&sim, block, data_type, [0, 2, 1]);
    sim.write(left, &[1.0, 2.0].map(f32::to_le_bytes).concat());
    sim.write(right, &[0.5, -4.0].map(f32::to_le_bytes).concat());
    run(&sim, "aclnnInplaceAdd", &[pair(left, FLOAT32), pair(right, FLOAT32), three]);
    assert_eq!(sim.read(left, 8), [2.5, -10.0].map(f32::to_le_bytes).concat());

    sim.write(left, &[250, 1]);
    run(&sim, "aclnnAdds", &[pair(left, UINT8), three, three, pair(right, UINT8)]);
    assert_eq!((sim.read(left, 2), sim.read(right, 2)), (vec![250, 1], vec![3, 10]));
}

#[test]
fn what_an_operator_cannot_do_is_an_error() {
    let sim = opened(Config::default());
    let (block, one) = (sim.malloc(64), scalar(&sim, 1.0));
    let tensor = |data_type, count, stride| view(&sim, block, data_type, [0, count, stride]);
    assert_eq!(plan(&sim, "aclnnInplaceZero", &[tensor(UINT8, 4, 2)]), Err(ACLNN_PARAM_INVALID));
    assert_eq!(plan(&sim, "aclnnInplaceZero", &[0]), Err(ACLNN_PARAM_NULLPTR));
    for (left, right, count) in [(UINT8, UINT8, 1), (UINT8, FLOAT32, 4), (FLOAT16, FLOAT16, 4)] {
        let args = [tensor(left, 4, 1), tensor(right, count, 1), one];
        assert_eq!(plan(&sim, "aclnnInplaceAdd", &args), Err(ACLNN_PARAM_INVALID));
    }
}

#[test]
fn an_operator_uses_its_workspace_until_it_has_run() {
    let sim = opened(Config::default().operator_workspace(256));
    let (tensor, workspace) = (view(&sim, sim.malloc(64), UINT8, [0, 4, 1]), sim.malloc(256));
    let (size, executor) = plan(&sim, "aclnnInplaceOne", &[tensor]).unwrap();
    assert_eq!(call!(sim, aclnnInplaceOne(workspace, size - 1, executor, 0)), ACLNN_PARAM_INVALID);
    ok!(sim, aclnnInplaceOne(workspace, size, plan(&sim, "aclnnInplaceOne", &[tensor]).unwrap().1, 0));
    sim.free(workspace);
    assert_eq!(sim.broken_rules(), [Rule::ReleaseUnderWork]);
}
