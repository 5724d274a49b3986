//! A model server's memory: weights that are loaded once and shared, a scratch arena for each request, an embedding
//! table that a second process reads, and an RDMA pool.
//!
//! It runs on an Ascend device if ACL is installed, and otherwise on the host. Copies stand in for the kernels.

use std::process::Command;

use couloir::ArenaConfig;
use couloir::manager::{self, DataType, MemManager, MemType, TensorInfo, Variable, VariableOptions};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const HBM: MemType = MemType::HBM;
const MIB: u64 = 1 << 20;
const TABLE: &str = "tiny-llm/embeddings";
const WEIGHTS: &str = "tiny-llm/v1";
const TOKENS: u64 = 200;
const ROW: usize = 256;
const GAIN: u8 = 3;

fn main() -> Result {
    let manager = MemManager::instance();
    manager.initialize(&[HBM])?;
    if std::env::args().nth(1).as_deref() == Some("--read-table") {
        return read_table(manager);
    }
    let device = manager.current_device()?;
    println!("serving on device {device} of the {:?} backend", manager.backend()?);

    let table = publish_table(manager)?;
    let mut reader = Command::new(std::env::current_exe()?);
    let status = reader.arg("--read-table").env("COULOIR_JOB", manager.job()?).status()?;
    assert!(status.success(), "the second process failed");

    manager.init_rdma_pool(16 * MIB, HBM, device)?;
    match manager.rdma_remote_register(&[table.range()?], HBM, device) {
        Ok(()) => println!("the table and the RDMA pool are open to remote peers"),
        Err(error) => {
            println!("no remote access: {}", error.to_string().split(". ").next().unwrap_or_default())
        }
    }

    // The server's own count keeps the weights loaded between sessions.
    use_weights(manager, device)?;
    std::thread::scope(|scope| {
        let table = &table;
        let sessions = [1, 2, 3].map(|session| scope.spawn(move || serve(manager, table, session, device)));
        sessions.into_iter().try_for_each(|session| session.join().expect("a session panicked"))
    })?;

    let report = manager.finalize()?;
    print!("live at the end:\n{}", report.live);
    report.kept.iter().for_each(|(what, why)| println!("kept {what}: {why}"));
    Ok(())
}

fn host_only() -> VariableOptions {
    let mut options = VariableOptions::default();
    options.host_only = true;
    options
}

fn publish_table(manager: &MemManager) -> Result<Variable> {
    let tensor = TensorInfo::new(TABLE, &[TOKENS as i64, ROW as i64], DataType::UINT8);
    let table = match manager.malloc_shared_memory(&tensor, VariableOptions::default()) {
        // Not every chip can map host memory.
        Err(manager::Error::CannotRegister(_)) => manager.malloc_shared_memory(&tensor, host_only()),
        made => made,
    }?;
    (0..TOKENS).try_for_each(|token| table.write(token * ROW as u64, &[token as u8; ROW]))?;
    Ok(table)
}

fn read_table(manager: &MemManager) -> Result {
    let mut row = [0; ROW];
    manager.attach_shared_memory(TABLE, host_only())?.read(42 * ROW as u64, &mut row)?;
    assert_eq!(row, [42; ROW]);
    println!("a second process read row 42 of the table");
    Ok(())
}

/// Counts one more user of the weights. Only the first loads them.
fn use_weights(manager: &MemManager, device: u32) -> Result {
    manager.mem_instance(HBM)?.malloc_keyed_with(
        "weights",
        WEIGHTS,
        64 * MIB,
        device,
        |block| -> Result {
            println!("loading the weights");
            Ok(block.write(0, &[GAIN; ROW])?)
        },
    )?;
    Ok(())
}

fn serve(manager: &MemManager, table: &Variable, session: u64, device: u32) -> Result {
    let (plain, rdma) = (manager.mem_instance(HBM)?, manager.rdma_pool_instance(HBM)?);
    let sessions = manager.session_scope_mem_instance(HBM)?;
    use_weights(manager, device)?;
    let mut config = ArenaConfig::new();
    config.quota = Some(32 * MIB);
    sessions.open(session, config, device)?;
    let outbox = rdma.malloc_for("replies", ROW as u64, device)?;

    for token in 0..TOKENS {
        let (mut row, mut weights) = ([0; ROW], [0; ROW]);
        table.read(token * ROW as u64, &mut row)?;
        plain.read_keyed(WEIGHTS, 0, &mut weights, device)?;
        sessions.with_arena(session, device, |arena| {
            let mut activations = arena.allocate((1 + token) * 16 * 1024)?;
            activations
                .write(0, &std::array::from_fn::<_, ROW, _>(|at| row[at].wrapping_mul(weights[at])))?;
            activations.read(0, &mut row)?;
            // The request is over, and so are all its blocks.
            arena.reset()
        })?;
        assert_eq!(row, [(token as u8).wrapping_mul(GAIN); ROW]);
        // SAFETY: the block is this session's, and no peer has been told of it.
        unsafe { rdma.write(outbox, &row, device) }?;
    }

    rdma.free(outbox, device)?;
    manager.free_session_memory(session, device)?;
    plain.free_keyed(WEIGHTS, device)?;
    println!("session {session} served {TOKENS} requests");
    Ok(())
}
