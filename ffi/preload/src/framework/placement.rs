//! Recognising the code that decides how much of a model goes on the GPU.

use std::ffi::CStr;

use crate::origins::is_called_from;
use crate::python::{self, Object};

/// Modules and their functions. The first offloads by itself whatever exceeds the free memory, and the
/// second fails if the total is under 1.2 GiB.
const PLACERS: [(&CStr, &CStr); 2] = [
    (c"accelerate.utils.modeling", c"get_max_memory"),
    (c"transformers.modeling_utils", c"caching_allocator_warmup"),
];
/// Enough to get past `torch.cuda.mem_get_info` and a wrapper or two.
const FRAMES_TO_CHECK: usize = 5;

fn is_placer(frame: &Object<'_>) -> Option<bool> {
    let function = frame.attribute(c"f_code")?.attribute(c"co_name")?;
    let (module, _) = PLACERS.iter().find(|(_, name)| function.reads(name))?;
    Some(
        frame
            .attribute(c"f_globals")?
            .item(c"__name__")?
            .reads(module),
    )
}

/// Whether it is such code that asks for the free memory.
pub fn is_placing_a_model() -> bool {
    let is_placing = |python: &python::Python| {
        let mut frames = python.frames().take(FRAMES_TO_CHECK);
        frames.find(|it| is_placer(it) == Some(true)).map(drop)
    };
    // SAFETY: PyTorch's binding holds no lock around this call, unlike its allocator.
    is_called_from("libtorch_python") && unsafe { python::with(is_placing) }.is_some()
}
