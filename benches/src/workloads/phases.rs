//! What programs do with memory for a while. Each phase returns the tensors that outlive it. Weights have 16 bits.

use std::ops::Range;

use super::job::{Job, Tensor};

/// A transformer's dimensions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Model {
    pub(super) layers: u64,
    hidden: u64,
    inner: u64,
    /// The width of a layer's keys, and of its values.
    kv: u64,
    vocabulary: u64,
}

pub(super) const QWEN_0_5B: Model =
    Model { layers: 24, hidden: 896, inner: 4864, kv: 128, vocabulary: 151_936 };
pub(super) const QWEN_1_5B: Model =
    Model { layers: 28, hidden: 1536, inner: 8960, kv: 256, vocabulary: 151_936 };
pub(super) const LLAMA2_7B: Model =
    Model { layers: 32, hidden: 4096, inner: 11008, kv: 4096, vocabulary: 32000 };
pub(super) const LLAMA3_8B: Model =
    Model { layers: 32, hidden: 4096, inner: 14336, kv: 1024, vocabulary: 128_256 };
pub(super) const QWEN_14B: Model =
    Model { layers: 48, hidden: 5120, inner: 13824, kv: 1024, vocabulary: 152_064 };
pub(super) const QWEN_32B: Model =
    Model { layers: 56, hidden: 5120, inner: 27648, kv: 1024, vocabulary: 152_064 };

impl Model {
    /// The rows and columns of one layer's matrices.
    fn matrices(self) -> [(u64, u64); 7] {
        let Self { hidden, inner, kv, .. } = self;
        [
            (hidden, hidden),
            (kv, hidden),
            (kv, hidden),
            (hidden, hidden),
            (inner, hidden),
            (inner, hidden),
            (hidden, inner),
        ]
    }

    pub(super) fn weight_bytes(self) -> u64 {
        let layer: u64 = self.matrices().iter().map(|(rows, columns)| rows * columns).sum();
        2 * (self.layers * layer + 2 * self.vocabulary * self.hidden)
    }

    /// What a token takes in the cache, and at most in a training step.
    pub(super) fn token_bytes(self) -> (u64, u64) {
        (4 * self.layers * self.kv, self.layers * 6 * (self.hidden + self.inner) + 12 * self.vocabulary)
    }
}

/// The weights in the order of `model.to(device)`. With a `rank`, each matrix is followed by its two 32-bit adapters. Returns
/// the weights and the adapters.
pub(super) fn load(job: &mut Job, model: Model, rank: u64) -> (Vec<Tensor>, Vec<Tensor>) {
    let embedding = 2 * model.vocabulary * model.hidden;
    let (mut weights, mut adapters) = (vec![job.take(embedding)], Vec::new());
    for _ in 0..model.layers {
        for (rows, columns) in model.matrices() {
            weights.push(job.take(2 * rows * columns));
            adapters.extend(
                [columns, rows].into_iter().filter(|_| rank > 0).map(|side| job.take(4 * rank * side)),
            );
        }
        weights.extend([(); 2].map(|()| job.take(2 * model.hidden)));
    }
    weights.push(job.take(embedding));
    (weights, adapters)
}

/// A mixture with a tensor for each expert's matrix. Returns the experts and the rest.
pub(super) fn load_experts(
    job: &mut Job,
    layers: u64,
    experts: u64,
    matrix: u64,
) -> (Vec<Tensor>, Vec<Tensor>) {
    let (mut all, mut shared) = (Vec::new(), Vec::new());
    for _ in 0..layers {
        shared.extend([4096, 512, 512, 4096, experts].map(|rows| job.take(rows * 2048 * 2)));
        all.extend((0..3 * experts).map(|_| job.take(matrix)));
    }
    (all, shared)
}

/// A server's cache of `bytes`, in equal parts.
pub(super) fn kv_cache(job: &mut Job, bytes: u64, parts: u64) -> Vec<Tensor> {
    (0..parts).map(|_| job.take(bytes / parts)).collect()
}

