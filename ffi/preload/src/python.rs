//! Looking into the CPython interpreter that called us, through its stable interface.
//!
//! Only compiled code is called, since bytecode could run a signal handler whose exception we would lose.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

use crate::linker;

type Raw = *mut c_void;

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct Python {
            $($name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Python {
            fn find() -> Option<Self> {
                let find = |name: &str| {
                    NonNull::new(linker::find_first(CStr::from_bytes_with_nul(name.as_bytes()).ok()?))
                };
                Some(Self {
                    // SAFETY: the stable interface fixes the signature of each name.
                    $($name: unsafe {
                        std::mem::transmute::<
                            NonNull<c_void>,
                            unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,
                        >(find(concat!(stringify!($name), "\0"))?)
                    },)*
                })
            }
        }
    };
}

functions! {
    Py_IsInitialized: fn() -> c_int;
    PyGILState_GetThisThreadState: fn() -> Raw;
    PyGILState_Ensure: fn() -> c_int;
    PyGILState_Release: fn(c_int);
    PyErr_Occurred: fn() -> Raw;
    PyErr_Clear: fn();
    Py_IncRef: fn(Raw);
    Py_DecRef: fn(Raw);
    PyEval_GetFrame: fn() -> Raw;
    PyObject_GetAttrString: fn(Raw, *const c_char) -> Raw;
    PyMapping_GetItemString: fn(Raw, *const c_char) -> Raw;
    PyImport_GetModuleDict: fn() -> Raw;
    PyObject_CallObject: fn(Raw, Raw) -> Raw;
    PyObject_Str: fn(Raw) -> Raw;
    PyUnicode_CompareWithASCIIString: fn(Raw, *const c_char) -> c_int;
}

/// An interpreter that is shutting down ends any other thread that wants its lock, by unwinding. That
/// would abort the process on its way through our frames, so the thread sleeps instead.
struct SleepIfEnded;

impl Drop for SleepIfEnded {
    fn drop(&mut self) {
        while !std::thread::panicking() {
            std::thread::park();
        }
    }
}

/// Runs `body` under the interpreter's lock. `None` if this is no thread of an interpreter.
///
/// # Safety
/// The callers hold no lock for which a thread with the interpreter's lock may wait.
pub unsafe fn with<T>(body: impl FnOnce(&Python) -> Option<T>) -> Option<T> {
    let python = Python::find()?;
    // SAFETY: the first two may be called at any time, and the others once those have said so.
    unsafe {
        if (python.Py_IsInitialized)() == 0 || (python.PyGILState_GetThisThreadState)().is_null() {
            return None;
        }
        let sleeper = SleepIfEnded;
        let state = (python.PyGILState_Ensure)();
        let is_raising = !(python.PyErr_Occurred)().is_null();
        let outcome = (!is_raising).then(|| body(&python)).flatten();
        (python.PyGILState_Release)(state);
        std::mem::forget(sleeper);
        outcome
    }
}

/// A reference of our own. It cannot outlive [`with`], so the interpreter's lock is held.
pub struct Object<'a>(&'a Python, NonNull<c_void>);

impl Python {
    /// Takes over a new reference, or clears the error that null stands for.
    fn own(&self, new: Raw) -> Option<Object<'_>> {
        if new.is_null() {
            // SAFETY: the lock is held, and the error is ours.
            unsafe { (self.PyErr_Clear)() };
        }
        NonNull::new(new).map(|it| Object(self, it))
    }

    fn share(&self, borrowed: Raw) -> Option<Object<'_>> {
        // SAFETY: the lock is held, and the function accepts null.
        unsafe { (self.Py_IncRef)(borrowed) };
        self.own(borrowed)
    }

    /// A module that has been imported.
    pub fn module(&self, name: &CStr) -> Option<Object<'_>> {
        // SAFETY: the lock is held.
        self.share(unsafe { (self.PyImport_GetModuleDict)() })?
            .item(name)
    }

    /// The thread's Python frames, from the inside out.
    pub fn frames(&self) -> impl Iterator<Item = Object<'_>> {
        // SAFETY: the lock is held.
        let innermost = self.share(unsafe { (self.PyEval_GetFrame)() });
        std::iter::successors(innermost, |frame| frame.attribute(c"f_back"))
    }
}

impl Object<'_> {
    pub fn attribute(&self, name: &CStr) -> Option<Self> {
        // SAFETY: the object is alive, and the name is a C string.
        (self.0).own(unsafe { (self.0.PyObject_GetAttrString)(self.1.as_ptr(), name.as_ptr()) })
    }

    pub fn item(&self, key: &CStr) -> Option<Self> {
        // SAFETY: the object is alive, and the key is a C string.
        (self.0).own(unsafe { (self.0.PyMapping_GetItemString)(self.1.as_ptr(), key.as_ptr()) })
    }

    /// Calls a method with no arguments.
    pub fn call(&self, name: &CStr) -> Option<Self> {
        let (method, none) = (self.attribute(name)?, std::ptr::null_mut());
        // SAFETY: the method is alive, and null stands for no arguments.
        (self.0).own(unsafe { (self.0.PyObject_CallObject)(method.1.as_ptr(), none) })
    }

    pub fn reads(&self, text: &CStr) -> bool {
        // SAFETY: the object is alive.
        let own = (self.0).own(unsafe { (self.0.PyObject_Str)(self.1.as_ptr()) });
        let compare = self.0.PyUnicode_CompareWithASCIIString;
        // SAFETY: the first is a live string, and the second a C string.
        own.is_some_and(|own| unsafe { compare(own.1.as_ptr(), text.as_ptr()) } == 0)
    }
}

impl Drop for Object<'_> {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and the lock is held.
        unsafe { (self.0.Py_DecRef)(self.1.as_ptr()) };
    }
}
