//! Contexts, and each thread's stack of them.

use std::ptr;

use cuda_sys_shim::cuda::*;

use crate::clock::Clock;
use crate::driver::{Call, Driver};
use crate::memory::Owner;
use crate::{Outcome, require};

pub struct Context {
    device: usize,
    /// How often a primary context is retained; `None` for any other.
    retained: Option<u32>,
    active: bool,
    has_stacks: bool,
}

impl Context {
    fn inactive(device: usize, retained: Option<u32>) -> Self {
        Self {
            device,
            retained,
            active: false,
            has_stacks: false,
        }
    }
}

impl Driver {
    pub fn owner(&self, context: CUcontext) -> Outcome<Owner> {
        let found = self.contexts.find(context)?;
        require(found.active, CUDA_ERROR_CONTEXT_IS_DESTROYED)?;
        Ok(Owner {
            context,
            device: found.device,
        })
    }

    pub fn top_context(&mut self) -> CUcontext {
        self.thread()
            .contexts
            .last()
            .copied()
            .unwrap_or(ptr::null_mut())
    }

    /// The calling thread's context, if it is fit for use.
    pub fn current(&mut self) -> Outcome<Owner> {
        let context = self.top_context();
        let owner = self.owner(context)?;
        self.healthy().map(|()| owner)
    }

    pub fn push_context(&mut self, context: CUcontext) -> Outcome {
        self.contexts.find(context)?;
        self.thread().contexts.push(context);
        Ok(())
    }

    pub fn pop_context(&mut self) -> Outcome<CUcontext> {
        self.thread()
            .contexts
            .pop()
            .ok_or(CUDA_ERROR_INVALID_CONTEXT)
    }

    pub fn set_context(&mut self, context: CUcontext) -> Outcome {
        require(
            context.is_null() || self.contexts.contains_key(&context),
            CUDA_ERROR_INVALID_CONTEXT,
        )?;
        let stack = &mut self.thread().contexts;
        stack.pop();
        stack.extend((!context.is_null()).then_some(context));
        Ok(())
    }

    pub fn create_context(&mut self, ordinal: CUdevice) -> Outcome<CUcontext> {
        let device = self.device(ordinal)?;
        let context = self.contexts.add(Context::inactive(device, None));
        self.activate(context)?;
        self.push_context(context).map(|()| context)
    }

    fn activate(&mut self, context: CUcontext) -> Outcome {
        let found = self.contexts.find_mut(context)?;
        if !found.active {
            let device = found.device;
            (self.memory)
                .take_for_driver(Owner { context, device }, self.settings.context_memory)?;
            (found.active, found.has_stacks) = (true, false);
        }
        Ok(())
    }

    /// The real driver does so at the first launch of a kernel with a large stack.
    pub fn grow_stacks(&mut self, owner: Owner) -> Outcome {
        let found = self.contexts.find_mut(owner.context)?;
        if !found.has_stacks {
            (self.memory).take_for_driver(owner, self.settings.stack_memory)?;
            found.has_stacks = true;
        }
        Ok(())
    }

    /// The handle outlives a reset, as on the real driver.
    fn primary(&mut self, ordinal: CUdevice) -> Outcome<(CUcontext, &mut Context)> {
        let device = self.device(ordinal)?;
        let found = self
            .contexts
            .handle_where(|it| it.device == device && it.retained.is_some());
        let unused = Context::inactive(device, Some(0));
        let handle = found.unwrap_or_else(|| self.contexts.add(unused));
        Ok((handle, self.contexts.find_mut(handle)?))
    }

    pub fn retain_primary(&mut self, ordinal: CUdevice) -> Outcome<CUcontext> {
        let handle = self.primary(ordinal)?.0;
        self.activate(handle)?;
        let context = self.contexts.find_mut(handle)?;
        context.retained = context.retained.map(|count| count + 1);
        Ok(handle)
    }

    pub fn primary_is_active(&mut self, ordinal: CUdevice) -> Outcome<bool> {
        Ok(self.primary(ordinal)?.1.active)
    }

    /// Everything queued so far in the context.
    pub fn context_work(&self, context: CUcontext) -> Clock {
        self.work_of_queues(|queue| queue.owner.context == context)
    }

    pub fn set_peer_access(&mut self, peer: CUcontext, enabled: bool) -> Outcome {
        let (own, peer) = (self.current()?, self.owner(peer)?);
        let possible = self.can_access_peer(own.device as i32, peer.device as i32)?;
        require(possible, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
        let (peers, pair) = (&mut self.memory.peers, (own.context, peer.context));
        match enabled {
            true => require(peers.insert(pair), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED),
            false => require(peers.remove(&pair), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED),
        }
    }
}

impl Call {
    pub fn synchronize_context(&mut self) -> Outcome {
        let context = self.current()?.context;
        self.forbid_captures_in(context)?;
        self.unsafe_during_capture()?;
        self.wait_for(&self.context_work(context))
    }

    pub fn release_primary(&mut self, ordinal: CUdevice) -> Outcome {
        let (handle, context) = self.primary(ordinal)?;
        let left = context.retained.and_then(|count| count.checked_sub(1));
        context.retained = Some(left.ok_or(CUDA_ERROR_INVALID_CONTEXT)?);
        if left == Some(0) {
            self.tear_down(handle)
        } else {
            Ok(())
        }
    }

    pub fn reset_primary(&mut self, ordinal: CUdevice) -> Outcome {
        let handle = self.primary(ordinal)?.0;
        self.tear_down(handle)
    }

    pub fn destroy_context(&mut self, context: CUcontext) -> Outcome {
        let found = self.contexts.find(context)?;
        require(
            found.active && found.retained.is_none(),
            CUDA_ERROR_INVALID_CONTEXT,
        )?;
        if self.top_context() == context {
            self.pop_context()?;
        }
        self.tear_down(context)
    }

    fn tear_down(&mut self, context: CUcontext) -> Outcome {
        // Destroying a context is how a program recovers from a failed kernel.
        let _ = self.wait_for(&self.context_work(context));
        self.sticky_error = None;
        self.contexts.find_mut(context)?.active = false;
        while let Some(stream) = self.streams.handle_where(|it| it.owner.context == context) {
            self.remove_stream(stream)?;
        }
        while let Some(module) = self.modules.handle_where(|it| it.owner.context == context) {
            self.remove_module(module)?;
        }
        self.events.retain(|_, event| event.context != context);
        self.memory.forget_context(context);
        Ok(())
    }
}
