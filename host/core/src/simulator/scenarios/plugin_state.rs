//! Plugin state: each source change updates the state exactly once.

use rand::prelude::*;

use super::harness::for_each_seed;
use crate::simulator::database::TableId::{Child, Readings};
use crate::simulator::routes::{Defect, RouteKind};
use crate::simulator::sink::REJECTED_VALUE;
use crate::simulator::source::SourceKind;
use crate::simulator::transform::POISON_VALUE;

#[test]
fn counts_are_exact_after_50_crashes_and_a_resync() {
    const GROUP_COUNT: i64 = 3;
    for_each_seed(&[RouteKind::ChildCounter], |simulation| {
        (0..20).for_each(|id| simulation.insert(Child, [id, id % GROUP_COUNT, 0]));
        for value in 0..50 {
            simulation.restart().unwrap();
            let id = simulation.random.random_range(0..30);
            if simulation.random.random_bool(0.3) {
                simulation.delete(Child, id);
            } else {
                simulation.update(Child, [id, id % GROUP_COUNT, value]);
            }
            let step_count = simulation.random.random_range(0..10);
            simulation.take_steps(step_count);
        }
        simulation.start_and_assert_converges();
        simulation.resync(false);
        simulation.assert_converges();

        // A new change to each group exposes its stored count.
        (0..GROUP_COUNT).for_each(|group| simulation.insert(Child, [100 + group, group, 0]));
        simulation.assert_converges();
    });
}

#[test]
fn a_reload_and_a_refill_preserve_the_counts() {
    for_each_seed(&[RouteKind::ChildCounter], |simulation| {
        simulation.insert(Child, [3, 1, 0]);
        simulation.insert(Child, [4, 2, 0]);
        simulation.start_and_assert_converges();
        // The latest change has the lowest key, so the order of a refresh differs from the order of the changes.
        simulation.insert(Child, [1, 1, 0]);
        simulation.assert_converges();
        simulation.routes[0].version = 7;
        simulation.reload().unwrap();
        simulation.assert_converges();
        assert_eq!(simulation.get_document(RouteKind::ChildCounter, "1"), Some(vec![2, 7]));

        simulation.stop().unwrap();
        simulation.server.targets.clear();
        simulation.run_once_and_check_targets();
    });
}

#[test]
fn a_failed_call_does_not_update_the_state_and_its_retry_counts_once() {
    for_each_seed(&[RouteKind::ChildCounter], |simulation| {
        simulation.routes[0].defect = Defect::Faulty;
        simulation.run_once();
        for values in [[1, 1, POISON_VALUE], [2, 1, 0], [3, 1, POISON_VALUE]] {
            simulation.insert(Child, values);
        }
        for _ in 0..2 {
            simulation.assert_run_is_incomplete("has 2 parked");
            assert_eq!(simulation.get_document(RouteKind::ChildCounter, "1"), Some(vec![1, 0]));
        }
        simulation.delete(Child, 3);
        simulation.routes[0].defect = Defect::None;
        simulation.run_once_and_check_targets();
    });
}

#[test]
fn a_row_that_the_sink_rejects_is_not_counted_twice() {
    for_each_seed(&[RouteKind::ChildCounter], |simulation| {
        // Every document contains the version, so the sink rejects all of them.
        simulation.routes[0].version = REJECTED_VALUE;
        simulation.server.is_strict = true;
        simulation.insert(Child, [1, 1, 0]);
        simulation.insert(Child, [2, 1, 0]);
        simulation.assert_run_is_incomplete("the sink rejected it");
        simulation.server.is_strict = false;
        simulation.run_once_and_check_targets();
    });
}

#[test]
fn partial_row_images_are_counted_once() {
    for_each_seed(&[RouteKind::ChildCounter], |simulation| {
        simulation.insert(Child, [1, 1, 0]);
        simulation.run_once();
        simulation.database.logs_partial_images = true;
        simulation.insert(Child, [2, 1, 0]);
        simulation.update(Child, [1, 1, 1]);
        simulation.update(Child, [2, 1, 1]);
        simulation.run_once_and_check_targets();
    });
}

#[test]
fn a_resync_to_a_changelog_does_not_count_rows_twice() {
    for_each_seed(&[RouteKind::CounterChangelog], |simulation| {
        simulation.insert(Child, [1, 1, 0]);
        simulation.insert(Child, [2, 1, 0]);
        simulation.start_and_assert_converges();
        simulation.resync(false);
        simulation.assert_converges();
        simulation.insert(Child, [3, 1, 0]);
        simulation.assert_converges();
        let counts: Vec<i64> =
            simulation.server.events.iter().map(|event| event.after.as_ref().unwrap()[0]).collect();
        assert_eq!(counts, [1, 2, 1, 2, 3]);
    });
}

#[test]
fn a_resync_of_a_file_of_messages_resets_the_state() {
    for_each_seed(&[RouteKind::ChildCounter], |simulation| {
        simulation.source_kind = SourceKind::Messages;
        simulation.insert(Child, [1, 1, 0]);
        simulation.insert(Child, [2, 1, 0]);
        simulation.run_once();
        simulation.insert(Child, [3, 1, 0]);
        simulation.restart_with_resync();
        simulation.assert_converges();
        assert_eq!(simulation.get_document(RouteKind::ChildCounter, "1"), Some(vec![3, 0]));
    });
}

#[test]
fn a_refill_restores_the_documents_of_purged_rows() {
    for_each_seed(&[RouteKind::Counter], |simulation| {
        for group in [0, 0, 1] {
            simulation.insert_reading(group, 0);
        }
        simulation.start_and_assert_converges();
        for id in 0..3 {
            simulation.delete(Readings, id);
        }
        simulation.assert_converges();
        simulation.server.targets.clear();
        simulation.inspect_targets().unwrap();
        simulation.assert_converges();
        assert_eq!(simulation.get_document(RouteKind::Counter, "0"), Some(vec![2, 0]));
    });
}
