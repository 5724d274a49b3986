//! The check that needs a second process, which is this program again. The two talk in lines of text.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use couloir::acl::{Ascend, DeviceAllocator, MemoryType};
use couloir::{Config, ProcessId, Range, Refusal, Request};

use super::checks::{BLOCK, Outcome, Verdict, ensure, ensure_holds, pattern};

/// Has a child read a block and write to it.
pub(super) fn with_child(config: &Config, device: u32) -> Outcome {
    let ascend = Ascend::new(config)?;
    let pool = ascend.pool(device, MemoryType::Hbm)?;
    let mut buffer = pool.buffer(Request::new(BLOCK).own_pages(true))?;
    buffer.write(0, &pattern(BLOCK, 1))?;
    let export = |to| pool.export(Range::new(buffer.addr(), BLOCK), &[to]);
    let own = match pool.process_id().and_then(export) {
        Err(couloir::Error::Refused(Refusal::Unsupported(_))) => {
            return Ok(Verdict::Skipped("this device cannot share memory".into()));
        }
        own => own?,
    };
    let mut child = Command::new(std::env::current_exe()?)
        .args(["doctor", "--importer", "--device", &device.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let answered = talk_to(&mut child, own.bytes(), export);
    child.wait()?;
    answered?;
    ensure_holds(&buffer, 2)
}

fn talk_to(
    child: &mut Child,
    not_for_it: &[u8],
    export: impl Fn(ProcessId) -> couloir::Result<couloir::Export>,
) -> Outcome {
    let (mut to, from) = child.stdin.take().zip(child.stdout.take()).ok_or("the child has no pipes")?;
    let mut from = BufReader::new(from).lines();
    // The driver may print there too.
    let mut hear = || -> Result<String, Box<dyn Error>> {
        let line = from.find_map(|line| line.ok()?.strip_prefix(MARK).map(String::from));
        Ok(line.ok_or("the child ended without an answer")?)
    };
    let id = hear()?;
    let id = ProcessId(id.parse().map_err(|_| id)?);
    writeln!(to, "{}", serde_json::to_string(not_for_it)?)?;
    ensure(hear()? != DONE, "a process that was not allowed could import the block")?;
    let export = export(id)?;
    writeln!(to, "{}", serde_json::to_string(export.bytes())?)?;
    let answer = hear()?;
    if answer == DONE { Ok(Verdict::Passed) } else { Err(format!("in the child: {answer}").into()) }
}

pub(super) const MARK: &str = "couloir: ";
const DONE: &str = "done";

/// The child's side. It answers each export with what came of it.
pub(super) fn serve_parent(config: &Config, device: u32) -> Result<(), Box<dyn Error>> {
    let say = |text: String| writeln!(io::stdout(), "\n{MARK}{}", text.replace('\n', " "));
    let ascend = Ascend::new(config)?;
    let pool = ascend.pool(device, MemoryType::Hbm)?;
    say(pool.process_id()?.0.to_string())?;
    let read_and_write = |line: &str| -> Outcome {
        let import = pool.import(&serde_json::from_str::<Vec<u8>>(line)?)?;
        let (Range { addr, len, .. }, mut found) = (import.range(), vec![0; BLOCK as usize]);
        ensure(len == BLOCK, "the import has another length")?;
        // SAFETY: the import and both vectors have that many bytes.
        unsafe {
            ascend.copy_to_host(addr, found.as_mut_ptr(), len, Some(device))?;
            ascend.copy_to_device(pattern(len, 2).as_ptr(), addr, len, Some(device))?;
        }
        ensure(found == pattern(len, 1), "the import does not hold what the parent wrote")
    };
    for line in io::stdin().lines() {
        say(read_and_write(&line?).map_or_else(|error| error.to_string(), |_| DONE.into()))?;
    }
    Ok(())
}
