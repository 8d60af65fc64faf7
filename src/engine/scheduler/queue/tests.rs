//! Runs the queue on a simulated machine, with a simulated clock.

use smallvec::smallvec;

use super::*;

const CORES: usize = 4;
const STEP: Duration = Duration::from_micros(250);
const MAX_PLACES: usize = 1000;

fn flow(identity: u64, connection: u64, session: u64) -> Flow {
    Flow {
        path: [identity, connection, session],
        weight: 1.0,
    }
}

/// A caller that keeps some jobs in the queue.
#[derive(Clone)]
struct Client {
    flows: SmallVec<[Flow; 1]>,
    /// How long each job takes on one core.
    millis: f64,
    estimated_millis: f64,
    /// How many cores each job can use.
    width: usize,
    at_a_time: usize,
    /// After each job.
    pause: Duration,
    has_new_sessions: bool,
}

fn flood(flow: Flow, millis: f64) -> Client {
    Client {
        flows: smallvec![flow],
        millis,
        estimated_millis: millis,
        width: CORES,
        at_a_time: 20,
        pause: Duration::ZERO,
        has_new_sessions: false,
    }
}

fn job<Task>(flow: Flow, millis: f64, arrived: Instant, task: Task) -> Job<Task> {
    Job {
        flows: smallvec![flow],
        lane: Lane::of(millis * 1e6),
        cost: millis * 1e6,
        bytes: 0,
        arrived,
        is_retry: false,
        is_shared: false,
        inline_time: Duration::ZERO,
        max_own_places: MAX_PLACES,
        gate: Arc::default(),
        task: Some(task),
    }
}

#[derive(Clone, Default)]
struct Outcome {
    /// Its part of the machine's time.
    part: f64,
    slowest: Duration,
    finished: usize,
}

struct Active {
    ticket: Ticket,
    client: usize,
    millis_left: f64,
    /// How many of its crew's threads it has.
    threads: usize,
}

/// A job takes a thread as it starts, and then every free thread of its crew that it can use. It
/// keeps them while it is paused. The cores are shared equally among the threads that run.
fn simulate(clients: &[Client], seconds: f64) -> Vec<Outcome> {
    let mut now = Instant::now();
    let mut queue = Queue::new(CORES, MAX_PLACES, now);
    let mut outcomes = vec![Outcome::default(); clients.len()];
    let all = clients.iter().enumerate();
    let mut due: Vec<_> = (all.flat_map(|(nth, it)| vec![(nth, now); it.at_a_time])).collect();
    let mut active: Vec<Active> = Vec::new();
    let mut last_session = 1000;
    for _ in 0..(seconds / STEP.as_secs_f64()) as usize {
        for (nth, _) in due.extract_if(.., |(_, time)| *time <= now) {
            let client = &clients[nth];
            let mut job = job(client.flows[0], client.estimated_millis, now, nth);
            job.flows = client.flows.clone();
            if client.has_new_sessions {
                last_session += 1;
                job.flows[0].path[2] = last_session;
            }
            queue.add(job, now);
        }
        let free_threads = |queue: &Queue<_>, active: &[Active], crew| {
            let members = active.iter().zip(&queue.started);
            let taken = members.filter(|(_, it)| it.crew == crew);
            CORES - taken.map(|(each, _)| each.threads).sum::<usize>()
        };
        while let Some(Start { ticket, crew }) = queue.advance(now)
            && free_threads(&queue, &active, crew) > 0
        {
            let client = queue.start(ticket, crew, now).unwrap();
            active.push(Active {
                ticket,
                client,
                millis_left: clients[client].millis,
                threads: 1,
            });
        }
        let running: Vec<_> = (0..active.len())
            .filter(|&nth| queue.started[nth].entry.job.gate.pass(Duration::ZERO))
            .collect();
        for &nth in &running {
            let free = free_threads(&queue, &active, queue.started[nth].crew);
            let each = &mut active[nth];
            each.threads = clients[each.client].width.min(each.threads + free);
            queue.started[nth].entry.job.gate.set_count(each.threads);
        }
        let threads: usize = running.iter().map(|&nth| active[nth].threads).sum();
        for &nth in &running {
            let each = &mut active[nth];
            let part = each.threads as f64 / threads.max(CORES) as f64;
            each.millis_left -= part * CORES as f64 * STEP.as_secs_f64() * 1e3;
            outcomes[each.client].part += part * STEP.as_secs_f64() / seconds;
        }
        now += STEP;
        for ended in active.extract_if(.., |each| each.millis_left <= 0.0) {
            queue.finish(ended.ticket, now);
            let outcome = &mut outcomes[ended.client];
            outcome.finished += 1;
            // Callers that all begin together begin as equals.
            if outcome.finished > 10 {
                outcome.slowest = outcome.slowest.max(now - ended.ticket.order.0);
            }
            due.push((ended.client, now + clients[ended.client].pause));
        }
    }
    outcomes
}

