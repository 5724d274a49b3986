//! Finds a vendor's shared library at run time, and says what was tried when there is none.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// A driver's library could not be used. The message lists each place that was tried, and why it failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadError {
    driver: &'static str,
    variable: &'static str,
    attempts: Vec<(PathBuf, String)>,
    installed: bool,
}

impl LoadError {
    /// Whether a library was named or found, and is broken. If not, the driver is simply absent.
    #[must_use]
    pub fn is_installed(&self) -> bool {
        self.installed
    }

    /// Each path that was tried, with the reason that it failed.
    pub fn attempts(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.attempts.iter().map(|(path, reason)| (path.as_path(), reason.as_str()))
    }
}

impl std::error::Error for LoadError {}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.installed { "cannot be used" } else { "is not installed" };
        write!(f, "{} {state}. Tried:", self.driver)?;
        for (path, reason) in self.attempts() {
            write!(f, "\n  {}: {reason}", path.display())?;
        }
        if self.attempts.len() > 1 {
            f.write_str("\nThe toolkit's set_env.sh puts its libraries on the loader's path.")?;
        }
        write!(f, "\n{} overrides the search.", self.variable)
    }
}

/// The search for one driver's library.
#[derive(Clone, Copy)]
pub(crate) struct Search {
    /// The driver's name in messages.
    pub(crate) driver: &'static str,
    /// The environment variable that overrides the search.
    pub(crate) variable: &'static str,
}

impl Search {
    /// The path that the caller or the environment names, if either does.
    pub(crate) fn named(self, path: Option<&Path>) -> Option<PathBuf> {
        path.map(Path::to_owned).or_else(|| variable(self.variable).map(PathBuf::from))
    }

    /// An error for a driver that is absent, as `path` shows without any library being opened.
    #[cfg(feature = "gmem")]
    pub(crate) fn absent(self, path: &Path, reason: String) -> LoadError {
        let attempts = vec![(path.to_owned(), reason)];
        LoadError { driver: self.driver, variable: self.variable, attempts, installed: false }
    }

    /// Binds the `named` library, or else the first of `candidates` that opens and that `bind` accepts.
    ///
    /// No library is ever closed: these start threads and register exit handlers, and the process that we
    /// are a guest in may be using them too.
    pub(crate) fn open<T>(
        self,
        named: Option<PathBuf>,
        candidates: impl FnOnce() -> Vec<PathBuf>,
        bind: impl Fn(&Symbols, &Path) -> Result<T, String>,
    ) -> Result<T, LoadError> {
        let mut installed = named.is_some();
        let mut attempts = Vec::new();
        for path in named.map_or_else(candidates, |path| vec![path]) {
            let failure = match Symbols::open(&path).map(|symbols| bind(&symbols, &path)) {
                Ok(Ok(bound)) => return Ok(bound),
                Ok(Err(reason)) | Err(Some(reason)) => Some(reason),
                Err(None) => None,
            };
            installed |= failure.is_some();
            attempts.push((path, failure.unwrap_or_else(|| "not found".to_owned())));
        }
        Err(LoadError { driver: self.driver, variable: self.variable, attempts, installed })
    }
}

/// The symbols of a library that stays loaded for good.
pub(crate) struct Symbols(std::mem::ManuallyDrop<Library>);

impl Symbols {
    /// Fails with `None` if there is no such file, and otherwise with the loader's reason.
    fn open(path: &Path) -> Result<Self, Option<String>> {
        // SAFETY: this runs the library's constructors. It is the vendor's, or one that the user has named
        // as such, and is trusted as a linked library would be.
        let error = match unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) } {
            Ok(library) => return Ok(Self(std::mem::ManuallyDrop::new(library))),
            Err(error) => error.to_string(),
        };
        // A missing dependency is reported in the same words, but under the dependency's name.
        let own = error.split_once(&format!("{}: ", path.display())).map(|(_, reason)| reason);
        let absent = if path.is_absolute() {
            !path.exists()
        } else {
            own.is_some_and(|reason| reason.contains("No such file") && !reason.contains("needed by"))
        };
        Err((!absent).then(|| own.unwrap_or(&error).to_owned()))
    }

    /// The function `name`, if the library has it.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub(crate) unsafe fn get<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library is never closed.
        unsafe { self.0.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
    }
}

/// Where the CANN toolkit's `names` may be: wherever the loader looks, which finds a copy that the process
/// has already loaded, and then in each usual installation.
pub(crate) fn toolkit_candidates(names: &[&str]) -> Vec<PathBuf> {
    let mut roots: Vec<PathBuf> = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"]
        .into_iter()
        .filter_map(variable)
        .map(Into::into)
        .collect();
    for prefix in [Some("/usr/local".into()), variable("HOME")].into_iter().flatten() {
        roots.extend(
            ["Ascend/cann", "Ascend/ascend-toolkit/latest"].map(|root| Path::new(&prefix).join(root)),
        );
    }
    let mut paths: Vec<PathBuf> = names.iter().map(PathBuf::from).collect();
    for path in roots.iter().flat_map(|root| names.iter().map(|name| root.join("lib64").join(name))) {
        if !paths.contains(&path) {
            paths.push(path);
        }
    }
    paths
}

/// An environment variable that is set and not empty.
fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
