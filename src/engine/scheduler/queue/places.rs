//! Keeps each lane within its places, at the cost of whoever has most of them.

use std::time::Instant;

use super::super::shedding::{self, Places};
use super::{Entry, Job, Lane, Queue, Ticket};

/// Why a job has no place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) enum Refusal {
    LaneIsFull,
    ShareIsUsed,
}

impl<Task> Queue<Task> {
    /// Finds a place for the job. If that is another's, it gives that one's task, and the reason.
    pub(in super::super) fn make_room(
        &mut self,
        job: &Job<Task>,
        now: Instant,
    ) -> Result<Option<(Task, Refusal)>, Refusal> {
        let taken = self.places[job.lane as usize];
        if taken < job.max_own_places.min(self.max_places) {
            return Ok(None);
        }
        let flow = &job.flows[0];
        let mut places = self.places_in(job.lane);
        let is_own = |each: &Places<Ticket>| each.flow.levels_shared_with(flow) > 0;
        let own: usize = places
            .iter()
            .filter(|it| is_own(it))
            .map(|it| it.count)
            .sum();
        let refusal = if own >= job.max_own_places && job.max_own_places < self.max_places {
            places.retain(is_own);
            Refusal::ShareIsUsed
        } else if taken >= self.max_places {
            Refusal::LaneIsFull
        } else {
            return Ok(None);
        };
        // A run that is under way goes before one of its flow's that came later.
        let of_flow = places.iter().filter(|each| each.flow.path == flow.path);
        let mut lasts = of_flow.filter_map(|each| each.last);
        let later = lasts.find(|last| last.order.0 > job.arrived);
        let loser = shedding::choose(flow, places).or(later).ok_or(refusal)?;
        Ok(self.withdraw(loser, now).map(|task| (task, refusal)))
    }

    /// The jobs that each stand for one call, so that shedding one ends a call.
    pub(in super::super) fn places_of_calls(&self) -> Vec<Places<Ticket>> {
        let is_own = |entry: &&Entry<Task>| !entry.job.is_shared;
        let waiting = self.lines.values().filter_map(|line| {
            let mut own = line.values().filter(is_own);
            let last = own.next_back()?;
            Some(Places {
                flow: *last.flow(),
                count: 1 + own.count(),
                last: Some(last.ticket),
            })
        });
        let started = self.started.iter().map(|each| &each.entry).filter(is_own);
        let started = started.map(|entry| Places {
            flow: *entry.flow(),
            count: 1,
            last: None,
        });
        waiting.chain(started).collect()
    }

    fn places_in(&self, lane: Lane) -> Vec<Places<Ticket>> {
        let waiting = self.lines.values().filter_map(|line| {
            let last = line.values().next_back()?;
            Some((last, line.len(), Some(last.ticket)))
        });
        let started = self.started.iter().map(|each| (&each.entry, 1, None));
        let all = waiting.chain(started);
        let in_lane = all.filter(|(entry, ..)| entry.job.lane == lane);
        let places = in_lane.map(|(entry, count, last): (&Entry<Task>, _, _)| Places {
            flow: *entry.flow(),
            count,
            last,
        });
        places.collect()
    }
}
