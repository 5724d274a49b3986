//! `couloir report`.

use std::path::{Path, PathBuf};

use couloir_cli::report::{Study, answer, page};
use couloir_cli::verdict::Diagnosis;
use couloir_cli::words::printable;

use super::{Failure, Input, print, progress};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// Where to write the page; - for standard output
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

pub(crate) fn run(Arguments { input, output }: &Arguments) -> Result<(), Failure> {
    let unwritable = |error| Failure::of_input(format!("cannot write {}: {error}", output.display()));
    input.ensure_spared_by(output, "--output")?;
    // A mistyped directory is better found before the work than after it.
    if let Some(directory) = output.parent().filter(|directory| !directory.as_os_str().is_empty()) {
        directory.metadata().map_err(unwritable)?;
    }
    let (trace, npu_padding) = input.read()?;
    let bar = progress("{spinner} finding the smallest device {wide_bar} {percent}%", Study::work(&trace));
    let diagnosis = Diagnosis::new(&trace, npu_padding)?;
    let study = Study::new(&trace, npu_padding, &|work| bar.inc(work))?;
    drop(bar);
    let page = page(&trace, &diagnosis, &study);
    if output == Path::new("-") {
        return print(&page);
    }
    std::fs::write(output, page).map_err(unwritable)?;
    print(&format!(
        "{}The report is in {}\n",
        answer(&trace, &diagnosis, &study),
        printable(&output.display().to_string())
    ))
}
