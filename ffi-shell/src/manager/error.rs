//! The statuses of a manager's errors.

use couloir::manager::Error;

use crate::call::Failed;
use crate::last_error;
use crate::status::{
    COULOIR_CLOSED, COULOIR_DRIVER_ERROR, COULOIR_FAILED, COULOIR_INVALID_ARGUMENT, COULOIR_NOT_FOUND,
    COULOIR_OUT_OF_MEMORY, COULOIR_WRONG_STATE,
};

impl From<Error> for Failed {
    #[cold]
    fn from(error: Error) -> Self {
        let cause = match &error {
            Error::Pool(cause) => Some(cause.clone()),
            Error::OutOfMemory(shortage) => Some(shortage.figures.clone().into()),
            Error::Transport(cause) | Error::Hook(cause) | Error::CannotRegister(cause) => {
                Some(cause.clone().into())
            }
            _ => None,
        };
        let status = match &error {
            Error::SharedMemoryFull { .. } => COULOIR_OUT_OF_MEMORY,
            Error::NotPrivate(_) => COULOIR_DRIVER_ERROR,
            Error::VariableFreed => COULOIR_CLOSED,
            Error::UnknownSession(_) | Error::SessionElsewhere { .. } | Error::UnknownVariable { .. } => {
                COULOIR_NOT_FOUND
            }
            Error::NotInitialized
            | Error::TypeNotInitialized(_)
            | Error::SessionExists(_)
            | Error::RdmaPoolExists
            | Error::NoRdmaPool
            | Error::VariableExists(_) => COULOIR_WRONG_STATE,
            Error::UnknownType(_)
            | Error::BadRange { .. }
            | Error::TooManyRanges { .. }
            | Error::BadTensor(_)
            | Error::SizeMismatch { .. } => COULOIR_INVALID_ARGUMENT,
            _ => cause.clone().map_or(COULOIR_FAILED, |cause| Self::from(cause).0),
        };
        let failed = Self::new(status, &error);
        cause.inspect(last_error::add_details);
        last_error::set_ge_status(error.ge_status());
        failed
    }
}