/// Checks the part of the machine that the first client gets, and that none of it is idle.
#[track_caller]
fn assert_first_gets(part: f64, clients: &[Client]) {
    let parts: Vec<_> = simulate(clients, 2.0).iter().map(|it| it.part).collect();
    assert!((parts[0] - part).abs() < 0.04, "{parts:?}");
    assert!(parts.iter().sum::<f64>() > 0.97, "{parts:?}");
}

const LENGTHS: [f64; 5] = [0.4, 4.0, 19.0, 300.0, 1e6];

#[test]
fn a_caller_alone_gets_the_whole_machine() {
    for millis in LENGTHS {
        assert_first_gets(1.0, &[flood(flow(1, 1, 1), millis)]);
    }
}

#[test]
fn two_callers_get_halves_whatever_the_lengths_of_their_jobs() {
    for other in [flow(2, 2, 2), flow(1, 2, 2), flow(1, 1, 2)] {
        for ours in LENGTHS {
            for theirs in LENGTHS {
                println!("{ours} ms beside {theirs} ms of {other:?}");
                assert_first_gets(0.5, &[flood(flow(1, 1, 1), ours), flood(other, theirs)]);
            }
        }
    }
}

#[test]
fn more_sessions_connections_and_lanes_gain_an_identity_nothing() {
    for ours in LENGTHS {
        let theirs = (0..20).map(|nth| flood(flow(2, 2 + nth / 2, nth), LENGTHS[nth as usize % 5]));
        let clients: Vec<_> = [flood(flow(1, 1, 1), ours)]
            .into_iter()
            .chain(theirs)
            .collect();
        assert_first_gets(0.5, &clients);
    }
}

#[test]
fn an_identity_cannot_take_every_crew() {
    let theirs = (2..60).map(|nth| flood(flow(2, nth, nth), 1e6));
    let late = Client {
        at_a_time: 1,
        ..flood(flow(1, 1, 1), 1500.0)
    };
    assert_first_gets(0.5, &[late].into_iter().chain(theirs).collect::<Vec<_>>());
}

#[test]
fn identities_share_by_their_weights() {
    let heavy = Flow {
        weight: 3.0,
        ..flow(1, 1, 1)
    };
    for millis in LENGTHS {
        assert_first_gets(0.75, &[flood(heavy, millis), flood(flow(2, 2, 2), millis)]);
    }
}

#[test]
fn a_low_estimate_gains_nothing() {
    let underrated = Client {
        estimated_millis: 0.1,
        ..flood(flow(1, 1, 1), 200.0)
    };
    assert_first_gets(0.5, &[underrated, flood(flow(2, 2, 2), 4.0)]);
}

#[test]
fn a_new_session_for_each_call_does_not_starve_a_lasting_one() {
    let changing = Client {
        has_new_sessions: true,
        at_a_time: 3,
        ..flood(flow(1, 1, 2), 4.0)
    };
    let outcomes = simulate(&[flood(flow(1, 1, 1), 4.0), changing], 4.0);
    assert!(outcomes[0].part > 0.2, "{}", outcomes[0].part);
}

#[test]
fn work_on_one_core_leaves_the_rest_to_others() {
    let serial = Client {
        width: 1,
        at_a_time: 1,
        ..flood(flow(1, 1, 1), 1e6)
    };
    assert_first_gets(0.22, &[serial, flood(flow(2, 2, 2), 1e6)]);
}

#[test]
fn a_light_caller_does_not_wait_behind_a_flood() {
    for theirs in LENGTHS {
        for ours in [0.4, 4.0, 40.0] {
            let alone = Duration::from_secs_f64(ours / 1e3 / CORES as f64);
            let light = Client {
                at_a_time: 1,
                pause: 3 * alone + Duration::from_millis(2),
                ..flood(flow(1, 1, 1), ours)
            };
            let outcome = &simulate(&[light, flood(flow(1, 2, 2), theirs)], 2.0)[0];
            assert!(outcome.finished > 20);
            let allowed = alone + Duration::from_millis(1);
            assert!(
                outcome.slowest <= allowed,
                "{ours} by {theirs}: {:?}",
                outcome.slowest
            );
        }
    }
}

#[test]
fn a_batch_is_paid_for_by_all_of_its_callers() {
    let batch = Client {
        flows: smallvec![flow(1, 1, 1), flow(2, 2, 2), flow(3, 3, 3)],
        ..flood(flow(1, 1, 1), 4.0)
    };
    assert_first_gets(0.75, &[batch, flood(flow(4, 4, 4), 4.0)]);
}

