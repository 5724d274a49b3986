// Fills a block with a pattern that differs from place to place and from seed to seed, or checks that it still holds it.

struct Launch {
    seed: u32,
    is_check: u32,
}

struct Tally {
    checks: atomic<u32>,
    // Threads that found other bytes than the pattern.
    mismatches: atomic<u32>,
}

var<immediate> launch: Launch;
@group(0) @binding(0) var<storage, read_write> block: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> tally: Tally;

fn pattern(index: u32) -> vec4<u32> {
    return vec4(launch.seed, index, ~launch.seed, launch.seed * 2654435761u + index);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) thread: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>) {
    let count = arrayLength(&block);
    let threads = groups.x * 64u;
    if launch.is_check == 0u {
        for (var index = thread.x; index < count; index += threads) {
            block[index] = pattern(index);
        }
        return;
    }
    var is_intact = true;
    for (var index = thread.x; index < count; index += threads) {
        is_intact &= all(block[index] == pattern(index));
    }
    if !is_intact {
        atomicAdd(&tally.mismatches, 1u);
    }
    if thread.x == 0u {
        atomicAdd(&tally.checks, 1u);
    }
}
