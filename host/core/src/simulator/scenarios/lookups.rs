//! Lookup tables, and the re-evaluation of the rows that depend on them.

use std::sync::atomic::Ordering;

use super::harness::for_each_seed;
use crate::request::ControlRequest;
use crate::simulator::database::TableId::{Child, Parent};
use crate::simulator::database::VALUE;
use crate::simulator::routes::RouteKind;
use crate::simulator::simulation::Simulation;

/// Inserts two children of the parent 10, a child of the missing parent 20, and the parent 30 without children.
fn insert_families(simulation: &mut Simulation) {
    simulation.insert(Parent, [10, 0, 1]);
    simulation.insert(Parent, [30, 0, 2]);
    for child in [[1, 10, 0], [2, 10, 0], [3, 20, 0]] {
        simulation.insert(Child, child);
    }
}

#[test]
fn a_backlog_of_updates_to_one_parent_is_coalesced() {
    for_each_seed(&[RouteKind::Sum], |simulation| {
        simulation.insert(Parent, [1, 0, 0]);
        simulation.insert(Child, [1, 1, 1]);
        simulation.start_and_assert_converges();
        for value in 1..=1000 {
            simulation.update(Parent, [1, 0, value]);
        }
        simulation.max_batch_size = 1000;
        simulation.counters.call_count.store(0, Ordering::Relaxed);
        simulation.assert_converges();
        assert!(simulation.counters.call_count.load(Ordering::Relaxed) < 20);
    });
}

#[test]
fn a_resync_detects_unlogged_writes_to_a_lookup_table() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        insert_families(simulation);
        simulation.run_once();
        let position = simulation.database.log.len();
        simulation.database.write_row(Parent, Some(10), Some([20, 0, 1]));
        simulation.database.log.truncate(position);
        simulation.run_once();
        assert!(simulation.check_targets().is_err());

        let request = ControlRequest::Resync { table: Some("parent".to_owned()), confirm: false };
        simulation.restart_with_request(Some(request)).unwrap();
        simulation.assert_converges();
    });
}

/// Asserts that the route keeps its documents after `break_lookup`, and converges after `repair_lookup`.
fn assert_route_waits_for_lookup(
    simulation: &mut Simulation,
    break_lookup: impl FnOnce(&mut Simulation),
    repair_lookup: impl FnOnce(&mut Simulation),
) {
    simulation.run_once();
    break_lookup(simulation);
    simulation.update(Child, [1, 30, 0]);
    simulation.delete(Child, 2);
    simulation.assert_run_is_incomplete("the routes that look up");
    assert_eq!(simulation.get_document(RouteKind::Join, "1"), Some(vec![1, 10, 0, 1, 0]));
    assert_eq!(simulation.server.write_count - simulation.server.delete_count, 3);

    repair_lookup(simulation);
    simulation.update(Parent, [30, 0, 4]);
    simulation.run_once_and_check_targets();
}

#[test]
fn a_route_waits_while_its_lookup_table_is_missing() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        insert_families(simulation);
        let parents = simulation.database.tables[&Parent].clone();
        assert_route_waits_for_lookup(
            simulation,
            |simulation| simulation.database.drop_table(Parent),
            |simulation| simulation.database.replace_table(Parent, parents),
        );
    });
}

#[test]
fn a_route_waits_while_its_lookup_column_is_missing() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        insert_families(simulation);
        assert_route_waits_for_lookup(
            simulation,
            |simulation| simulation.database.rename_column(Parent, VALUE, "renamed"),
            |simulation| simulation.database.rename_column(Parent, VALUE, "value"),
        );
    });
}

