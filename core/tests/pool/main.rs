//! The pool and the placer, against a strict model of a device that shares no code with them.

mod budgets;
mod capture;
mod contention;
mod device;
mod growth;
mod headroom;
mod misuse;
mod own_pages;
mod placer;
mod pressure;
mod program;
mod random;
mod ranges;
mod rig;
mod room;
mod scale;
mod settings;
mod stitching;
mod streams;
mod suspend;
mod tables;
mod threads;
mod undeclared;
mod waits;
