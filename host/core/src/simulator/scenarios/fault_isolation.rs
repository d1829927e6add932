//! A fault parks a row, or pauses or delays a route. The other routes continue.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::harness::for_each_seed;
use crate::request::ControlRequest;
use crate::simulator::database::ID;
use crate::simulator::database::TableId::Child;
use crate::simulator::routes::{Defect, RouteKind};
use crate::simulator::source::SourceKind;
use crate::simulator::transform::{POISON_VALUE, SLOW_CALL_TIME, SLOW_VALUE};
use crate::status::RouteState;

#[test]
fn a_backlog_of_100_slow_calls_delays_other_routes_by_under_10_calls() {
    for_each_seed(&[RouteKind::SharedKey, RouteKind::Filter], |simulation| {
        simulation.routes[0].defect = Defect::Slow;
        simulation.insert(Child, [0, 0, 0]);
        simulation.start_and_assert_converges();
        simulation.max_batch_size = 1000;
        for id in 1..=100 {
            simulation.insert(Child, [id, 0, SLOW_VALUE]);
        }
        let started_at = simulation.now;
        while simulation.get_document(RouteKind::Filter, "100").is_none() {
            simulation.take_random_step().unwrap();
        }
        let delay = simulation.now.duration_since(started_at);
        assert!(delay < 10 * SLOW_CALL_TIME, "{delay:?}");
        assert!(simulation.get_status().unwrap().routes[0].spooled > 90);

        simulation.routes[0].defect = Defect::None;
        simulation.reload().unwrap();
        simulation.assert_converges();
    });
}

#[test]
fn a_sink_that_does_not_answer_blocks_no_other_sink() {
    for_each_seed(&[RouteKind::Filter, RouteKind::Changelog], |simulation| {
        simulation.server.is_down.store(true, Ordering::Relaxed);
        simulation.insert(Child, [1, 0, 0]);
        simulation.restart().unwrap();
        simulation.insert(Child, [2, 0, 0]);
        let started_at = simulation.now;
        while ["1", "2"].iter().any(|key| simulation.get_document(RouteKind::Changelog, key).is_none()) {
            simulation.take_random_step().unwrap();
            assert!(simulation.now.duration_since(started_at) < Duration::from_secs(1));
        }
        simulation.server.is_down.store(false, Ordering::Relaxed);
        simulation.assert_converges();
    });
}

#[test]
fn a_parked_row_keeps_its_last_output_until_the_transform_is_fixed() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        simulation.routes[0].defect = Defect::Faulty;
        simulation.insert(Child, [1, 1, 0]);
        simulation.start_and_assert_converges();
        let last_output = simulation.get_document(RouteKind::Join, "1");
        simulation.update(Child, [1, 1, POISON_VALUE]);
        simulation.run_until_quiescent().unwrap();
        let route = simulation.get_status().unwrap().routes.remove(0);
        assert_eq!((route.state, route.parked), (RouteState::Degraded, 1));
        assert_eq!(simulation.get_document(RouteKind::Join, "1"), last_output);

        simulation.routes[0].defect = Defect::None;
        simulation.reload().unwrap();
        simulation.assert_converges();
    });
}

#[test]
fn a_row_that_is_written_before_a_pause_and_deleted_during_it_is_retracted() {
    for_each_seed(&[RouteKind::Filter], |simulation| {
        simulation.routes[0].defect = Defect::Faulty;
        simulation.limits.parked_rows = 0;
        simulation.start_and_assert_converges();
        // The source applies these changes before it reads the refresh's first chunk.
        simulation.resync(false);
        simulation.insert(Child, [1, 0, 0]);
        simulation.insert(Child, [2, 0, POISON_VALUE]);
        simulation.delete(Child, 1);
        simulation.delete(Child, 2);
        simulation.run_until_quiescent().unwrap();
        assert_eq!(simulation.get_status().unwrap().routes[0].state, RouteState::Paused);

        simulation.submit_request(ControlRequest::RetryParked).unwrap();
        simulation.assert_converges();
    });
}

#[test]
fn a_spool_is_bounded_by_the_outbox_limit_and_keeps_the_order_of_events() {
    const ROW_COUNT: i64 = 60;
    for_each_seed(&[RouteKind::Changelog], |simulation| {
        simulation.source_kind = SourceKind::Messages;
        simulation.routes[0].defect = Defect::Faulty;
        simulation.limits.parked_rows = 1;
        simulation.limits.outbox_bytes = 1000;
        (0..ROW_COUNT).for_each(|id| simulation.insert(Child, [id, 0, POISON_VALUE]));
        simulation.restart().unwrap();
        simulation.run_until_quiescent().unwrap();
        let status = simulation.get_status().unwrap();
        assert!(status.problems.iter().any(|problem| problem.contains("`limits.outbox` is reached")));
        assert!((1..40).contains(&status.routes[0].spooled), "{}", status.routes[0].spooled);

        simulation.routes[0].defect = Defect::None;
        simulation.reload().unwrap();
        simulation.assert_converges();
        let ids: Vec<i64> =
            simulation.server.events.iter().map(|event| event.after.as_ref().unwrap()[ID]).collect();
        assert_eq!(ids, Vec::from_iter(0..ROW_COUNT));
    });
}
