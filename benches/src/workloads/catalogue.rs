//! Whole jobs: those with a name, and those that a seed composes.

use super::job::{GIB, Job, MIB, Tensor};
use super::phases::*;

type Writer = fn() -> Job;

/// Each job's name, and what writes it.
pub const NAMED: [(&str, Writer); 11] = [
    ("lora_offload", || job(|job| offload(job, QWEN_32B, 32))),
    ("lora_offload_after_cache", || {
        job(|job| {
            let cache = kv_cache(job, 54 * GIB, 54);
            job.free(cache);
            offload(job, QWEN_14B, 64);
        })
    }),
    ("expert_offload", || {
        job(|job| {
            let (experts, _) = load_experts(job, 48, 128, 3 * MIB);
            job.free(experts);
            kv_cache(job, 52 * GIB, 1);
        })
    }),
    ("generate_llama2", || with(LLAMA2_7B, |job, _| generate(job, LLAMA2_7B, 16, 256..768))),
    ("generate_llama3", || with(LLAMA3_8B, |job, _| generate(job, LLAMA3_8B, 32, 256..1280))),
    ("long_generation", || with(QWEN_14B, |job, _| generate(job, QWEN_14B, 4, 4096..6144))),
    ("budgeted_cache", || {
        with(LLAMA3_8B, |job, _| _ = budgeted_cache(job, 32 * MIB..512 * MIB, 16 * GIB, 20_000))
    }),
    ("rl_on_one_card", || {
        with(QWEN_1_5B, |job, weights| {
            for round in 0..6 {
                let cache = kv_cache(job, 36 * GIB, 56);
                let rollouts = evaluate(job, QWEN_1_5B, 64..4096, 20);
                job.free(cache);
                let moments = train(job, QWEN_1_5B, &weights, 2048..(8192 + 1024 * round), 4);
                job.free(rollouts.into_iter().chain(moments));
            }
        })
    }),
    ("quantising", || {
        with(QWEN_14B, |job, weights| {
            quantise(job, weights);
            kv_cache(job, 40 * GIB, 96);
        })
    }),
    ("evaluation", || with(LLAMA3_8B, |job, _| _ = evaluate(job, LLAMA3_8B, 128..16384, 400))),
    ("model_swapping", || {
        job(|job| {
            for model in [LLAMA2_7B, QWEN_1_5B, QWEN_14B, QWEN_0_5B, LLAMA3_8B].repeat(3) {
                let (weights, _) = load(job, model, 0);
                evaluate(job, model, 128..4096, 8);
                job.free(weights);
            }
        })
    }),
];

fn job(write: impl FnOnce(&mut Job)) -> Job {
    let mut job = Job::new(1);
    write(&mut job);
    job
}

fn with(model: Model, write: impl FnOnce(&mut Job, Vec<Tensor>)) -> Job {
    job(|job| {
        let (weights, _) = load(job, model, 0);
        write(job, weights);
    })
}

/// The frozen weights make way for a cache, and their adapters stay.
fn offload(job: &mut Job, model: Model, rank: u64) {
    let (weights, _) = load(job, model, rank);
    job.free(weights);
    job.step();
    let parts = 54 - job.live.div_ceil(GIB);
    kv_cache(job, parts * GIB, parts);
}

/// A few phases of any kind and size on a card of 16 to 64 GiB. After each, what earlier ones left stays or goes.
#[must_use]
pub fn composed(seed: u64) -> Job {
    let mut job = Job::new(seed);
    let (card, mut left) = (job.chance.u64(16..=64) * GIB, Vec::new());
    for _ in 0..job.chance.u32(2..=6) {
        let room = card.saturating_sub(job.live).max(4 * GIB);
        left.extend(any_phase(&mut job, room));
        job.step();
        let (gone, kept): (Vec<_>, _) = left.into_iter().partition(|_| job.chance.u8(..3) > 0);
        gone.into_iter().for_each(|tensors| job.free(tensors));
        left = kept;
    }
    job
}

/// Returns the groups of tensors that it leaves.
fn any_phase(job: &mut Job, room: u64) -> Vec<Vec<Tensor>> {
    let models = [QWEN_0_5B, QWEN_1_5B, LLAMA2_7B, LLAMA3_8B, QWEN_14B];
    let fitting: Vec<_> = models.into_iter().filter(|model| model.weight_bytes() < room / 2).collect();
    let model = fitting[job.chance.usize(..fitting.len())];
    let (bytes, (cached, trained)) = (job.chance.u64(room / 8..room / 2), model.token_bytes());
    let kind =
        ["cache", "experts", "entries", "generate", "train", "quantise", "evaluate"][job.chance.usize(..7)];
    job.phases.push(format!("{kind} {} MiB", bytes / MIB));
    match kind {
        "cache" => {
            let parts = 1 << job.chance.u32(..8);
            return vec![kv_cache(job, 2 * bytes, parts)];
        }
        "experts" => {
            let (experts, matrix) = (8 << job.chance.u32(..5), job.chance.u64(2..24) << 19);
            return <[_; 2]>::from(load_experts(
                job,
                (bytes / (3 * experts * matrix)).clamp(1, 64),
                experts,
                matrix,
            ))
            .into();
        }
        "entries" => {
            let least = 256 << 10 << job.chance.u32(..8);
            return vec![budgeted_cache(job, least..16 * least, bytes.min(4000 * least), 3000)];
        }
        _ => {}
    }
    let rank = [0, 8, 16, 64][job.chance.usize(usize::from(kind == "train")..4)];
    let (weights, adapters) = load(job, model, rank);
    job.phases.push(format!("on {} layers, rank {rank}", model.layers));
    let results = match kind {
        "generate" => {
            let (prompt, new) = (job.chance.u64(64..2048), job.chance.u64(32..256));
            generate(
                job,
                model,
                (bytes / (cached * (prompt + new))).clamp(1, 32768 / prompt),
                prompt..prompt + new,
            );
            Vec::new()
        }
        "train" => train(job, model, &adapters, bytes / trained / 4 + 1..bytes / trained + 2, 12),
        "quantise" => return vec![quantise(job, weights), adapters],
        _ => evaluate(job, model, 64..128 + bytes / (1 << 20), 40),
    };
    vec![weights, adapters, results]
}