fn layer_scratch(job: &mut Job, model: Model, tokens: u64) {
    let [hidden, inner] = [model.hidden, model.inner].map(|width| 2 * tokens * width);
    job.scratch([hidden, hidden, inner, inner, inner]);
}

/// transformers' `generate` with its default cache, which makes each layer's keys and values anew for each token.
pub(super) fn generate(job: &mut Job, model: Model, batch: u64, lengths: Range<u64>) {
    let (mut cache, row) = (Vec::new(), 2 * batch * model.kv);
    for _ in 0..model.layers {
        cache.extend([(); 2].map(|()| job.take(row * lengths.start)));
        layer_scratch(job, model, batch * lengths.start);
    }
    for length in lengths.skip(1) {
        for old in &mut cache {
            let longer = job.take(row * length);
            job.free([std::mem::replace(old, longer)]);
        }
        job.scratch([4 * batch * model.vocabulary]);
        job.step();
    }
    job.free(cache);
}

/// Entries of any size under a budget, as in a cache of prefixes or of an encoder's outputs.
pub(super) fn budgeted_cache(job: &mut Job, sizes: Range<u64>, budget: u64, count: u64) -> Vec<Tensor> {
    let (mut entries, most) = (Vec::new(), job.live + budget);
    for index in 0..count {
        let size = job.chance.u64(sizes.clone()).next_multiple_of(8192);
        while job.live + size > most && !entries.is_empty() {
            let victim = entries.swap_remove(job.chance.usize(..entries.len()));
            job.free([victim]);
        }
        entries.push(job.take(size));
        (index % 8 == 0).then(|| job.step());
    }
    entries
}

/// Steps on batches of any length, which train the `trained` tensors. Returns the optimizer's state.
pub(super) fn train(
    job: &mut Job,
    model: Model,
    trained: &[Tensor],
    tokens: Range<u64>,
    steps: u64,
) -> Vec<Tensor> {
    let mut moments = Vec::new();
    for _ in 0..steps {
        let tokens = job.chance.u64(tokens.clone());
        let [hidden, inner] = [model.hidden, model.inner].map(|width| 2 * tokens * width);
        let mut saved = Vec::new();
        for _ in 0..model.layers {
            saved.push([hidden, hidden, hidden, inner, inner, inner].map(|bytes| job.take(bytes)));
            job.scratch([2 * hidden]);
        }
        job.scratch([2, 4, 4].map(|width| width * tokens * model.vocabulary));
        let (mut gradients, mut layers) =
            (Vec::new(), trained.rchunks(trained.len().div_ceil(saved.len()).max(1)));
        while let Some(activations) = saved.pop() {
            layer_scratch(job, model, tokens);
            gradients.extend(layers.next().unwrap_or_default().iter().map(|tensor| job.take(tensor.bytes)));
            job.free(activations);
        }
        if moments.is_empty() {
            moments.extend(trained.iter().flat_map(|tensor| [tensor.bytes; 2]).map(|bytes| job.take(bytes)));
        }
        job.free(gradients);
        job.step();
    }
    moments
}

/// Replaces each matrix of `weights` by one of 4 bits and its scales, through 32-bit copies.
pub(super) fn quantise(job: &mut Job, weights: Vec<Tensor>) -> Vec<Tensor> {
    let mut kept = Vec::new();
    for weight in weights {
        let [wide, error] = [(); 2].map(|()| job.take(2 * weight.bytes));
        kept.extend([4, 128, 512].map(|share| job.take(weight.bytes.div_ceil(share))));
        job.free([wide, error, weight]);
        job.step();
    }
    kept
}

/// Batches of any length, each of which leaves a small result behind.
pub(super) fn evaluate(job: &mut Job, model: Model, tokens: Range<u64>, batches: u64) -> Vec<Tensor> {
    let batch = |_| {
        let tokens = job.chance.u64(tokens.clone());
        (0..model.layers).for_each(|_| layer_scratch(job, model, tokens));
        let logits = [2, 4].map(|width| job.take(width * tokens * model.vocabulary));
        let result = job.take(tokens * model.hidden / 4);
        job.free(logits);
        job.step();
        result
    };
    (0..batches).map(batch).collect()
}