fn start_next<Task>(queue: &mut Queue<Task>, now: Instant) -> Option<(Task, Ticket)> {
    let Start { ticket, crew } = queue.advance(now)?;
    Some((queue.start(ticket, crew, now)?, ticket))
}

#[test]
fn a_later_stage_keeps_its_runs_place_even_in_a_full_lane() {
    let began = Instant::now();
    let now = began + STEP;
    let mut queue = Queue::new(CORES, 2, began);
    queue.add(job(flow(1, 1, 1), 1.0, now, "second"), now);
    queue.add(job(flow(1, 1, 1), 1.0, now, "third"), now);
    let fourth = job(flow(1, 1, 1), 1.0, now, "fourth");
    assert_eq!(queue.make_room(&fourth, now), Err(Refusal::LaneIsFull));
    let stage = job(flow(1, 1, 1), 1.0, began, "stage");
    assert_eq!(
        queue.make_room(&stage, now),
        Ok(Some(("third", Refusal::LaneIsFull)))
    );
    queue.add(stage, now);
    assert_eq!(start_next(&mut queue, now).unwrap().0, "stage");
}

#[test]
fn an_identity_past_its_share_of_places_takes_none_from_another() {
    let now = Instant::now();
    let mut queue = Queue::new(CORES, 10, now);
    for flow in [[flow(1, 1, 1); 3], [flow(2, 2, 2); 3]].concat() {
        queue.add(job(flow, 1.0, now, flow.path), now);
    }
    let mut room_for = |flow| {
        let mut job = job(flow, 1.0, now, [0; 3]);
        job.max_own_places = 3;
        queue.make_room(&job, now)
    };
    assert_eq!(room_for(flow(3, 3, 3)), Ok(None));
    assert_eq!(room_for(flow(1, 1, 1)), Err(Refusal::ShareIsUsed));
    assert_eq!(
        room_for(flow(1, 4, 4)),
        Ok(Some(([1; 3], Refusal::ShareIsUsed)))
    );
}

#[test]
fn memory_that_a_run_waits_for_is_not_taken_again_by_a_heavier_caller() {
    let mut now = Instant::now();
    let mut queue = Queue::new(1, MAX_PLACES, now);
    let large = |flow, now, name| Job {
        bytes: 100,
        ..job(flow, 10.0, now, name)
    };
    queue.add(large(flow(1, 1, 1), now, "running"), now);
    let (_, running) = start_next(&mut queue, now).unwrap();
    queue.add(large(flow(1, 2, 2), now, "held back"), now);
    now += 40 * STEP;
    let shortage = Shortage {
        flow: flow(2, 3, 3),
        wanted_bytes: 150,
        levels: 0,
    };
    let holds = queue.hold_back(&shortage, now);
    queue.finish(running, now);
    assert_eq!(queue.advance(now), None);

    queue.add(large(flow(3, 4, 4), now, "bystander"), now);
    let (name, bystander) = start_next(&mut queue, now).unwrap();
    assert_eq!(name, "bystander");
    queue.finish(bystander, now);
    queue.release_holds(holds);
    assert_eq!(start_next(&mut queue, now).unwrap().0, "held back");
}

#[test]
fn a_job_for_several_flows_does_not_wait_behind_the_backlog_of_one() {
    let now = Instant::now();
    let mut queue = Queue::new(1, MAX_PLACES, now);
    let flows = [flow(1, 1, 1), flow(2, 2, 2)];
    for _ in 0..10 {
        queue.add(job(flows[0], 1.0, now, "flood"), now);
    }
    assert_eq!([queue.backlog(&flows[..1]), queue.backlog(&flows)], [3, 0]);
    let mut batch = job(flows[0], 1.0, now, "batch");
    batch.flows = flows.into_iter().collect();
    batch.is_shared = true;
    queue.add(batch, now);
    assert_eq!(queue.places_of_calls().len(), 1);
    let (_, first) = start_next(&mut queue, now).unwrap();
    queue.finish(first, now + STEP);
    assert_eq!(start_next(&mut queue, now + STEP).unwrap().0, "batch");
}

#[test]
fn time_on_the_callers_thread_is_paid_for_with_the_next_job() {
    let now = Instant::now();
    let mut queue = Queue::new(1, MAX_PLACES, now);
    let mut stage = job(flow(1, 1, 1), 0.01, now, "loop");
    stage.inline_time = Duration::from_millis(1);
    queue.add(stage, now);
    queue.add(job(flow(2, 2, 2), 0.01, now, "other"), now);
    assert_eq!(start_next(&mut queue, now).unwrap().0, "other");
}
