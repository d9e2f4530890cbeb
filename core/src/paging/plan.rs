//! Which pages to evict and fetch ahead of need.

use alloc::collections::VecDeque;

use super::Pager;
use super::pages::{Page, PageId};

#[derive(Default)]
pub(super) struct Plan {
    made_at: u64,
    valid: bool,
    touches: usize,
    /// Best first.
    victims: VecDeque<PageId>,
}

impl Plan {
    pub fn invalidate(&mut self) {
        self.valid = false;
    }

    pub fn count_touches(&mut self, pages: usize) {
        self.touches += pages;
    }
}

fn is_victim(page: &Page) -> bool {
    page.keeps_frame() && !page.is_vacant() && !page.is_fixed() && !page.claimed
}

impl Pager {
    pub(super) fn refresh_plan(&mut self) {
        if !self.plan.valid || self.plan.touches > self.frames {
            self.make_plan();
        }
    }

    fn make_plan(&mut self) {
        let plan = &mut self.plan;
        (plan.made_at, plan.valid, plan.touches) = (self.clock, true, 0);
        plan.victims.clear();
        plan.victims.extend(
            self.pages
                .iter()
                .filter(|(_, page)| is_victim(page))
                .map(|(id, _)| id),
        );
        plan.victims
            .make_contiguous()
            .sort_by_key(|&id| self.pages[id].touched_at);
    }

    pub(super) fn next_victim(&mut self, shortfall: usize) -> Option<PageId> {
        let (mut index, mut fresh) = (0, false);
        while index < shortfall {
            let Some(&id) = self.plan.victims.get(index) else {
                if fresh {
                    break;
                }
                self.make_plan();
                (index, fresh) = (0, true);
                continue;
            };
            let page = &self.pages[id];
            if !is_victim(page) || page.touched_at > self.plan.made_at {
                self.plan.victims.remove(index);
            } else if self.is_busy(page) {
                index += 1;
            } else {
                return Some(id);
            }
        }
        None
    }

    pub(super) fn next_to_prefetch(&mut self, _room: isize) -> Option<PageId> {
        None
    }
}
