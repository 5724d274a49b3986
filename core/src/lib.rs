//! The engine of couloir.
#![no_std]
