//! Runs concurrent calls of one stored program together. A call that finds its program idle runs at
//! once, and those that arrive meanwhile form the next batch.
//!
//! A batch only computes. Each member then copies its share, and replies and commits as any run does.
//! If anything fails before that, the member runs alone, and so gets the error that is its own.

mod batch;
mod gates;
mod member;
mod parts;
mod queue;
mod report;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use tenside_core::error::{Reason, Result, error};
use tenside_graph::batching::{Method, Share};
use tenside_graph::{Argument, Graph, Program};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub(in crate::engine) use self::gates::Gates;
pub(super) use self::gates::Key;
use self::member::{Invocation, Member, Outcome};
use self::queue::Run;
use super::link::Linked;
use super::request::Request;
use super::resolve::{Resolved, Source};
use super::stages::COST_PER_OPERAND;
use crate::engine::{Answer, Call, Engine};
use crate::proto::RunResponse;

/// A proof lowers a program about this many times.
const LOWERINGS_PER_PROOF: f64 = 8.0;

/// The right to run, which a gate gives. When it drops, the next batch starts.
pub(super) struct Turn {
    engine: Arc<Engine>,
    key: Key,
    run: Run,
    was_recalled: bool,
}

impl Call {
    /// For a run that changes no name that it reads. If it is recalled to join a batch, it gives its
    /// turn, with which it must come again as `recalled` once its names have been looked up anew.
    pub(super) async fn run_or_batch(
        &self,
        request: &Request,
        linked: Linked,
        key: Key,
        recalled: Option<Turn>,
    ) -> Result<ControlFlow<Answer<RunResponse>, Turn>> {
        let (linked, turn) = self.pass_gate(request, linked, key, recalled).await?;
        let watched = turn.as_ref().map(|turn| turn.watch(self.clone()));
        let call = watched.as_ref().unwrap_or(self);
        let run = call.run_linked(request, linked);
        let Some(turn) = turn else {
            return run.await.map(ControlFlow::Break);
        };
        tokio::select! {
            biased;
            answer = run => answer.map(ControlFlow::Break),
            () = turn.recalled() => Ok(ControlFlow::Continue(turn)),
        }
    }

    /// Gives what is left for the call to run: all of its program, or the rest after a batch. With a
    /// turn, other calls wait for that run.
    async fn pass_gate(
        &self,
        request: &Request,
        mut linked: Linked,
        key: Key,
        recalled: Option<Turn>,
    ) -> Result<(Linked, Option<Turn>)> {
        let message = &request.message;
        // A run that commits must not be stopped and started again.
        let may_be_recalled =
            recalled.is_none() && message.keep.is_empty() && message.release.is_empty();
        let flow = self.flow();
        if recalled.is_none()
            && let Some(turn) = Gates::enter_if_idle(&self.engine, &key, flow, may_be_recalled)
        {
            return Ok((linked, Some(turn)));
        }
        let Some(invocation) = Invocation::new(request, &linked.resolved) else {
            return Ok((linked, None));
        };
        let invocation = Arc::new(invocation);
        let Some(method) = self.method_for(&invocation, &key).await? else {
            return Ok((linked, None));
        };
        // A call that its own limit would refuse must not get past that in a batch.
        let budget = self.scope.budget();
        let Ok(memory) = (budget.reserve(method.lone_bytes()).map(drop))
            .and_then(|()| budget.reserve(request.size_bytes() as u64))
        else {
            return Ok((linked, None));
        };
        let waiting = self.start_waiting()?;
        let (sender, outcome) = oneshot::channel();
        let arrived = Instant::now();
        let member = Member {
            arrived,
            call: self.clone(),
            flow,
            load: method.load(&key.class, &linked.resolved.arguments),
            method: method.clone(),
            invocation,
            may_be_recalled,
            sender,
            _memory: memory,
        };
        let place = Gates::wait_at(&self.engine, &key, member, recalled);
        let outcome = self
            .work(waiting.until(self.wait_for_batch(outcome)))
            .await?;
        drop(place);
        match outcome {
            Outcome::Alone(turn) => {
                if let Some(facts) = &self.facts {
                    facts.add_wait(arrived.elapsed());
                }
                Ok((linked, turn))
            }
            Outcome::Share(share) => {
                if let Some(own) = unless_shed(self.copy_share(share).await)? {
                    continue_after_batch(&mut linked.resolved, &method, own);
                }
                Ok((linked, None))
            }
        }
    }

    async fn method_for(
        &self,
        invocation: &Arc<Invocation>,
        key: &Key,
    ) -> Result<Option<Arc<Method>>> {
        if let Some(known) = invocation.candidate().known_method(&key.class) {
            return Ok(known);
        }
        let cost = proof_cost(&invocation.program);
        let invocation = invocation.clone();
        let class = key.class.clone();
        let prove = self.with_resources(self.scope.budget(), move |resources| {
            // Another call may have found out while this one was queued.
            let known = invocation.candidate().known_method(&class);
            Ok(known.unwrap_or_else(|| invocation.candidate().method(resources)))
        });
        Ok(unless_shed(self.compute_in_turn(cost, prove).await)?.flatten())
    }

    async fn wait_for_batch(&self, outcome: oneshot::Receiver<Outcome>) -> Result<Outcome> {
        let limit = self.limits().max_run_time;
        let out_of_time = |_| {
            error!(
                RunTimeLimit,
                "the program ran out of time; the limit is {limit:?}"
            )
        };
        let outcome = timeout(limit, outcome).await.map_err(out_of_time)?;
        Ok(outcome.unwrap_or(Outcome::Alone(None)))
    }

    async fn copy_share(&self, share: Share) -> Result<Vec<Argument>> {
        let (plan, views) = share.plan(&self.engine.devices)?;
        let copies = (self.execute(plan, &self.scope.budget(), Vec::new(), ())).await?;
        let tensors = views.iter().map(|view| copies.tensor(view));
        Ok(tensors.map(Argument::Tensor).collect())
    }
}

/// Gives `None` for a failure after which the call runs alone. A call that was shed must end.
fn unless_shed<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.reason == Reason::Overloaded => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

fn proof_cost(program: &Program) -> f64 {
    program.operand_count() as f64 * COST_PER_OPERAND * LOWERINGS_PER_PROOF
}

/// Leaves `resolved` with what remains to be done, given the member's own part of a batch's results.
fn continue_after_batch(resolved: &mut Resolved, method: &Method, own: Vec<Argument>) {
    match method {
        Method::Texts(texts) => {
            resolved.program = texts.tail().clone();
            resolved.arguments.extend(own);
        }
        Method::Stacked(_) => {
            resolved.program = Arc::new(Program::new(Graph::default()));
            resolved.arguments.clear();
            let sources = resolved.wanted.iter_mut().map(|(_, _, source)| source);
            let outputs = sources.filter(|source| matches!(source, Source::Output(_)));
            for (source, result) in outputs.zip(own) {
                *source = Source::Given(result);
            }
        }
    }
}
