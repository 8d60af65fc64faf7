//! Decides which jobs run, which pause, and where the next one starts.
//!
//! A crew is a pool with a thread for each core. A paused job blocks the threads that it has, so
//! whatever takes its turn starts on another crew. Jobs share a crew only if they are short, or if they
//! have one account and so pause together. One that joins a crew starts when a thread there is free.

use std::time::{Duration, Instant};

use super::{Entry, Lane, Queue, Started, Ticket};

/// A job makes way for one that is behind it by that one's own length, kept within these seconds.
/// So equal jobs do not interrupt each other, and long ones take turns in slices.
const MIN_SLICE: f64 = 0.002;
const MAX_SLICE: f64 = 0.02;
/// A job of fewer nanoseconds than this is left to finish, unless it runs for longer than
/// [`BRIEF_TIME`].
const BRIEF_COST: f64 = 500e3;
const BRIEF_TIME: Duration = Duration::from_millis(1);

/// How many crews one lane's jobs may have, which bounds the threads, and the memory of paused jobs.
/// Half are open to anyone while cores are idle.
const MAX_CREWS: usize = 32;
/// Otherwise an identity may have this many, and a connection that many.
const MAX_OWN_CREWS: [usize; 2] = [6, 3];

/// A waiting job that should start on this crew.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) struct Start {
    pub(in super::super) ticket: Ticket,
    pub(in super::super) crew: usize,
}

enum Turn {
    /// An index into the started jobs.
    Resume(usize),
    Start(Start),
}

impl<Task> Queue<Task> {
    /// Pauses and resumes jobs, and says which should start next, if one should.
    pub(in super::super) fn advance(&mut self, now: Instant) -> Option<Start> {
        self.charge(now);
        self.pause_outranked(now);
        loop {
            match self.next_turn(now)? {
                Turn::Start(start) => return Some(start),
                Turn::Resume(index) => {
                    let resumed = &mut self.started[index];
                    resumed.is_paused = false;
                    resumed.counted_at = now;
                    resumed.entry.job.gate.restart_count();
                    resumed.entry.job.gate.open();
                    self.pause_outranked(now);
                }
            }
        }
    }

    fn pause_outranked(&mut self, now: Instant) {
        for index in 0..self.started.len() {
            let each = &self.started[index];
            if !each.is_paused && each.can_pause(now) && self.is_crowded_out(&each.entry) {
                each.entry.job.gate.close();
                self.started[index].is_paused = true;
            }
        }
    }

    /// Whether `other` has had so much more that it should make way for `entry`.
    fn outranks(&self, entry: &Entry<Task>, other: &Entry<Task>) -> bool {
        let length = entry.job.cost / 1e9 / self.cores as f64;
        let lag = self.ledger.lag(entry.ticket.account, other.ticket.account);
        lag > length.clamp(MIN_SLICE, MAX_SLICE)
    }

    fn displaces(&self, entry: &Entry<Task>, running: &Started<Task>, now: Instant) -> bool {
        running.can_pause(now) && self.outranks(entry, &running.entry)
    }

    /// Whether running jobs that outrank this one use every core.
    fn is_crowded_out(&self, entry: &Entry<Task>) -> bool {
        let ahead = self.running().filter(|it| self.outranks(&it.entry, entry));
        ahead.map(|each| each.width).sum::<usize>() >= self.cores
    }

    /// Whether a core is free, or would be if the jobs that this one displaces paused.
    fn has_core_for(&self, entry: &Entry<Task>, now: Instant) -> bool {
        let staying = self.running().filter(|it| !self.displaces(entry, it, now));
        staying.map(|each| each.width).sum::<usize>() < self.cores
    }

