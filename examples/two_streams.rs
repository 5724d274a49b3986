//! Uploads batches, computes on two streams and downloads the results, without one explicit event or free.
//!
//! `cargo run -p couloir-examples --example two_streams`
//!
//! It runs on the simulator, which reports any race, early free or leak. On a device, take the allocator from
//! `Ascend::global()` and launch your own kernel in `add`.

use couloir::acl::{Ascend, DeviceBuffer, Stream};
use couloir::{Config, Result, format_size};
use couloir_sim::Sim;

const VALUES: usize = 1 << 18;
const BATCHES: usize = 8;

/// Queues `left + right` on `stream`. Taking a buffer's address there orders the kernel after the buffer's
/// earlier work, and the buffer's free after the kernel.
fn add(
    (sim, ascend): (&Sim, &Ascend),
    left: &DeviceBuffer<f32>,
    right: &DeviceBuffer<f32>,
    stream: &Stream,
) -> Result<DeviceBuffer<f32>> {
    let sum = ascend.device_buffer(left.len(), stream)?;
    let (to, left, right) = (sum.addr_on(stream)?, left.addr_on(stream)?, right.addr_on(stream)?);
    sim.adopt_stream(stream.as_raw() as u64).add(to, left, right, sum.len() as u64);
    Ok(sum)
}

fn run(sim: &Sim, ascend: &Ascend) -> Result<()> {
    let runtime = ascend.runtime();
    let device = runtime.current_device()?;
    let (first, second) = (runtime.create_stream(device)?, runtime.create_stream(device)?);

    // Nothing in this loop waits for the device.
    let mut downloads = Vec::new();
    for batch in 0..BATCHES {
        let mut host = ascend.pinned_buffer::<f32>(VALUES)?;
        host.fill(batch as f32);
        let mut input = ascend.device_buffer(VALUES, &first)?;
        input.upload(host, &first)?;
        let doubled = add((sim, ascend), &input, &input, &first)?;
        let tripled = add((sim, ascend), &doubled, &input, &second)?;
        downloads.push(tripled.download(ascend.pinned_buffer(VALUES)?, &second)?);
        // All three buffers are dropped here, with their work still queued.
    }

    for (batch, download) in downloads.into_iter().enumerate() {
        let result = download.wait()?;
        assert!(result.iter().all(|&value| value == 3.0 * batch as f32));
        println!("batch {batch}: {} values of {}", result.len(), result[0]);
    }
    println!("device memory held: {}", format_size(ascend.budget(device)?.held()));
    Ok(())
}

fn main() -> Result<()> {
    let sim = Sim::new(couloir_sim::Config::default());
    let mut config = Config::default();
    config.acl_lib = Some(sim.acl_path().into());
    run(&sim, &Ascend::new(&config)?)?;
    sim.assert_clean();
    Ok(())
}
