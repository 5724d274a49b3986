//! Python's frames, for the profile and the checks.
//!
//! PyTorch allocates without the GIL, and taking it could deadlock. None is needed to read the calling thread's own frames:
//! only that thread changes them, they keep their code objects alive, and those never change.

use core::ffi::c_int;
use std::boxed::Box;
use std::string::String;

use couloir::internal::{Frame, set_interpreter, write_profile_at_exit};

/// What it takes to read this interpreter's frames: calls that neither allocate nor count references, and offsets in bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct couloir_python_layout {
    /// `PyGILState_GetThisThreadState`
    pub this_thread: unsafe extern "C" fn() -> usize,
    /// `PyCode_Addr2Line`
    pub line_at: unsafe extern "C" fn(code: usize, offset: c_int) -> c_int,
    /// `PyUnicode_ReadChar`
    pub read_char: unsafe extern "C" fn(text: usize, index: usize) -> u32,
    /// The address of `PyCode_Type`.
    pub code_type: usize,
    /// In a thread's state: its innermost frame, or with `has_c_frame` what has that at `c_frame_frame`.
    pub thread_frame: usize,
    /// Before 3.13.
    pub has_c_frame: bool,
    /// In a `_PyCFrame`.
    pub c_frame_frame: usize,
    /// In a `_PyInterpreterFrame`, or in 3.10 a frame object.
    pub frame_code: usize,
    /// The same.
    pub frame_previous: usize,
    /// The same.
    pub frame_instruction: usize,
    /// Whether that is an `int` that counts instructions, as in 3.10, and not their address.
    pub has_instruction_index: bool,
    /// In a code object.
    pub code_name: usize,
    /// The same.
    pub code_file: usize,
    /// The same.
    pub code_instructions: usize,
    /// In a `str` that is compact and ASCII.
    pub ascii_text: usize,
}

// Where every supported release has these.
const OBJECT_TYPE: usize = 8;
const TEXT_LENGTH: usize = 16;
const TEXT_STATE: usize = 32;
const COMPACT_ASCII: u8 = 0x60;
/// Since 3.14 a frame's reference has flags in these bits.
const TAG: usize = 3;

/// # Safety
///
/// There must be a `T` at `addr`.
unsafe fn read<T>(addr: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { core::ptr::with_exposed_provenance::<T>(addr).read() }
}

impl couloir_python_layout {
    /// # Safety
    ///
    /// The layout must be this interpreter's.
    unsafe fn walk(&self, visit: &mut dyn FnMut(Frame) -> bool) {
        let (mut function, mut file) = (String::new(), String::new());
        // SAFETY: the caller's promise, and the reasons at the top of this file.
        unsafe {
            let follow =
                |object: usize, field: usize| if object == 0 { 0 } else { read::<usize>(object + field) };
            let first = follow((self.this_thread)(), self.thread_frame);
            let mut next = if self.has_c_frame { follow(first, self.c_frame_frame) } else { first };
            while next != 0 {
                let (frame, code) = (next, follow(next, self.frame_code) & !TAG);
                next = follow(frame, self.frame_previous);
                // Where C calls Python there is a frame with no code, or in 3.12 with that of a shim.
                if follow(code, OBJECT_TYPE) != self.code_type {
                    continue;
                }
                let file = self.text(follow(code, self.code_file), &mut file);
                let function = self.text(follow(code, self.code_name), &mut function);
                let instruction = match self.has_instruction_index {
                    true => {
                        code.wrapping_add_signed(2 * read::<c_int>(frame + self.frame_instruction) as isize)
                    }
                    false => follow(frame, self.frame_instruction),
                };
                let offset = instruction.wrapping_sub(code + self.code_instructions) as c_int;
                let line = &|| (self.line_at)(code, offset).max(0) as u32;
                if file != "<shim>" && !visit(Frame { function, file, instruction, line }) {
                    return;
                }
            }
        }
    }

    /// # Safety
    ///
    /// `text` must be a `str` that outlives the result.
    unsafe fn text<'a>(&self, text: usize, buffer: &'a mut String) -> &'a str {
        // SAFETY: the caller's promise. ASCII is UTF-8.
        unsafe {
            let length = read::<usize>(text + TEXT_LENGTH);
            if read::<u8>(text + TEXT_STATE) & COMPACT_ASCII == COMPACT_ASCII {
                let start = core::ptr::with_exposed_provenance(text + self.ascii_text);
                return core::str::from_utf8_unchecked(core::slice::from_raw_parts(start, length));
            }
            let character = |index| char::from_u32((self.read_char)(text, index));
            buffer.clear();
            buffer.extend((0..length).map(|index| character(index).unwrap_or(char::REPLACEMENT_CHARACTER)));
            buffer
        }
    }
}

/// From now on a thread is known by its Python frames, if it has any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_python_follow_frames(layout: &couloir_python_layout) {
    let layout = *layout;
    // SAFETY: the caller vouches for the layout.
    set_interpreter(Box::new(move |visit| unsafe { layout.walk(visit) }));
}

/// Writes the profile of the exit, before the interpreter frees what the program holds.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_python_write_profile_at_exit() {
    write_profile_at_exit();
}