#[test]
fn an_update_of_an_unselected_lookup_column_does_not_trigger_reevaluation() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        insert_families(simulation);
        simulation.start_and_assert_converges();
        simulation.update(Parent, [10, 1, 1]);
        simulation.update(Parent, [10, 1, 4]);
        simulation.assert_converges();
        simulation.update(Parent, [10, 2, 4]);
        simulation.insert(Child, [9, 30, 0]);
        simulation.assert_converges();
        let route = simulation.get_status().unwrap().routes.remove(0);
        assert_eq!((route.rows, route.reruns), (4, 2));
    });
}

#[test]
fn a_removed_dependency_does_not_trigger_reevaluation() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        insert_families(simulation);
        simulation.run_once();
        simulation.update(Child, [1, 30, 0]);
        simulation.delete(Child, 2);
        simulation.run_once();
        simulation.update(Parent, [10, 0, 4]);
        assert_eq!(simulation.run_once_and_check_targets().routes[0].reruns, 0);
        simulation.update(Parent, [30, 0, 4]);
        assert_eq!(simulation.run_once_and_check_targets().routes[0].reruns, 1);
    });
}

#[test]
fn a_large_reevaluation_does_not_block_new_changes_and_resumes_after_a_crash() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        simulation.insert(Parent, [1, 0, 0]);
        simulation.insert(Parent, [2, 0, 0]);
        (1..100).for_each(|id| simulation.insert(Child, [id, 1, 0]));
        simulation.insert(Child, [100, 2, 0]);
        simulation.start_and_assert_converges();
        simulation.server.write_count = 0;

        // While the sink is down, the engine may queue only a part of the re-evaluations.
        simulation.server.is_down.store(true, Ordering::Relaxed);
        simulation.update(Parent, [1, 0, 1]);
        simulation.take_steps(200);
        simulation.update(Parent, [2, 0, 2]);
        simulation.take_steps(20);
        simulation.server.is_down.store(false, Ordering::Relaxed);
        simulation.run_until(|simulation| {
            simulation.get_document(RouteKind::Join, "100") == Some(vec![100, 2, 0, 2, 0])
        });
        assert!(simulation.server.write_count < 30, "{}", simulation.server.write_count);

        simulation.run_once_and_check_targets();
    });
}

#[test]
fn a_lookup_change_emits_an_event_to_a_changelog() {
    for_each_seed(&[RouteKind::InnerJoinChangelog], |simulation| {
        simulation.insert(Parent, [10, 0, 1]);
        simulation.insert(Parent, [30, 0, 2]);
        simulation.insert(Child, [1, 10, 0]);
        simulation.fills_batches = true;
        simulation.run_once();
        simulation.update(Parent, [10, 1, 1]);
        simulation.run_once();
        simulation.update(Parent, [10, 1, 3]);
        simulation.run_once();
        simulation.update(Parent, [10, 1, 4]);
        simulation.update(Parent, [30, 0, 4]);
        simulation.update(Child, [1, 30, 0]);
        simulation.run_once();
        simulation.delete(Parent, 30);
        simulation.run_once();

        let make_row = |parent_id, parent_value| Some(vec![1, parent_id, 0, parent_value]);
        let events: Vec<_> = simulation
            .server
            .events
            .drain(..)
            .map(|event| (event.operation, event.before, event.after))
            .collect();
        assert_eq!(
            events,
            [
                ('r', None, make_row(10, 1)),
                ('u', make_row(10, 1), make_row(10, 3)),
                ('u', make_row(10, 3), make_row(30, 4)),
                ('d', make_row(30, 4), None),
            ]
        );
    });
}

#[test]
fn a_row_that_is_evaluated_after_an_invalidation_is_not_reevaluated() {
    for_each_seed(&[RouteKind::Join], |simulation| {
        insert_families(simulation);
        simulation.start_and_assert_converges();
        simulation.fills_batches = true;
        simulation.update(Parent, [10, 0, 4]);
        simulation.update(Child, [1, 10, 1]);
        simulation.assert_converges();
        // Only the child 2 was evaluated before the invalidation.
        assert_eq!(simulation.get_status().unwrap().routes[0].reruns, 1);
    });
}
