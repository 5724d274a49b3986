//! The manual's snippets, compiled and run as documentation tests.
#![doc = include_str!("../README.md")]
#![doc = include_str!("../docs/pool.md")]
#![doc = include_str!("../docs/firmware.md")]
#![doc = include_str!("../docs/memmanager.md")]
#![allow(clippy::needless_doctest_main)]