    /// The turn of the account that has had least, unless that must wait for cores. Its paused jobs
    /// go before its waiting ones.
    fn next_turn(&self, now: Instant) -> Option<Turn> {
        let paused = self.started.iter().enumerate();
        let paused = paused.filter(|(_, each)| each.is_paused);
        let paused = paused.map(|(index, each)| (&each.entry, Some(index)));
        let waiting = self.lines.values().filter_map(|line| line.values().next());
        let mut best: Option<(&Entry<Task>, Option<usize>)> = None;
        for (entry, index) in paused.chain(waiting.map(|entry| (entry, None))) {
            let is_better = best.is_none_or(|(best, _)| {
                let order = (self.ledger).compare(entry.ticket.account, best.ticket.account);
                order.is_lt()
            });
            if is_better && (index.is_some() || self.can_be_placed(entry)) {
                best = Some((entry, index));
            }
        }
        let (entry, index) = best?;
        let Some(index) = index else {
            let crew = self.crew_for(entry, now)?;
            let ticket = entry.ticket;
            return Some(Turn::Start(Start { ticket, crew }));
        };
        let crew = self.started[index].crew;
        let rejoins = self.running().any(|each| each.crew == crew) && !self.is_crowded_out(entry);
        (rejoins || self.has_core_for(entry, now)).then_some(Turn::Resume(index))
    }

    /// A job that could not start however far behind it was must not keep the others waiting.
    fn can_be_placed(&self, entry: &Entry<Task>) -> bool {
        !self.is_held_back(&entry.job)
            && (self.crews_to_join(entry).next().is_some() || self.may_take_crew(entry))
    }

    fn crew_for(&self, entry: &Entry<Task>, now: Instant) -> Option<usize> {
        if self.is_crowded_out(entry) {
            return None;
        }
        let displaces_none = |crew: &usize| {
            let mut members = self.running().filter(|each| each.crew == *crew);
            !members.any(|each| self.displaces(entry, each, now))
        };
        if let Some(crew) = self.crews_to_join(entry).find(displaces_none) {
            return Some(crew);
        }
        if !self.may_take_crew(entry) {
            return self.crews_to_join(entry).next();
        }
        // The lowest is the likeliest to have threads that are still awake.
        let is_empty = |crew: &usize| self.started.iter().all(|each| each.crew != *crew);
        (0..)
            .find(is_empty)
            .filter(|_| self.has_core_for(entry, now))
    }

    fn crews_to_join(&self, entry: &Entry<Task>) -> impl Iterator<Item = usize> {
        let is_shared = matches!(entry.job.lane, Lane::Short | Lane::Gpu);
        let fellows = self.running().filter(move |each| {
            each.entry.ticket.account == entry.ticket.account
                || (is_shared && each.entry.job.lane == entry.job.lane)
        });
        let has_no_paused_job = |crew: &usize| {
            let mut all = self.started.iter();
            !all.any(|each| each.is_paused && each.crew == *crew)
        };
        fellows.map(|each| each.crew).filter(has_no_paused_job)
    }

    fn may_take_crew(&self, entry: &Entry<Task>) -> bool {
        let crews_sharing = |levels: usize| {
            let own = self.started.iter().filter(|each| {
                each.entry.job.lane == entry.job.lane
                    && each.entry.flow().levels_shared_with(entry.flow()) >= levels
            });
            // There are no more crews than the CPU's three lanes may have.
            let crews = own.fold(0u128, |crews, each| crews | 1 << each.crew);
            crews.count_ones() as usize
        };
        let in_lane = crews_sharing(0);
        let has_idle_cores = self.started.iter().map(|each| each.width).sum::<usize>() < self.cores;
        let mut own_limits = (1..).zip(MAX_OWN_CREWS);
        (has_idle_cores && in_lane < MAX_CREWS / 2)
            || (in_lane < MAX_CREWS && own_limits.all(|(levels, max)| crews_sharing(levels) < max))
    }
}

impl<Task> Started<Task> {
    fn can_pause(&self, now: Instant) -> bool {
        let job = &self.entry.job;
        let is_brief = job.cost < BRIEF_COST && now.duration_since(self.started_at) < BRIEF_TIME;
        job.lane != Lane::Gpu && !is_brief
    }
}
