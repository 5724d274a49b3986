//! Finds the tables in a folder that Ascend's profiler wrote.

use std::path::{Path, PathBuf};

use super::{Fault, TraceError};

const OUTPUT: &str = "ASCEND_PROFILER_OUTPUT";
const OPERATORS: &str = "operator_memory.csv";
const MODULES: &str = "npu_module_mem.csv";

/// The files that a path stands for.
#[derive(Debug)]
pub struct Files {
    /// The one with the events; `-` for standard input.
    pub events: PathBuf,
    /// The one that says what the driver's other users held.
    pub modules: Option<PathBuf>,
}

impl Files {
    /// A file stands for itself. A folder is the profiler's output, or one or two levels above it.
    pub fn find(path: &Path) -> Result<Self, TraceError> {
        if path == Path::new("-") || !path.is_dir() {
            return Ok(Self { events: path.to_owned(), modules: None });
        }
        let folder = find_output(path).map_err(|fault| fault.in_file(&path.display().to_string()))?;
        Ok(Self {
            events: folder.join(OPERATORS),
            modules: Some(folder.join(MODULES)).filter(|file| file.is_file()),
        })
    }
}

fn find_output(path: &Path) -> Result<PathBuf, Fault> {
    let has_table = |folder: &PathBuf| folder.join(OPERATORS).is_file();
    if let Some(folder) = [path.to_owned(), path.join(OUTPUT)].into_iter().find(has_table) {
        return Ok(folder);
    }
    let mut runs: Vec<_> =
        path.read_dir()?.flatten().map(|run| run.path().join(OUTPUT)).filter(has_table).collect();
    runs.sort_unstable();
    match &runs[..] {
        [] => Err(format!(
            "this folder has no {OPERATORS}, which Ascend's profiler writes with profile_memory=True; \
            for any other kind of recording, name the file"
        )
        .into()),
        [only] => Ok(only.clone()),
        [first, ..] => {
            Err(format!("this folder has {} profiles: name one, such as {}", runs.len(), first.display())
                .into())
        }
    }
}
